"""From a whole config to the typed objects of a run."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver.config.load import Config
from uniperceiver.data.records import Record
from uniperceiver.data.splits import evenly_spaced
from uniperceiver.errors import InputError, suggest
from uniperceiver.inference.devices import pick_device
from uniperceiver.model import TaskCard, UniPerceiver
from uniperceiver.model.initialization import initial_value
from uniperceiver.parallel import Mesh, Placed, Recompute, parallelize
from uniperceiver.processing.processor import UniPerceiverProcessor
from uniperceiver.run.build_model import build_tokenizer, describe_model, load_start, starting_weights
from uniperceiver.run.build_tasks import build_card, build_options
from uniperceiver.run.label_sets import apply_label_set
from uniperceiver.run.splits import Splits, read_splits
from uniperceiver.tasks import TASK_TYPES, Task, TaskOptions
from uniperceiver.tasks.base import media_of
from uniperceiver.tasks.task_data import Job
from uniperceiver.training.parameters import freeze

logger = logging.getLogger(__name__)


class Experiment(NamedTuple):
    model: UniPerceiver
    processor: UniPerceiverProcessor
    jobs: list[Job]

    def check_trainable(self) -> None:
        if not any(job.train for job in self.jobs):
            raise InputError("Every task has WEIGHT 0, so there is nothing to train. --eval-only scores them.")
        if not any(each.requires_grad for each in self.model.parameters()):
            raise InputError("Every parameter is frozen, so there is nothing to train. Check MODEL.FREEZE.")


class Blueprint(NamedTuple):
    """An experiment whose model is still on the meta device, and what will fill it."""

    experiment: Experiment
    weights: Callable[[str], Tensor]
    vocabularies: dict[str, Tensor]

    def place(self, mesh: Mesh, recompute: Recompute | None = None) -> Placed:
        placed = parallelize(self.experiment.model, mesh, recompute=recompute, weights=self.weights)
        with torch.no_grad():
            placed.call(lambda: placed.model.vocabularies.adopt(self.vocabularies))
        return placed


def build_experiment(
    config: Config, weights: str | None, *, training: bool, task_types: Mapping[str, type[Task]] = TASK_TYPES
) -> Experiment:
    """With the whole model in this process."""
    blueprint = draw_up(config, weights, training=training, task_types=task_types)
    blueprint.place(Mesh(device=pick_device(config.MODEL.DEVICE)))
    return blueprint.experiment


def draw_up(
    config: Config, weights: str | None, *, training: bool, task_types: Mapping[str, type[Task]] = TASK_TYPES
) -> Blueprint:
    kinds = {}
    for name, keys in config.TASKS.items():
        if keys.TYPE not in task_types:
            raise InputError(
                f"TASKS.{name}.TYPE cannot be {keys.TYPE!r}. {suggest(keys.TYPE, task_types)} "
                "A task of your own needs --plugin."
            )
        kinds[name] = task_types[keys.TYPE]
    options = {name: build_options(name, keys) for name, keys in config.TASKS.items()}
    splits = read_splits(config, kinds, training=training)
    start = load_start(config, weights)

    cards = []
    for name, keys in config.TASKS.items():
        media = media_of([*splits[name].train, *splits[name].test])
        stored = start.config.card(keys.TYPE, media, name if any(name == c.name for c in start.config.tasks) else None)
        labels = tuple(keys.LABELS) or _find_labels(name, kinds[name], splits[name], options[name], stored)
        cards.append(build_card(name, keys, media, labels, start.config, start.image_format.crop))
        if keys.LABEL_SET:
            labels, wording, splits[name] = apply_label_set(config, name, splits[name], start.tokenizer)
            cards[-1] = replace(cards[-1], labels=labels, label_texts=wording)
    texts = chain.from_iterable(kinds[card.name].texts(card, splits[card.name].train) for card in cards)
    tokenizer = build_tokenizer(config, start, weights, texts)
    described = describe_model(config, start, cards, tokenizer, training=training)
    tensors = starting_weights(config, start, weights, described, training=training)
    with torch.device("meta"):
        model = UniPerceiver(described, tensors).eval()
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    freeze(model, config.MODEL.FREEZE, config.MODEL.TRAIN_ONLY)
    processor = UniPerceiverProcessor(replace(start.image_format, size=described.image.size), tokenizer)

    jobs = []
    for name, keys in config.TASKS.items():
        task = kinds[name](described.card(keys.TYPE, name=name), described, processor, options[name])
        data = splits[name]
        samples = task.samples(data.train)
        if data.train and not samples:
            raise InputError(f"TASKS.{name}: none of its {len(data.train)} training records can be used.")
        _warn_of_cut_texts(task, samples)
        val = evenly_spaced(data.val, keys.VAL_LIMIT) if config.SOLVER.EVAL_PERIOD else ()
        jobs.append(Job(task, samples, val, data.test, keys.WEIGHT, keys.BATCH_SIZE, keys.LOSS_WEIGHT))

    def value(name: str) -> Tensor:
        return tensors[name] if name in tensors else initial_value(described, name, shapes[name], config.SEED)

    unchanged = replace(described, tasks=(), temperatures=()) == replace(start.config, tasks=(), temperatures=())
    return Blueprint(Experiment(model, processor, jobs), value, start.vocabularies if unchanged else {})


def _find_labels(
    name: str, kind: type[Task], splits: Splits, options: TaskOptions, stored: TaskCard
) -> tuple[str, ...]:
    """Classes are names, which give nothing away. The answers of the scored questions would."""
    is_vqa, scored = kind.need == "question", [*splits.val, *splits.test]
    if not splits.train and stored.labels and (is_vqa or stored.name == name):
        return stored.labels
    if is_vqa and splits.pool:
        return kind.find_labels(splits.train or splits.pool, options)
    if is_vqa:
        logger.warning("%s chooses among the answers of the questions that it is scored on; LABELS sets others.", name)
    return kind.find_labels([*splits.pool, *scored], options)


def _warn_of_cut_texts(task: Task, samples: Sequence[Record]) -> None:
    if task.need == "text":  # Passages are made to fit.
        return
    some, room = evenly_spaced(samples, 300), task.tokenizer.room(task.card.max_length)
    texts = [text for each in some for text in (*each.captions, each.question, " ".join(each.texts)) if text]
    cut = sum(len(task.tokenizer.encode(text)) > room for text in texts)
    if cut > len(texts) / 20:
        key = f"TASKS.{task.card.name}.MAX_LENGTH"
        logger.warning("%s cuts about %d%% of its texts at %d tokens.", key, 100 * cut / len(texts), room)
