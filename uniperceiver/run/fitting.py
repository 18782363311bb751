"""What a run fits to the features of its pictures: a pretrained model's classifier, and which pictures are familiar."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from uniperceiver.data import Record
from uniperceiver.data.contents import Contents, Digests
from uniperceiver.data.splits import share_of
from uniperceiver.files import write_json
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import evaluating
from uniperceiver.model.network import classifier_weight
from uniperceiver.parallel import on_first
from uniperceiver.run.folder import LIKELY_WRONG
from uniperceiver.run.splits import is_readable
from uniperceiver.tasks import Classification, Task, TaskData
from uniperceiver.tasks.familiarity import LEAST_IN_GROUP, describe, fit_familiarity
from uniperceiver.tasks.fields import BLANK
from uniperceiver.tasks.frozen import frozen_parts
from uniperceiver.tasks.probe import fit_probe, fit_weights, likely_wrong
from uniperceiver.training.precision import autocast
from uniperceiver.training.trainer import Trainer

Doubts = Mapping[str, list[dict[str, Any]]]
"""By task, the training pictures whose labels are likely wrong."""

_MOST_PICTURES = 50_000
_ENOUGH_TO_REMEMBER = 600
_SHOWN = 10

logger = logging.getLogger(__name__)


def fit_classes(trainer: Trainer, inherited: Digests) -> Doubts:
    """Set each classifier to a fit to the features that the model has now.

    A task that is continued starts from its earlier fit, unless that has seen any of these pictures: it would then
    vouch for them in every fold. `inherited` says what the starting model was trained on.
    """
    doubts = {}
    for data, task in _fitted(trainer):
        some = share_of(data.train, _MOST_PICTURES / len(data.train))
        records = [record for record in some if is_readable(record, trainer.note_bad_file)]
        logger.info("Fitting the classes of %s to the features of %d pictures.", data.name, len(records))
        features, named, prior = _encode(trainer, task, records)
        labels, contents = task.label_indices(records), Contents(records, trainer.mesh.data)
        if contents.of(records) & inherited.get(f"trained/{data.name}", set()):
            logger.info("It was taught some of them before, so its classes are fitted anew, to these pictures alone.")
            prior = named
        probe = fit_probe(features, labels, prior, [contents(each) for each in records])
        _set_vectors(trainer, data.name, probe.vectors, named)
        chances = probe.held_out.softmax(dim=1)
        if data.by_folds:
            task.cross_fitted = dict(zip(records, chances, strict=True))
        doubts[data.name] = [
            {
                "file": str(records[row].file),
                "label": records[row].label,
                "likelier": task.card.labels[chances[row].argmax()],
                "probability": chances[row].max().item(),
            }
            for row in likely_wrong(probe, labels)
        ]
    return doubts


def calibrate_classes(trainer: Trainer) -> None:
    """Training spoils the calibration of the fit, so a temperature is fitted to the validation pictures."""
    for data, task in _fitted(trainer):
        if trainer.model_step and data.val:
            features, named, vectors = _encode(trainer, task, data.val)
            (scale,), _ = fit_weights([features @ vectors.T], task.label_indices(data.val), [1.0])
            _set_vectors(trainer, data.name, scale * vectors, named)


def report_doubts(trainer: Trainer, doubts: Doubts) -> None:
    for name, rows in doubts.items():
        path = trainer.folder / LIKELY_WRONG.format(name)
        on_first(trainer.mesh.world, write_json, path, rows)
        lines = ["  {file}: labelled {label}, but looks like {likelier} ({probability:.2f})".format(**x) for x in rows]
        if lines:
            heading = f"Of the training labels of {name}, {len(rows)} may be wrong. {path} lists them, clearest first."
            logger.info("%s", "\n".join([heading, *lines[:_SHOWN]]))
        else:
            logger.info("No training label of %s looks wrong.", name)


def _fitted(trainer: Trainer) -> Iterator[tuple[TaskData, Classification]]:
    for name, data in trainer.tasks.items():
        if data.train and classifier_weight(name) in trainer.sharded.trainable:
            assert isinstance(data.task, Classification)
            yield data, data.task


def _encode(trainer: Trainer, task: Classification, records: Sequence[Record]) -> tuple[Tensor, Tensor, Tensor]:
    """The features [n, F] of the records, and the task's `class_vectors`."""
    model, own = trainer.model, task.for_evaluation(trainer.mesh.data, trainer.cache)

    def encode() -> tuple[Tensor, Tensor, Tensor]:
        with autocast(trainer.mesh.device, trainer.solver.dtype):
            features = torch.cat(own.map_batches(records, lambda some: own.features(model, own.load(some))))
        return features, *own.class_vectors(model)

    with evaluating(model):
        return trainer.sharded.call(encode)


def _set_vectors(trainer: Trainer, name: str, vectors: Tensor, named: Tensor) -> None:
    """A softmax ignores what all classes share. Leaving that to the names lets a new label compete with these."""
    change = vectors - named
    trainer.solver.set_weights({classifier_weight(name): change - change.mean(dim=0)})
    trainer.evaluator.forget(but=())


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
    some = share_of(own, _ENOUGH_TO_REMEMBER / max(len(own), 1))
    contents = Contents(some)
    return list(filter(is_readable, {contents(each): each for each in some}.values()))


def _describe_all(model: UniPerceiver, task: Task, records: Sequence[Record]) -> Tensor:
    """[n, D]. Every rank takes all."""
    found = task.map_batches(records, lambda some: [describe(model, each) for each in task.load(some)])
    return torch.stack([each for each in chain(*found) if each is not None])
