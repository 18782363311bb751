"""How much tasks conflict in each layer. T tasks, N batches, P parameters.

With g_i[a] the gradient of task i on its batch a, D(i, j, a) is the mean over b != a of dot(g_j[b] / |g_j[b]|, g_i[a]),
and I(i, j) the mean over a of D(i, j, a) / D(i, i, a): what a step for j does for i, over what a step for i would.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.data.sampling import plans
from uniperceiver.errors import InputError
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.parallel import parallelize
from uniperceiver.progress import ProgressBar
from uniperceiver.tasks import TaskData
from uniperceiver.training.loader import load_steps
from uniperceiver.training.objective import Objective
from uniperceiver.training.solver import SolverConfig

_unit = partial(F.normalize, dim=1, eps=1e-30)
logger = logging.getLogger(__name__)


class Estimate(NamedTuple):
    values: Tensor
    """[T, T]: I(i, j). NaN where either task has no gradient."""
    errors: Tensor
    """[T, T]: the standard error of the mean over a."""


class Interference(NamedTuple):
    tasks: tuple[str, ...]
    batches: int
    layers: Mapping[int, Estimate]
    """Only those that have trainable weights."""


def estimate(gradients: Callable[[], Iterable[Mapping[int, Tensor]]]) -> dict[int, Estimate]:
    """`gradients()` yields, for each of the N batches, [T, P] by layer. It is called twice, and must repeat itself.

    The first pass sums the directions and the second meets each gradient with that sum, so memory does not grow with N.
    """
    directions: dict[int, Tensor] = {}
    for layers in gradients():
        for layer, rows in layers.items():
            directions[layer] = _unit(rows).add_(directions.get(layer, 0))
    ratios: dict[int, list[Tensor]] = {layer: [] for layer in directions}
    for layers in gradients():
        for layer, rows in layers.items():
            products = (rows @ (directions[layer] - _unit(rows)).T).cpu().double()  # D, times N - 1.
            own = products.diagonal()[:, None]
            ratios[layer].append((products / own).where(own != 0, torch.nan))
    estimates = {}
    for layer, each in ratios.items():
        stacked = torch.stack(each)
        count = stacked.isfinite().sum(dim=0)
        values = stacked.nanmean(dim=0).where(count.diagonal()[None] > 0, torch.nan)
        errors = ((stacked - values).square().nanmean(dim=0) / (count - 1)).sqrt()
        estimates[layer] = Estimate(values, errors)
    return estimates


def measure_interference(
    model: UniPerceiver, tasks: Sequence[TaskData], *, batches: int, seed: int = 0, microbatches: int = 1
) -> Interference:
    """On the first training batches of each task, over the trainable weights of each block, with no dropout or noise.

    The model is left in evaluation mode.
    """
    tasks = [data for data in tasks if data.train]
    if len(tasks) < 2:
        raise InputError(f"Interference needs at least two tasks with a WEIGHT above 0, not {len(tasks)}.")
    if batches < 2:
        raise InputError(f"Interference compares different batches, so it needs at least 2, not {batches}.")
    blocks = {at: [x for x in block.parameters() if x.requires_grad] for at, block in enumerate(model.encoder.blocks)}
    blocks = {layer: parameters for layer, parameters in blocks.items() if parameters}
    if not blocks:
        raise InputError("Every block is frozen, so tasks cannot conflict there. See MODEL.FREEZE and TRAIN_ONLY.")
    pools = [data.pool for data in tasks]
    stacked = {at: torch.zeros(len(tasks), sum(x.numel() for x in blocks[at]), device=model.device) for at in blocks}
    bad_files: dict[str, str] = {}
    sharded, config = parallelize(model.eval()), SolverConfig(accumulate=microbatches)

    def gradients() -> Iterator[dict[int, Tensor]]:
        with closing(load_steps(tasks, plans(pools, 0, seed, 0, batches), seed, 0)) as steps:
            for loaded in steps:
                bad_files.update(loaded.unreadable.values())
                for index, data in enumerate(tasks):
                    if data.name not in loaded.batches:
                        raise InputError(f"A batch of {data.name} has no readable file. Run `uniperceiver check-data`.")
                    batch, key = loaded.batches[data.name], (seed, loaded.plan.step)
                    model.zero_grad()
                    if not _backward(Objective(sharded, data.task, batch, config, key=key)).isfinite():
                        raise InputError(f"The loss of {data.name} is not finite with these weights.")
                    for layer, parameters in blocks.items():
                        stacked[layer][index] = _flat_gradient(parameters)
                    bar.update()
                yield stacked
        model.zero_grad()

    with ProgressBar("Gradients", 2 * batches * len(tasks)) as bar:
        layers = estimate(gradients)
    for reason in bad_files.values():
        logger.warning("Skipped a sample. %s", reason)
    return Interference(tuple(data.name for data in tasks), batches, layers)


def _backward(objective: Objective) -> Tensor:
    """Add the gradient of the task's loss, and return that loss."""
    for index, batch in enumerate(objective.microbatches):
        with objective.scope(index):
            loss = objective.loss(index, objective.model(batch.inputs, batch.targets, objective.noise_seed))
        if loss.requires_grad:
            loss.backward()
    return objective.outcome().loss


def _flat_gradient(parameters: Sequence[nn.Parameter]) -> Tensor:
    """[P]. An expert that was not chosen has no gradient, which counts as zeros."""
    return torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in parameters])
