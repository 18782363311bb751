"""`uniperceiver train --dry-run`: the checks of a real start, and what the run would cost, in one small process.

On a machine that does not have the data, records are made up from the tasks' keys.
"""

import logging
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from uniperceiver.config.load import Config, from_keys, output_folder, with_keys
from uniperceiver.data import Need, Record, Source
from uniperceiver.data.sampling import draw_tasks, plans
from uniperceiver.errors import InputError
from uniperceiver.inference.devices import pick_device
from uniperceiver.inference.evaluator import check_files
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import TaskCard
from uniperceiver.parallel import Parallelism, Recompute
from uniperceiver.run.architecture import fit_is_enough
from uniperceiver.run.beginning import begin
from uniperceiver.run.build_model import build_model
from uniperceiver.run.build_solver import build_solver_config
from uniperceiver.run.build_tasks import build_tasks
from uniperceiver.run.folder import has_run
from uniperceiver.run.resuming import check_resumable
from uniperceiver.run.splits import TaskTypes, read_splits
from uniperceiver.seeding import seeded
from uniperceiver.tasks import TASK_TYPES, Task, TaskData
from uniperceiver.training.estimate import Setup, Workload, estimate
from uniperceiver.training.parameters import check_trainable, parameter_groups
from uniperceiver.training.precision import compute_dtype

_STEPS = 1000
"""Drawn to learn how often each task comes up."""

CLASSES = 1000
ASSUMED = (
    "a trained tokenizer reaches TOKENIZER.VOCAB_SIZE, texts are about MAX_LENGTH long, images have CAPTIONS_PER_IMAGE "
    f"captions, tasks with VIDEO.FRAMES read clips, and without LABELS there are {CLASSES} classes or "
    "MAX_ANSWERS answers"
)

logger = logging.getLogger(__name__)


def dry_run(
    config: Config, world_size: int | None = None, *, resume: bool = False, task_types: TaskTypes = TASK_TYPES
) -> dict[str, Any]:
    """Plan `train(config)` on that many ranks, or the fewest that its layout needs. Returns what `--json` prints."""
    plan = from_keys(Parallelism, config.PARALLEL)
    world = plan.fewest_ranks if world_size is None else world_size
    if world < 1:
        raise InputError(f"The world size must be at least 1, not {world}.")
    plan.check_ranks(world)
    folder = output_folder(config)
    config, start = begin(config)
    with TemporaryDirectory() as scratch:  # For built-in data.
        asked, config = config, with_keys(config, {"OUTPUT_DIR": scratch})
        try:
            may_fold = fit_is_enough(config, start) and not has_run(folder)
            splits, from_data = read_splits(config, task_types, training=True, may_fold=may_fold), True
        except (InputError, OSError) as error:
            config, task_types = _with_placeholders(config, task_types)
            splits, from_data = read_splits(config, task_types, training=True), False
            logger.warning("A real start would stop here: %s\nPlanning from the keys instead: %s.", error, ASSUMED)
        architecture, processor, tasks = build_tasks(config, start, splits, task_types, training=True)
        model, _ = build_model(config, start, architecture, training=True)
        check_trainable(model, tasks)
        if from_data:
            check_files(tasks)
        check_resumable(asked, folder, splits if from_data else None, model.config, resume=resume)
        workloads = _workloads(model, [data for data in tasks if data.train], config.SOLVER.TASKS_PER_STEP, config.SEED)
    solver, plan = build_solver_config(config, model.config, tasks), plan.for_model(model.config)
    plan.check_model(model.config)
    parameter_groups(model, solver.weight_decay, solver.layer_decay, solver.lr_factors)
    # The run may be meant for a device that this machine lacks.
    dtype = compute_dtype(solver.precision, pick_device("cpu" if config.MODEL.DEVICE == "cpu" else None))
    return {
        "world_size": world,
        "data_ranks": plan.data_ranks(world),
        "microbatches": solver.accumulate,
        "precision": str(dtype).removeprefix("torch."),
        "shapes_from": "data" if from_data else "keys",
        "vocabulary": len(processor.tokenizer),
        **estimate(model, workloads, Setup(plan, world, from_keys(Recompute, config.RECOMPUTE), dtype, solver)),
    }


def _workloads(model: UniPerceiver, tasks: Sequence[TaskData], per_step: int, seed: int) -> list[Workload]:
    """Of each task's first batch, with blank images."""
    pools, side = [data.pool for data in tasks], model.config.image.size
    drawn = Counter(pool.name for step in range(_STEPS) for pool in draw_tasks(pools, per_step, seed, step + 1))
    first, workloads = next(plans(pools, 0, seed, 0, 1)).samples, []
    for data in tasks:
        records = [data.train[index] for index in first[data.name]]
        blank = torch.zeros(()).expand(len(records), data.task.card.clips.frames, 3, side, side)
        with seeded(seed, "batch", data.name, 1):
            batch = data.task.batch(records, None if records[0].file is None else blank)
        workloads.append(Workload.of(model, batch, drawn[data.name] / _STEPS))
    return workloads


def _with_placeholders(config: Config, task_types: TaskTypes) -> tuple[Config, dict[str, type[Task]]]:
    """A config and task types that read nothing, and otherwise go through all that the real ones do."""
    config = config.clone()
    config.defrost()
    for name, keys in config.TASKS.items():
        keys.update(dict.fromkeys(("VAL_DATA", "TEST_DATA", "TRAIN_SPLIT", "VAL_SPLIT", "TEST_SPLIT", "LABEL_SET")))
        keys.DATA, keys.TRAIN_FRACTION = name, 1.0
    return config, {name: _without_data(kind, config) for name, kind in task_types.items()}


def _without_data(kind: type[Task], config: Config) -> type[Task]:
    class Placeholder(kind):  # type: ignore[valid-type, misc]
        @classmethod
        def read(cls, source: Source) -> list[Record]:
            return _records(config.TASKS[source.path.name], kind.need, config.PROMPT.CLASSES)

        @classmethod
        def texts(cls, card: TaskCard, records: Sequence[Record]) -> Iterator[str]:
            yield from kind.texts(card, records)
            # Every new word takes at least one merge.
            for letters in islice(product(string.ascii_lowercase, repeat=5), config.TOKENIZER.VOCAB_SIZE):
                yield f" {''.join(letters)}" * 2

    return Placeholder


def _records(keys: Config, need: Need, prompted: int | None) -> list[Record]:
    count = {"label": prompted or CLASSES, "question": keys.MAX_ANSWERS}.get(need, 2)
    labels = keys.LABELS or [f"class {index}" for index in range(count)]
    text = " ".join("a" * max((keys.MAX_LENGTH or TaskCard.max_length) - 2, 1))
    suffix = ".mp4" if keys.VIDEO.FRAMES else ".jpg"

    def record(split: str, index: int, label: str) -> Record:
        has_file = need not in ("text", "labelled_text")
        return Record(
            "a placeholder",
            Path(f"{split}{index}{suffix}") if has_file else None,
            captions=(text,) * keys.CAPTIONS_PER_IMAGE * (need == "captions"),
            label=label if need in ("label", "labelled_text") else None,
            question=text if need == "question" else None,
            answers=(label,) * (need == "question"),
            texts=() if has_file else (text if split == "train" else split,),
            split=split,
        )

    return [record(split, *each) for split in ("train", "val", "test") for each in enumerate(labels)]
