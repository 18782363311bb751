"""One training step, the same under every layout of ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from torch import Tensor

from uniperceiver.parallel import ShardedModel
from uniperceiver.segments import Batch
from uniperceiver.tasks import TaskData
from uniperceiver.training.objective import Objective, Outcome
from uniperceiver.training.pipeline import Pipeline
from uniperceiver.training.solver import Solver


class StepResult(NamedTuple):
    outcomes: dict[str, Outcome]
    """By task."""
    grad_norm: Tensor
    """Before clipping. If it is not finite, the weights have not changed."""
    loss_scale: Tensor


def train_step(
    sharded: ShardedModel,
    solver: Solver,
    tasks: Mapping[str, TaskData],
    batches: Mapping[str, Batch],
    step: int,
    *,
    seed: int = 0,
    pipeline: Pipeline | None = None,
) -> StepResult:
    """Update the weights on this rank's rows of each task's batch."""
    config, loss_scale, outcomes = solver.config, solver.loss_scale.value, {}
    last_microbatch = config.accumulate - 1
    # Ranks sum their gradients during the last backward pass of these tasks, which `call_last` announces.
    summed_after = list(batches) if config.normalize_task_gradients else list(batches)[-1:]

    # It goes through `sharded.call`, so that sharded weights are whole while it runs.
    def forward(objective: Objective, index: int) -> Tensor:
        microbatch = objective.microbatches[index]
        features = sharded.model(microbatch.inputs, microbatch.targets, objective.noise_seed)
        return objective.loss(index, features) + objective.router_loss(index, features.loads, features.target_loads)

    for name, batch in batches.items():
        factor = tasks[name].loss_weight * loss_scale
        with normalized(sharded, factor) if config.normalize_task_gradients else nullcontext():
            objective = Objective(sharded, tasks[name].task, batch, config, key=(seed, step), factor=factor)
            if pipeline is not None:
                pipeline.forward_backward(objective)
            else:
                for index in range(config.accumulate):
                    call = sharded.call_last if index == last_microbatch and name in summed_after else sharded.call
                    with objective.scope(index):
                        loss = call(forward, objective, index)
                    if loss.requires_grad:  # Not so where the task touches only frozen weights.
                        loss.backward()
        outcomes[name] = objective.outcome()
    if not config.normalize_task_gradients:
        sharded.sum_gradients()

    norm = sharded.squared_gradient_norms().sum().sqrt() / loss_scale
    excess = ((norm + 1e-6) / config.clip_norm).clamp(min=1) if config.clip_norm else 1
    solver.update(step, norm, divisor=excess * loss_scale)
    sharded.model.limit_logit_scales()
    solver.update_paddings([outcome.loads for outcome in outcomes.values()])
    return StepResult(outcomes, norm, loss_scale)


@contextmanager
def normalized(sharded: ShardedModel, norm: Tensor | float) -> Iterator[None]:
    """Sum the gradient that the block adds over the ranks, and scale it to `norm`, so that tasks weigh alike."""
    earlier = {part.value: part.value.grad for part in sharded.parts.values()}
    for parameter in earlier:
        parameter.grad = None
    yield
    sharded.sum_gradients()
    scale = norm / sharded.squared_gradient_norms().sum().sqrt().clamp(min=1e-12)
    for parameter, before in earlier.items():
        if parameter.grad is None:
            parameter.grad = before
        else:
            parameter.grad.mul_(scale).add_(0 if before is None else before)
