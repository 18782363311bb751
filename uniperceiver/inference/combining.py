"""Tasks that were taught apart to one base model, as one model."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver.errors import InputError, suggest
from uniperceiver.fields.confidence import KNOWN_VALUES, KnownValues, read_known, write_known
from uniperceiver.files import atomic_folder, checksum, vacant_folder
from uniperceiver.inference.exporting import expert_updates, taught_cards
from uniperceiver.loading import storage
from uniperceiver.loading.adapters import Updates, with_experts
from uniperceiver.loading.locating import find_folder, lineage
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.loading.storage import WEIGHTS, Reference
from uniperceiver.model import BASE, TaskCard, evaluating
from uniperceiver.model.network import classifier_weight
from uniperceiver.tasks import TASK_TYPES, Task, task_class

Model = str | os.PathLike[str]
_FRAMES = "encoder.embeddings.image.temporal"

logger = logging.getLogger(__name__)


class _Taught(NamedTuple):
    """One task, with all that it adds to the base model."""

    card: TaskCard
    updates: Updates
    scale: Tensor | None
    classifier: Tensor | None
    text_only: bool
    known: KnownValues | None

    def has_updates(self, others: Updates) -> bool:
        pairs = (zip(own, others[name], strict=True) for name, own in self.updates.items())
        return self.updates.keys() == others.keys() and all(a.equal(b) for pair in pairs for a, b in pair)


def combine(
    models: Sequence[Model | tuple[str, Model]],
    out: Model,
    *,
    without: Collection[str] = (),
    task_types: Mapping[str, type[Task]] = TASK_TYPES,
) -> list[str]:
    """Write a model with the tasks of all, but `without` those named. Returns their names.

    A model may be given as a pair, whose first part is a new name for its task, or a prefix for those of several.
    """
    out, pairs = vacant_folder(out), [each if isinstance(each, tuple) else (None, each) for each in models]
    folders = [find_folder(model) for _, model in pairs]
    bases = [lineage(folder)[-1] for folder in folders]
    for (_, model), base in zip(pairs, bases, strict=True):
        if base != bases[0] and checksum(base / WEIGHTS) != checksum(bases[0] / WEIGHTS):
            names = (source.name if (source := Reference.of(each)) else each for each in (bases[0], base))
            raise InputError(f"{pairs[0][1]} and {model} have different base models: {' and '.join(map(str, names))}.")
    base_model, tasks, met = storage.read(bases[:1]), dict[str, _Taught](), set()
    for (name, model), folder in zip(pairs, folders, strict=True):
        for task in _tasks_of(model, folder, base_model.weights, name, task_types):
            met.add(own := task.card.name)
            other = task if own in without else tasks.setdefault(own, task)
            if other.card != task.card or not task.has_updates(other.updates):
                raise InputError(f"Two of the models have a task called {own}. Rename one: NEW_NAME={model}")
    for name in set(without) - met:
        raise InputError(f"No model has a task called {name!r}. {suggest(name, met)}")
    if not tasks:
        raise InputError("No task would be left. Use the base model itself.")
    known = [task.known for task in tasks.values() if task.known]
    with atomic_folder(out) as temporary:
        place = temporary / "model" if known else temporary
        place.mkdir(exist_ok=True)
        _assemble(base_model, list(tasks.values())).save_pretrained(place, base=bases[0])
        UniPerceiverProcessor.from_pretrained(folders[0]).save_pretrained(place)
        write_known(temporary, known)
    if known:
        logger.info("%s has values from your training data. Share only model/, which does not.", out / KNOWN_VALUES)
    return list(tasks)


def _tasks_of(
    given: Model, folder: Path, base: Mapping[str, Tensor], name: str | None, types: Mapping[str, type[Task]]
) -> list[_Taught]:
    model, processor = UniPerceiver.from_pretrained(folder), UniPerceiverProcessor.from_pretrained(folder)
    config, weights, found = model.config, model.state_dict(), []
    if not (cards := taught_cards(config)) or len(lineage(folder)) < 2:
        raise InputError(
            f"{given} is not a base model with low-rank experts, as a LoRA adapter or a recipe's result is."
        )
    for key in (key for key in base if key != _FRAMES and not weights[key].equal(base[key].float())):
        raise InputError(f"{given} changes {key} of its base model, which would change the other tasks too.")
    if name is not None and (name == BASE or not name.replace("-", "_").isidentifier()):
        raise InputError(f"{name}={given}: a new name must be one word, other than {BASE}.")
    known = read_known(folder.parent, cards)
    for card in cards:
        if card.kind not in types:
            raise InputError(f"The task {card.name} of {given} is of the kind {card.kind}: give its --plugin.")
        with evaluating(model):
            updates = expert_updates(model, task_class(types[card.kind], config)(card, config, processor).routes())
        renamed = card.name if name is None else name if len(cards) == 1 else f"{name}_{card.name}"
        found.append(
            _Taught(
                replace(card, name=renamed, route=""),
                updates,
                weights.get(f"logit_scales.{card.temperature_name}"),
                weights.get(classifier_weight(card.name)),
                card.route_name in config.experts.text_only,
                replace(known[card.name], task=renamed) if card.name in known else None,
            )
        )
    return found


def _assemble(base: storage.Stored, tasks: Sequence[_Taught]) -> UniPerceiver:
    """Tasks with equal experts share a stage. Each has a logit scale of its own."""
    weights, cards, groups = dict(base.weights), [], list[list[_Taught]]()
    for at, task in enumerate(tasks):
        cards.append(task.card if task.scale is None else replace(task.card, temperature=f"combined_{at}"))
        own = {f"logit_scales.combined_{at}": task.scale, classifier_weight(task.card.name): task.classifier}
        weights |= {name: value for name, value in own.items() if value is not None}
        if (group := next((each for each in groups if task.has_updates(each[0].updates)), None)) is None:
            groups.append(group := [])
        group.append(task)
    frames = max(base.config.image.max_frames, *(card.clips.frames for card in cards))
    weights[_FRAMES] = torch.nn.functional.pad(weights[_FRAMES], (0, 0, 0, frames - len(weights[_FRAMES])))
    config = replace(
        base.config,
        tasks=(*cards, *(replace(card, name=BASE, route="") for card in base.config.tasks)),
        temperatures=tuple(name.partition(".")[2] for name in weights if name.startswith("logit_scales.")),
        image=replace(base.config.image, max_frames=frames),
    )
    stages = {tuple(task.card.name for task in group): group[0].updates for group in groups}
    config, experts = with_experts(config, stages, [task.card.name for task in tasks if task.text_only])
    for card in cards:
        if any(each.layer != config.states_layer("image") for each in card.familiarity):
            logger.warning("Another task has experts lower in the image tower, so %s loses `familiar`.", card.name)
    return UniPerceiver(config, weights | experts)
