"""`uniperceiver train --dry-run`: the checks of a real start, and what the run would cost, in one small process."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from uniperceiver.config.load import Config
from uniperceiver.data.sampling import Pool, draw_tasks, plans
from uniperceiver.errors import InputError
from uniperceiver.inference.devices import pick_device
from uniperceiver.inference.evaluator import check_files
from uniperceiver.model import UniPerceiver
from uniperceiver.parallel.estimate import Estimate, Setup, Workload, estimate
from uniperceiver.run.build import Experiment, draw_up
from uniperceiver.run.build_solver import build_parallelism, build_recompute, build_schedule
from uniperceiver.run.folder import check_folder
from uniperceiver.run.placeholder_data import ASSUMED, with_stand_ins
from uniperceiver.run.splits import read_splits
from uniperceiver.seeding import seeded
from uniperceiver.tasks import TASK_TYPES, Task
from uniperceiver.tasks.task_data import Job
from uniperceiver.training.parameters import parameter_groups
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
    check_folder(config, Path(config.OUTPUT_DIR).expanduser(), resume)
    with TemporaryDirectory() as scratch:  # For built-in data.
        config = config.clone()
        config.defrost()
        config.OUTPUT_DIR = scratch
        experiment, from_data = _real_or_stand_in(config, task_types)
        experiment.check_trainable()
        model, processor, jobs = experiment
        workloads = _workloads(model, [job for job in jobs if job.train], config.SOLVER.TASKS_PER_STEP, config.SEED)
    schedule, plan = build_schedule(config, model.config, plan), plan.for_model(model.config)
    plan.check_model(model.config)
    shapes = {name: each.shape for name, each in model.named_parameters()}
    parameter_groups(model.config, shapes, schedule.weight_decay, schedule.layer_decay, schedule.lr_factors)
    setup = Setup(
        plan,
        world,
        build_recompute(config),
        schedule.accumulate,
        # The run may be meant for a device that this machine lacks.
        compute_dtype(schedule.precision, pick_device("cpu" if config.MODEL.DEVICE == "cpu" else None)),
        joint=schedule.negatives == "batch",
        penalizes=bool(schedule.balance_loss or schedule.z_loss),
        averages=bool(schedule.ema_decay),
        normalizes=schedule.normalize_task_gradients,
    )
    return DryRun(estimate(model, workloads, setup), setup, len(processor.tokenizer), from_data)


def _real_or_stand_in(config: Config, task_types: Mapping[str, type[Task]]) -> tuple[Experiment, bool]:
    try:
        experiment = draw_up(config, config.MODEL.WEIGHTS, training=True, task_types=task_types).experiment
    except (InputError, OSError) as error:
        if _can_read(config, task_types):
            raise
        config, task_types = with_stand_ins(config, task_types)
        experiment = draw_up(config, config.MODEL.WEIGHTS, training=True, task_types=task_types).experiment
        logger.warning("A real start would stop here: %s\nPlanning from the keys instead: %s.", error, ASSUMED)
        return experiment, False
    check_files(experiment.jobs)
    return experiment, True


def _can_read(config: Config, task_types: Mapping[str, type[Task]]) -> bool:
    kinds = {name: task_types[keys.TYPE] for name, keys in config.TASKS.items() if keys.TYPE in task_types}
    try:
        read_splits(config, kinds, training=True)
    except (InputError, OSError):
        return False
    return True


def _workloads(model: UniPerceiver, jobs: Sequence[Job], per_step: int, seed: int) -> list[Workload]:
    """Of each task's first batch, with blank images."""
    pools, side = [Pool(job.name, len(job.train), job.batch_size, job.weight) for job in jobs], model.config.image.size
    drawn = Counter(pool.name for step in range(_STEPS) for pool in draw_tasks(pools, per_step, seed, step + 1))
    first, workloads = next(plans(pools, 0, seed, 0, 1)).samples, []
    for job in jobs:
        records = [job.train[index] for index in first[job.name]]
        blank = torch.zeros(()).expand(len(records), job.task.card.clips.frames, 3, side, side)
        with seeded(seed, "batch", job.name, 1):
            batch = job.task.batch(records, None if records[0].file is None else blank)
        workloads.append(Workload.of(model, batch, drawn[job.name] / _STEPS))
    return workloads
