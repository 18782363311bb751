"""`uniperceiver train --dry-run`: the checks of a real start, and what the run would cost, in one small process."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from uniperceiver.config.load import Config, with_keys
from uniperceiver.data.sampling import draw_tasks, plans
from uniperceiver.errors import InputError
from uniperceiver.inference.devices import pick_device
from uniperceiver.inference.evaluator import check_files
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.parallel.estimate import Estimate, Setup, Workload, estimate
from uniperceiver.run.build_model import build_model
from uniperceiver.run.build_solver import build_parallelism, build_recompute, build_solver_config
from uniperceiver.run.build_tasks import build_tasks
from uniperceiver.run.placeholder_data import ASSUMED, with_placeholders
from uniperceiver.run.resuming import begin, check_resumable
from uniperceiver.run.splits import read_splits
from uniperceiver.seeding import seeded
from uniperceiver.tasks import TASK_TYPES, Task
from uniperceiver.tasks.base import TaskData
from uniperceiver.training.parameters import check_trainable, parameter_groups
from uniperceiver.training.precision import compute_dtype

_STEPS = 1000
"""Drawn to learn how often each task comes up."""

logger = logging.getLogger(__name__)


class DryRun(NamedTuple):
    estimate: Estimate
    setup: Setup
    vocabulary: int
    from_data: bool
    """False if the data could not be read, and the shapes follow from the keys alone."""


def dry_run(
    config: Config,
    world_size: int | None = None,
    *,
    resume: bool = False,
    task_types: Mapping[str, type[Task]] = TASK_TYPES,
) -> DryRun:
    """Plan `train(config)` on that many ranks; by default the fewest that its layout needs."""
    plan = build_parallelism(config)
    fewest = plan.pipeline * math.prod(plan.tensor) * math.lcm(plan.expert, plan.shard)
    world = fewest if world_size is None else world_size
    if world < 1:
        raise InputError(f"The world size must be at least 1, not {world}.")
    plan.check_ranks(world)
    folder = Path(config.OUTPUT_DIR).expanduser()
    config, start = begin(config, folder)
    with TemporaryDirectory() as scratch:  # For built-in data.
        asked, config = config, with_keys(config, {"OUTPUT_DIR": scratch})
        try:
            splits, from_data = read_splits(config, task_types, training=True), True
        except (InputError, OSError) as error:
            config, task_types = with_placeholders(config, task_types)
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
    setup = Setup(
        plan,
        world,
        build_recompute(config),
        solver.accumulate,
        # The run may be meant for a device that this machine lacks.
        compute_dtype(solver.precision, pick_device("cpu" if config.MODEL.DEVICE == "cpu" else None)),
        joint=solver.negatives == "batch",
        penalizes=bool(solver.balance_loss or solver.z_loss),
        averages=bool(solver.ema_decay),
        normalizes=solver.normalize_task_gradients,
    )
    return DryRun(estimate(model, workloads, setup), setup, len(processor.tokenizer), from_data)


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
