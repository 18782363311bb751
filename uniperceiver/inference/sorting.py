"""Which of a model's tasks a picture belongs to, by what each remembers of its training pictures."""

from collections.abc import Sequence
from typing import NamedTuple

from uniperceiver.errors import InputError
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import TaskCard
from uniperceiver.segments import Visual
from uniperceiver.tasks import TASK_TYPES
from uniperceiver.tasks.familiarity import compare, describe, known_pictures

_TIE = 1.1
"""Tasks that were taught on one set of pictures are this near to equally far from a new one."""


class Pick(NamedTuple):
    task: str
    kind: str
    familiar: bool
    """False if no task finds the picture familiar. `task` is then only the nearest."""


def remembering_tasks(model: UniPerceiver) -> list[TaskCard]:
    cards = [card for card in model.config.tasks if card.kind in TASK_TYPES and known_pictures(model, card)]
    if not cards:
        raise InputError(
            "No task of this model remembers its training pictures, so none can be picked for a file. Name one with "
            "--as. A task remembers them if it is taught with a frozen image tower, as in the adapt/ recipes."
        )
    return cards


def pick_task(model: UniPerceiver, cards: Sequence[TaskCard], visual: Visual, kind: str | None) -> Pick:
    """The nearest of the tasks that find the picture familiar, or else of all. In a tie, one of `kind` goes first."""
    description = describe(model, visual)
    assert description is not None
    found = [(card, *compare(known_pictures(model, card), description)) for card in cards]
    card, familiar, _ = min(found, key=lambda each: (not each[1], each[2] * (1 if each[0].kind == kind else _TIE)))
    return Pick(card.name, card.kind, familiar)
