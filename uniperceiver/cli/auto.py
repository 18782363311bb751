"""`--as auto`: each file goes to the task that finds it most familiar, and gets what that task's own command gives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from uniperceiver.errors import InputError, UnreadableInputs

if TYPE_CHECKING:
    from uniperceiver.inference.predictor import Predictor
    from uniperceiver.inference.sorting import Pick

Predict = Callable[..., Sequence[Any]]
"""From files, and perhaps `task=`, to their results."""


class Sorted(NamedTuple):
    pick: "Pick"
    result: Any
    """None if the task needs a question or texts, which this command does not have."""


def outcomes(predict: Predict, files: list[Any]) -> Sequence[Any]:
    """For each file, its result or why it has none."""
    try:
        return predict(files)
    except UnreadableInputs as error:
        return error.results


def methods(predictor: "Predictor", kind: str, predict: Predict) -> dict[str, Predict]:
    """By kind of task. The command's options are for those of its own `kind`, and the others do as they were taught."""
    usual: dict[str, Predict] = {
        "caption": predictor.caption,
        "classification": predictor.classify,
        "fields": predictor.extract,
    }
    return usual | {kind: predict}


def sort_and_read(predictor: "Predictor", kind: str, predict: Predict, files: list[Any]) -> list[Sorted | InputError]:
    picks, ways = outcomes(partial(predictor.pick_tasks, kind=kind), files), methods(predictor, kind, predict)
    results = [each if isinstance(each, InputError) else Sorted(each, None) for each in picks]
    places: dict[tuple[str, str], list[int]] = {}
    for place, pick in enumerate(picks):
        if not isinstance(pick, InputError) and pick.kind in ways:
            places.setdefault((pick.task, pick.kind), []).append(place)
    for (task, its_kind), own in places.items():
        found = outcomes(partial(ways[its_kind], task=task), [files[place] for place in own])
        for place, result in zip(own, found, strict=True):
            results[place] = result if isinstance(result, InputError) else Sorted(picks[place], result)
    return results
