"""How many values and documents are right, and how far their confidence can be trusted."""

import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from uniperceiver.fields.confidence import Extraction
from uniperceiver.fields.values import compare, field_of

THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_BINS, _SHOWN = 10, 12


class Judged(NamedTuple):
    pointer: str
    found: Any
    expected: Any
    is_right: bool
    confidence: float
    """0 for a value that the model left out, which no threshold passes."""


def judge(extraction: Extraction, truth: Any) -> list[Judged]:
    return [Judged(*each, extraction.confidence.get(each[0], 0.0)) for each in compare(extraction.fields, truth)]


def field_scores(documents: Sequence[Sequence[Judged]]) -> dict[str, float]:
    """All times 100. The calibration error is the mean gap between confidence and accuracy, over ten equal ranges."""
    values = sorted((each for own in documents for each in own), key=lambda each: -each.confidence)
    by_field: dict[str, list[bool]] = {}
    gaps = [0.0] * _BINS
    for each in (each for own in documents for each in own):
        by_field.setdefault(field_of(each.pointer), []).append(each.is_right)
        gaps[min(int(each.confidence * _BINS), _BINS - 1)] += each.confidence - each.is_right
    return {
        "accuracy": _share([each.is_right for each in values]),
        "exact": _share([all(each.is_right for each in own) for own in documents]),
        **{f"accuracy/{name}": _share(rights) for name, rights in by_field.items()},
        "surest_half": _share([each.is_right for each in values[: (len(values) + 1) // 2]]),
        "calibration_error": 100 * sum(map(abs, gaps)) / max(len(values), 1),
    }


def _share(flags: Sequence[bool]) -> float:
    return 100 * fmean(flags) if flags else 100.0


def summary(names: Sequence[str], documents: Sequence[Sequence[Judged]]) -> str:
    """The wrong values that the model was surest of, and what each threshold on confidence would let through."""
    values = [(name, each) for name, own in zip(names, documents, strict=True) for each in own]
    wrong = sorted((pair for pair in values if not pair[1].is_right), key=lambda pair: -pair[1].confidence)
    lines = [f"The surest {min(len(wrong), _SHOWN)} of the {len(wrong)} wrong values:"] if wrong else []
    for name, each in wrong[:_SHOWN]:
        found, expected = (json.dumps(value, ensure_ascii=False) for value in (each.found, each.expected))
        lines += [f"  {name} {each.pointer} ({each.confidence:.2f})", f"    read   {found}", f"    label  {expected}"]
    lines += [f"Of the {len(values)} values:", "  confidence   pass   of those, right"]
    for least in THRESHOLDS:
        passed = [each.is_right for _, each in values if each.confidence >= least]
        right = f"{_share(passed):.1f}%" if passed else "-"
        lines.append(f"  >= {least:<7.2f} {100 * len(passed) / max(len(values), 1):5.1f}%   {right:>15}")
    return "\n".join(lines)
