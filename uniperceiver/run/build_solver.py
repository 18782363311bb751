"""From the `SOLVER`, `PARALLEL` and `RECOMPUTE` keys to their typed objects."""

import logging
from dataclasses import fields
from datetime import timedelta

import torch

from uniperceiver.config.load import Config
from uniperceiver.errors import InputError
from uniperceiver.model import ModelConfig
from uniperceiver.parallel import Mesh, Parallelism, Recompute
from uniperceiver.training.solver import SolverConfig

logger = logging.getLogger(__name__)


def build_parallelism(config: Config) -> Parallelism:
    keys = config.PARALLEL
    return Parallelism(
        keys.EXPERT,
        keys.SHARD,
        keys.PIPELINE,
        tuple(keys.TENSOR),
        keys.OVERLAP,
        keys.VIRTUAL_STAGES,
        tuple(keys.STAGE_LAYERS),
    )


def build_mesh(config: Config, model: ModelConfig, device: torch.device) -> Mesh:
    return Mesh(build_parallelism(config).for_model(model), device, timedelta(seconds=config.PARALLEL.TIMEOUT))


def build_recompute(config: Config) -> Recompute:
    return Recompute(config.RECOMPUTE.BLOCKS, config.RECOMPUTE.ACTIVATIONS, config.RECOMPUTE.PER_RANK)


def build_solver_config(config: Config, model: ModelConfig, plan: Parallelism) -> SolverConfig:
    solver = config.SOLVER
    if len(solver.BETAS) != 2:
        raise InputError(f"SOLVER.BETAS takes two numbers, such as [0.9, 0.95], not {solver.BETAS}.")
    if solver.OPTIMIZER == "lamb" and max(plan.shard, plan.grid) > 1:
        raise InputError(
            "SOLVER.OPTIMIZER lamb needs the norms of whole tensors, which PARALLEL.SHARD and TENSOR split. Use adamw."
        )
    if solver.NEGATIVES == "batch" and plan.pipeline > 1:
        raise InputError("A pipeline never has a whole batch's features at once, so SOLVER.NEGATIVES cannot be batch.")
    values = {field.name: solver[field.name.upper()] for field in fields(SolverConfig) if field.name.upper() in solver}
    values |= {
        "betas": tuple(solver.BETAS),
        "lr_factors": dict(solver.LR_FACTORS),
        "accumulate": plan.microbatches(solver.ACCUMULATE),
        "negatives": solver.NEGATIVES or ("microbatch" if plan.pipeline > 1 else "batch"),
    }
    if plan.pipeline > 1:
        logger.info(
            "The pipeline splits each rank's rows into %d microbatches (SOLVER.ACCUMULATE). Retrieval negatives come "
            "from the microbatch alone.",
            values["accumulate"],
        )
    balance = 0.01 * model.experts.by_token if config.MOE.BALANCE_LOSS is None else config.MOE.BALANCE_LOSS
    return SolverConfig(**values, balance_loss=balance, z_loss=config.MOE.TOKEN.Z_LOSS)
