"""Which classes a run's classifiers take for which."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from uniperceiver.report.charts import Cell, heat_map
from uniperceiver.report.page import Markup, row, tag

MOST_CLASSES = 20
_OTHERS = "(others)"

Confusion = Counter[tuple[str, str]]
"""How often each true class was predicted as each class."""


def read_confusion(predictions: Path) -> Confusion:
    """Empty unless the file is there and has the reference beside each predicted label."""
    try:
        return Counter((str(each["reference"]), str(each["label"])) for each in json.loads(predictions.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
        return Counter()


def confusion_section(confusions: Mapping[str, Confusion]) -> Iterator[Markup]:
    if maps := [_matrix(task, counts) for task, counts in confusions.items() if counts]:
        yield tag("h2", "Confusion of classes")
        legend = "A row is a true class, with its recall, and a column a predicted one. Blue is right and red is wrong."
        yield from (
            tag("p", f"{legend} The numbers count samples; the colours show their share of the row."),
            row(maps),
        )


def _matrix(task: str, counts: Confusion) -> Markup:
    totals, errors = Counter[str](), Counter[str]()
    for (truth, guess), count in counts.items():
        totals[truth] += count
        errors.update(dict.fromkeys((truth, guess), count * (truth != guess)))
    shown = sorted(name for name, _ in errors.most_common(MOST_CLASSES))
    rows, cells = [name for name in shown if totals[name]], []
    for truth in rows:
        line = {guess: counts[truth, guess] for guess in shown}
        line |= {_OTHERS: totals[truth] - sum(line.values())} if len(errors) > len(shown) else {}
        cells.append(
            [
                Cell((n if guess == truth else -n) / totals[truth], f"{truth} as {guess}: {n:,}", str(n or ""))
                for guess, n in line.items()
            ]
        )
    title = task if len(errors) == len(shown) else f"{task}: the {len(shown)} most confused of {len(errors)} classes"
    recalls = [f"{counts[name, name] / totals[name]:.0%} {name}" for name in rows]
    return heat_map(title, recalls, list(line), {"": cells}, (36, 22)) if rows else tag("p", title)
