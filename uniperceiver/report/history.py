"""What a run folder records, and the curves and confusions drawn from it."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from uniperceiver.errors import InputError
from uniperceiver.loading import storage
from uniperceiver.loading.model_card import config_to_share, format_score
from uniperceiver.metrics.report import headline
from uniperceiver.report.charts import Points, cell, heat_map, line_chart
from uniperceiver.report.page import Markup, row, table, tag

MOST_CLASSES = 20
_OTHERS = "(others)"

Confusion = Counter[tuple[str, str]]
"""How often each true class was predicted as each class."""

RUN_CONFIG = "config.yaml"
_OWN_AXIS = ("loss", "CIDEr", "perplexity")
"""These are not percentages."""
_TOTAL_LOSS = (
    "The total loss is that of a single step: the sum over the tasks drawn for it, each times its LOSS_WEIGHT. It "
    "jumps when steps draw different tasks. Judge progress by each task's own curve, which is a mean over steps."
)


def _read_confusion(predictions: Path) -> Confusion:
    """Empty unless the file is there and has the reference beside each predicted label."""
    try:
        return Counter((str(each["reference"]), str(each["label"])) for each in json.loads(predictions.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
        return Counter()


def confusion_section(confusions: Mapping[str, Confusion]) -> Iterator[Markup]:
    if maps := [_matrix(task, counts) for task, counts in confusions.items() if counts]:
        yield tag("h2", "Confusion of classes")
        legend = "A row is a true class, with its recall, and a column a predicted one. Blue is right and red is wrong."
        yield tag("p", f"{legend} The numbers count samples; the colours show their share of the row.")
        yield row(maps)


def _matrix(task: str, counts: Confusion) -> Markup:
    totals, errors = Counter[str](), Counter[str]()
    for (truth, guess), count in counts.items():
        totals[truth] += count
        errors.update(dict.fromkeys((truth, guess), count * (truth != guess)))
    shown = sorted(name for name, _ in errors.most_common(MOST_CLASSES))
    others, rows = [_OTHERS] * (len(errors) > len(shown)), []
    for truth in (name for name in shown if totals[name]):
        line = {guess: counts[truth, guess] for guess in shown}
        line |= dict.fromkeys(others, totals[truth] - sum(line.values()))
        shares = {guess: (n if guess == truth else -n) / totals[truth] for guess, n in line.items()}
        cells = [cell(shares[guess], f"{truth} as {guess}: {n:,}", str(n or "")) for guess, n in line.items()]
        rows.append((f"{shares[truth]:.0%} {truth}", cells))
    title = f"{task}: the {len(shown)} most confused of {len(errors)} classes" if others else task
    return heat_map(title, shown + others, rows)


class History(NamedTuple):
    series: Mapping[str, Points]
    """For each key of `metrics.jsonl`, its steps and finite values."""
    scores: Mapping[str, Mapping[str, float]]
    config: str
    """The run's YAML, without local folders."""
    confusions: Mapping[str, Confusion]
    before: Mapping[str, Mapping[str, float]]
    """The starting model's `scores`, if it was scored."""
    start: str | None
    """The name of that model."""

    def under(self, prefix: str) -> dict[str, dict[str, Points]]:
        """The series called `prefix/task/rest`, by task and rest."""
        found: dict[str, dict[str, Points]] = {}
        for name, points in self.series.items():
            if name.startswith(f"{prefix}/"):
                task, _, rest = name.removeprefix(f"{prefix}/").partition("/")
                found.setdefault(task, {})[rest] = points
        return found


def is_run(folder: Path) -> bool:
    return (folder / RUN_CONFIG).is_file() and not (folder / storage.CONFIG).exists()


def model_of(run: Path) -> Path | None:
    """The final model or, while the run goes on, the best so far."""
    return next((run / name for name in ("model", "best") if (run / name / storage.CONFIG).is_file()), None)


def read_history(run: Path) -> History:
    series: dict[str, list[tuple[float, float]]] = {}
    for text in log.read_bytes().splitlines() if (log := run / "metrics.jsonl").exists() else ():
        with suppress(ValueError, KeyError, AttributeError):  # A line was cut off by a kill, or is being written.
            line = {name: value for name, value in json.loads(text).items() if _is_number(value)}
            step = line.pop("step")
            for name, value in line.items():
                if name.startswith("start/"):
                    series.setdefault(name.replace("start", "val", 1), []).insert(0, (0, value))
                else:
                    series.setdefault(name, []).append((step, value))
    try:
        scores, config = _scores(run / "eval.json"), config_to_share((run / RUN_CONFIG).read_text(encoding="utf-8"))
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{run / RUN_CONFIG} is damaged: {error}") from error
    classifiers = [task for task in scores if "balanced_accuracy" in scores[task]]
    confusions = {task: _read_confusion(run / "predictions" / f"{task}.json") for task in classifiers}
    start = None
    with suppress(KeyError, TypeError):
        start = yaml.safe_load(config)["MODEL"]["WEIGHTS"]
    return History(series, scores, config, confusions, _scores(run / "before" / "eval.json"), start)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _scores(path: Path) -> dict[str, dict[str, float]]:
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else {}
        return {task: {name: x for name, x in each.items() if _is_number(x)} for task, each in stored.items()}
    except (ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged. Delete it, or write it again with `train --eval-only`.") from error


def score_section(history: History) -> Iterator[Markup]:
    """Where the starting model was only validated, that validation stands for it."""
    if not history.scores:
        return
    yield tag("h2", "Final scores")
    plain, compared, validations = [], [], history.under("val")
    for task, metrics in history.scores.items():
        first = {name: points[0][1] for name, points in validations.get(task, {}).items() if points[0][0] == 0}
        if not (before := history.before.get(task) or first):
            plain.append((task, " · ".join(f"{name}\xa0{format_score(x)}" for name, x in headline(metrics).items())))
            continue
        lines = [
            (name, format_score(before[name]) if name in before else "", format_score(after))
            for name, after in headline(metrics).items()
        ]
        heading = ["", "Before" if task in history.before else "Before, in validation", "After"]
        compared.append(tag("figure", [tag("figcaption", task), table(lines, heading)]))
    yield from [row(compared)] * bool(compared) + [table(plain)] * bool(plain)


def curve_section(history: History) -> Iterator[Markup]:
    series, names = history.series, {"loss": "Total loss", "grad_norm": "Gradient norm", "lr": "Learning rate"}
    if losses := [line_chart(task, each) for task, each in history.under("loss").items()]:
        yield from (tag("h2", "Training loss, by step"), row(losses))
    if general := [line_chart(title, {"": series[key]}) for key, title in names.items() if key in series]:
        yield from (tag("h2", "Optimisation"), row(general))
    if "loss" in series:
        yield tag("p", _TOTAL_LOSS)
    counts = {"skipped_steps": "steps had no finite gradient and were skipped", "bad_files": "files were unreadable"}
    for key in (key for key in counts if key in series and series[key][-1][1]):
        yield tag("p", f"{series[key][-1][1]:,.0f} {counts[key]}.")
    charts = []
    for task, metrics in history.under("val").items():
        if percentages := {name: points for name, points in headline(metrics).items() if name not in ("n", *_OWN_AXIS)}:
            charts.append(line_chart(task, percentages))
        charts += [line_chart(f"{task}: {name}", {"": metrics[name]}) for name in _OWN_AXIS if name in metrics]
    if series:
        yield tag("h2", "Validation scores, by step")
        if any(points[0][0] == 0 for name, points in series.items() if name.startswith("val/")):
            yield tag("p", "Step 0 is the model before its first step.")
        yield row(charts) if charts else tag("p", "None were taken. SOLVER.EVAL_PERIOD turns them on.")
