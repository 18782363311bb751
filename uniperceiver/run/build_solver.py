"""From the `SOLVER` keys and the amount of data to a `SolverConfig`."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from uniperceiver.config.load import Config, from_keys, with_keys
from uniperceiver.errors import InputError
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import ModelConfig
from uniperceiver.parallel import Parallelism
from uniperceiver.tasks import TaskData
from uniperceiver.training.parameters import parameter_groups, select
from uniperceiver.training.solver import SolverConfig, steps_per_epoch

_LONGEST_EVAL_PERIOD = 500
_USUAL_EPOCHS = 5
_AUTO_RATE, _AUTO_RATE_BATCH = 3e-3, 256
_HIGHEST_TOWER_RATE, _TOWER_RATE = 1e-4, 1e-5

logger = logging.getLogger(__name__)


def _base_rate(config: Config, tasks: Sequence[TaskData]) -> float:
    """Small batches give noisy steps, which undo what a pretrained model knows unless they are smaller too."""
    share = min(max(data.batch_size for data in tasks if data.train) / _AUTO_RATE_BATCH, 1)
    return _AUTO_RATE * share if config.SOLVER.BASE_LR == "auto" else config.SOLVER.BASE_LR


def with_tower_rates(config: Config, model: UniPerceiver, tasks: Sequence[TaskData]) -> Config:
    """A rate that suits new weights wrecks a pretrained tower, so one that trains is slowed unless it has a factor."""
    solver, factors = config.SOLVER, dict(config.SOLVER.LR_FACTORS)
    scales = parameter_groups(model, solver.WEIGHT_DECAY, solver.LAYER_DECAY, factors)
    for side in ("image", "text"):
        if model.config.side(side).tower is None or model.config.experts.stages or side in factors:
            continue
        tower = {name: model.get_parameter(name) for name in select(model, side, "")}
        rate = _base_rate(config, tasks)
        rates = {name: rate * scales[name][0] for name in tower if tower[name].requires_grad}
        fast = sum(tower[name].numel() for name in rates if rates[name] > _HIGHEST_TOWER_RATE)
        if 2 * fast > sum(each.numel() for each in tower.values()):
            factors[side] = _TOWER_RATE / max(rates.values())
            logger.info(
                "The pretrained %s tower is not frozen, so it trains at %g. MODEL.FREEZE [%s] keeps it as it is, and "
                "SOLVER.LR_FACTORS.%s sets its share of BASE_LR.",
                *(side, _TOWER_RATE, side, side),
            )
    return with_keys(config, {"SOLVER.LR_FACTORS": Config(factors)})


def build_solver_config(config: Config, model: ModelConfig, tasks: Sequence[TaskData]) -> SolverConfig:
    solver, plan = config.SOLVER, from_keys(Parallelism, config.PARALLEL)
    if len(solver.BETAS) != 2:
        raise InputError(f"SOLVER.BETAS takes two numbers, such as [0.9, 0.95], not {solver.BETAS}.")
    if solver.OPTIMIZER == "lamb" and max(plan.shard, plan.grid) > 1:
        raise InputError(
            "SOLVER.OPTIMIZER lamb needs the norms of whole tensors, which PARALLEL.SHARD and TENSOR split. Use adamw."
        )
    if solver.NEGATIVES == "batch" and plan.pipeline > 1:
        raise InputError("A pipeline never has a whole batch's features at once, so SOLVER.NEGATIVES cannot be batch.")
    values: dict[str, Any] = _periods(config, tasks) | {
        "base_lr": _base_rate(config, tasks),
        "accumulate": plan.microbatches(_accumulate(config, tasks)),
        "negatives": solver.NEGATIVES or ("microbatch" if plan.pipeline > 1 else "batch"),
        "balance_loss": 0.01 * model.experts.by_token if config.MOE.BALANCE_LOSS is None else config.MOE.BALANCE_LOSS,
    }
    if plan.pipeline > 1:
        logger.info(
            "The pipeline splits each rank's rows into %d microbatches (SOLVER.ACCUMULATE). Retrieval negatives come "
            "from the microbatch alone.",
            values["accumulate"],
        )
    return replace(from_keys(SolverConfig, solver, config.MOE.TOKEN), **values)


def _periods(config: Config, tasks: Sequence[TaskData]) -> dict[str, Any]:
    """The length of the run, and the periods that are left to follow from the amount of data."""
    solver, epoch = config.SOLVER, steps_per_epoch(tasks, config.SOLVER.TASKS_PER_STEP)
    if any(data.by_folds for data in tasks):
        return {"max_iter": 0, "warmup_iters": 0, "eval_period": 0}
    if solver.PATIENCE and not any(data.train and data.val for data in tasks):
        raise InputError(
            "SOLVER.PATIENCE needs validation, but SOLVER.EVAL_PERIOD is 0 or no trained task has records to validate "
            "on. Give it more data, or set SOLVER.PATIENCE 0."
        )
    epochs = _USUAL_EPOCHS if solver.EPOCHS == "auto" else solver.EPOCHS
    steps = math.ceil(round(epochs * epoch, 6)) if epochs else solver.MAX_ITER
    # Validating costs about as much per record as training does, and should take a small share of the time.
    affordable = 4 * max(len(data.val) / data.batch_size for data in tasks)
    period = math.ceil(max(min(epoch, _LONGEST_EVAL_PERIOD), affordable))
    warmup = min(steps // 10, SolverConfig.warmup_iters)
    return {
        "max_iter": steps,
        "warmup_iters": warmup if solver.WARMUP_ITERS is None else solver.WARMUP_ITERS,
        "eval_period": period if solver.EVAL_PERIOD is None else solver.EVAL_PERIOD,
        "validate_start": bool(solver.EPOCHS or solver.PATIENCE),
    }


def _accumulate(config: Config, tasks: Sequence[TaskData]) -> int:
    for data in (data for data in tasks if 0 < 4 * len(data.train) < data.batch_size and not data.by_folds):
        logger.warning(
            "TASKS.%s.BATCH_SIZE is %d, but it has only %d training samples, so each batch holds them many times over.",
            data.name, data.batch_size, len(data.train),
        )  # fmt: skip
    rows = max(data.batch_size for data in tasks if data.train)
    if rows < config.SOLVER.ACCUMULATE:
        logger.warning("SOLVER.ACCUMULATE splits a batch, and does not enlarge it. None has more than %d rows.", rows)
    return min(config.SOLVER.ACCUMULATE, rows)
