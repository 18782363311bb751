"""Giving each task of a finished run a memory of what its pictures were like."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from uniperceiver.data import Record
from uniperceiver.data.contents import Contents
from uniperceiver.data.splits import share_of
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import evaluating
from uniperceiver.run.splits import is_readable
from uniperceiver.tasks import Task
from uniperceiver.tasks.familiarity import LEAST_IN_GROUP, describe, fit_familiarity
from uniperceiver.tasks.fields import BLANK
from uniperceiver.tasks.frozen import frozen_parts
from uniperceiver.training.precision import autocast
from uniperceiver.training.trainer import Trainer

_ENOUGH_PICTURES = 600


def remember_pictures(trainer: Trainer) -> None:
    """A task that is continued keeps what it knew. Once the tower itself has been trained, no task does."""
    model, cards = trainer.model, {card.name: card.familiarity for card in trainer.model.config.tasks}
    if not (is_frozen := "tower" in frozen_parts(model, trainer.sharded.trainable)):
        cards = dict.fromkeys(cards, ())
    for name, data in trainer.tasks.items() if is_frozen else ():
        if len(records := _pictures(data.train)) <= LEAST_IN_GROUP:
            continue
        task = data.task.for_evaluation(None, trainer.cache)
        with evaluating(model), autocast(trainer.mesh.device, trainer.solver.dtype):
            descriptions = trainer.sharded.call(_describe_all, model, task, records)
        cards[name] = (*cards[name], fit_familiarity(descriptions, model.config.states_layer("image")))
    tasks = tuple(replace(card, familiarity=cards[card.name]) for card in model.config.tasks)
    model.config = replace(model.config, tasks=tasks)


def _pictures(records: Sequence[Record]) -> list[Record]:
    """Enough of them, from every class, and no picture twice: a copy would make a held-out one look familiar."""
    own = list({tuple(each.files): each for each in records if each.files and each.origin != BLANK}.values())
    some = share_of(own, _ENOUGH_PICTURES / max(len(own), 1))
    contents = Contents(some)
    return list(filter(is_readable, {contents(each): each for each in some}.values()))


def _describe_all(model: UniPerceiver, task: Task, records: Sequence[Record]) -> Tensor:
    """[n, D]. Every rank takes all."""
    found = task.map_batches(records, lambda some: [describe(model, each) for each in task.load(some)])
    return torch.stack([each for each in chain(*found) if each is not None])
