"""Which classes a run's classifiers take for which."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from uniperceiver.report.charts import cell, heat_map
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
