"""From what a model wrote to the probability that each value is right, learned on held-out documents.

Values that recur, such as a shop's name, can also be replaced by the nearest one from training. Those are the user's
own data, so they are kept in the run's folder and not in the model's.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from difflib import SequenceMatcher, get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from uniperceiver.fields.values import comparable, compare, field_of, leaves, with_leaves
from uniperceiver.files import read_versioned_json, restore, write_json
from uniperceiver.model.cards import Calibration, TaskCard

KNOWN_VALUES, FORMAT_VERSION = "known_values.json", 1
DOUBTFUL = 0.9
"""A page marks the values that have less confidence."""
_SIMILARITIES = (0.95, 0.9, 0.85, 0.8, 0.7, 0.6)
_LEAST_GAIN = 2
"""Held-out values that replacing must put right, net of those that it spoils. One may be chance."""
_SUREST = 1e-4
"""No value counts as less likely than this to be wrong, or to be right."""


class Reading(NamedTuple):
    """What a model wrote about one document."""

    fields: dict[str, Any]
    logprobs: dict[str, float]
    """Of each value's tokens, by its pointer."""
    finish_reason: str | None


class Extraction(NamedTuple):
    fields: dict[str, Any]
    confidence: dict[str, float]
    """By JSON Pointer, the probability that the value is right."""
    finish_reason: str | None
    """`length` where a limit cut the reply. `fields` then has only the values that were whole."""
    familiar: bool | None = None
    """Whether the document is like those that the task was taught on, if it remembers them."""


@dataclass(frozen=True)
class KnownField:
    name: str
    values: tuple[str, ...]
    similarity: float = 0.0
    """A text that is at least this like one of `values` is replaced by it."""

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {comparable(value): value for value in reversed(self.values)}

    def nearest(self, text: str) -> tuple[str, float]:
        """The known value that is most like the text, and how alike they are. With none, the text and 0."""
        plain = comparable(text) or ""
        if plain in self._spellings:
            return text, 1.0
        for match in get_close_matches(plain, self._spellings, n=1, cutoff=self.similarity):
            return self._spellings[match], SequenceMatcher(None, match, plain).ratio()
        return text, 0.0


@dataclass(frozen=True)
class KnownValues:
    task: str
    trained_on: tuple[str, ...]
    """As in the card that these belong to."""
    fields: tuple[KnownField, ...]
    calibration: Calibration = Calibration()
    """For use with them, in place of the card's."""


def read_known(run: Path | None, cards: Iterable[TaskCard]) -> dict[str, KnownValues]:
    """By task, those in a run's folder that belong to these cards."""
    if run is None or not (path := run / KNOWN_VALUES).is_file():
        return {}
    stored = restore(tuple[KnownValues, ...], read_versioned_json(path, FORMAT_VERSION).get("tasks"), str(path))
    wanted = {(card.name, card.trained_on) for card in cards}
    return {each.task: each for each in stored if (each.task, each.trained_on) in wanted}


def write_known(run: Path, known: Iterable[KnownValues]) -> None:
    if tasks := [asdict(each) for each in known]:
        write_json(run / KNOWN_VALUES, {"format_version": FORMAT_VERSION, "tasks": tasks})
    else:
        (run / KNOWN_VALUES).unlink(missing_ok=True)


def extraction(reading: Reading, calibration: Calibration, known: Sequence[KnownField] = ()) -> Extraction:
    fields, evidence = _evidence(reading, known)
    weights = dict(zip(calibration.terms, calibration.weights, strict=True))
    odds = {at: sum(weights.get(term, 0.0) * x for term, x in terms.items()) for at, terms in evidence.items()}
    confidence = {at: round((1 + math.tanh(each / 2)) / 2, 4) for at, each in odds.items()}
    return Extraction(fields, confidence, reading.finish_reason)


def _evidence(reading: Reading, known: Sequence[KnownField]) -> tuple[dict[str, Any], dict[str, dict[str, float]]]:
    """The fields with known values put in, and for each value the terms that its log-odds are a weighted sum of."""
    by_name, replaced, evidence = {each.name: each for each in known}, {}, {}
    for pointer, value in leaves(reading.fields).items():
        chance = min(max(math.exp(reading.logprobs.get(pointer, -math.inf)), _SUREST), 1 - _SUREST)
        terms = evidence[pointer] = {
            "log-odds": math.log(chance / (1 - chance)),
            "1": 1.0,
            f"/{field_of(pointer)}": 1.0,
        }
        if isinstance(value, str) and field_of(pointer) in by_name:
            replaced[pointer], similarity = by_name[field_of(pointer)].nearest(value)
            terms["known" if similarity == 1 else "replaced" if similarity else "new"] = 1.0
            # The model's doubt was about a text that is no longer the value.
            terms["log-odds"] *= similarity in (0, 1)
    return with_leaves(reading.fields, replaced), evidence


def fit_calibration(
    readings: Sequence[Reading], truths: Sequence[Any], known: Sequence[KnownField] = ()
) -> Calibration:
    """Logistic regression, drawn towards the model's own probabilities so that a few documents cannot mislead it."""
    rows, rights = [], []
    for reading, truth in zip(readings, truths, strict=True):
        (fields, evidence), expected = _evidence(reading, known), leaves(truth)
        wrong = [pointer for pointer, _, _, right in compare(fields, truth) if not right]
        for pointer, value in leaves(fields).items():
            rows.append(evidence[pointer])
            is_empty_but_not = any(each.startswith(f"{pointer}/") for each in wrong)
            rights.append(comparable(value) == comparable(expected.get(pointer)) and not is_empty_but_not)
    if not rows:
        return Calibration()
    terms = list(dict.fromkeys(term for row in rows for term in row))
    x = torch.tensor([[row.get(term, 0.0) for term in terms] for row in rows], dtype=torch.float64)
    y, prior = torch.tensor(rights, dtype=torch.float64), x.new_tensor([term == "log-odds" for term in terms])
    weights, ridge = torch.zeros_like(prior), torch.eye(len(terms), dtype=torch.float64)
    step = torch.linalg.inv(x.T @ x / 4 + ridge)  # It bounds the curvature, so every step is a gain.
    for _ in range(500):
        weights -= step @ (x.T @ (torch.sigmoid(x @ weights) - y) + weights - prior)
    return Calibration(tuple(terms), tuple(round(each, 5) for each in weights.tolist()))


def fit_known(readings: Sequence[Reading], truths: Sequence[Any], taught: Iterable[Any]) -> tuple[KnownField, ...]:
    """The fields of which more held-out values are right once they are replaced by the nearest of `taught`."""
    seen: dict[str, Counter[str]] = {}
    for pointer, value in (leaf for each in taught for leaf in leaves(each).items()):
        if isinstance(value, str) and comparable(value):
            seen.setdefault(field_of(pointer), Counter())[value] += 1
    values = {name: tuple(value for value, _ in counts.most_common()) for name, counts in seen.items()}
    fields = {name: KnownField(name, own, min(_SIMILARITIES)) for name, own in values.items()}
    gains: Mapping[str, Counter[float]] = {name: Counter() for name in fields}
    for reading, truth in zip(readings, truths, strict=True):
        for pointer, found, expected, was_right in compare(reading.fields, truth):
            if isinstance(found, str) and (name := field_of(pointer)) in fields:
                nearest, similarity = fields[name].nearest(found)
                gain = (comparable(nearest) == comparable(expected)) - was_right
                gains[name].update({least: gain for least in _SIMILARITIES if similarity >= least})
    best = {name: max(_SIMILARITIES, key=own.__getitem__) for name, own in gains.items()}
    return tuple(
        KnownField(name, values[name], least) for name, least in best.items() if gains[name][least] >= _LEAST_GAIN
    )
