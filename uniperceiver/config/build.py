"""From a whole config to the typed objects of a run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import chain
from typing import NamedTuple

from yacs.config import CfgNode

from uniperceiver.config.build_model import build_model, build_tokenizer, describe_model, load_start
from uniperceiver.config.build_tasks import build_card, build_options
from uniperceiver.config.published_labels import apply_label_set
from uniperceiver.config.task_data import Splits, read_splits
from uniperceiver.data.records import Record
from uniperceiver.data.splits import evenly_spaced
from uniperceiver.engine.devices import pick_device
from uniperceiver.engine.jobs import Job
from uniperceiver.engine.parameters import freeze
from uniperceiver.engine.solver import Schedule
from uniperceiver.errors import InputError, suggest
from uniperceiver.model import TaskCard, UniPerceiver
from uniperceiver.processing.processor import UniPerceiverProcessor
from uniperceiver.tasks import TASK_TYPES, Task, TaskOptions
from uniperceiver.tasks.base import media_of

logger = logging.getLogger(__name__)


class Experiment(NamedTuple):
    model: UniPerceiver
    processor: UniPerceiverProcessor
    jobs: list[Job]


def build_experiment(
    config: CfgNode, weights: str | None, *, training: bool, task_types: Mapping[str, type[Task]] = TASK_TYPES
) -> Experiment:
    device, kinds = pick_device(config.MODEL.DEVICE), {}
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
    model = build_model(config, start, weights, described, training=training).to(device)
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
    return Experiment(model, processor, jobs)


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


def build_schedule(config: CfgNode) -> Schedule:
    solver = config.SOLVER
    if len(solver.BETAS) != 2:
        raise InputError(f"SOLVER.BETAS takes two numbers, such as [0.9, 0.95], not {solver.BETAS}.")
    values = {field.name: solver[field.name.upper()] for field in fields(Schedule) if field.name.upper() in solver}
    values |= {"betas": tuple(solver.BETAS), "lr_factors": dict(solver.LR_FACTORS)}
    return Schedule(**values, balance_loss=config.MOE.BALANCE_LOSS)
