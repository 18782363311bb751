"""The gradient of one task's batch, which is the same however many microbatches it is computed in."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from uniperceiver.engine.solver import autocast
from uniperceiver.model import Features, UniPerceiver
from uniperceiver.seeding import derive_seed, seeded
from uniperceiver.segments import Batch
from uniperceiver.tasks import Task


def add_gradients(
    model: UniPerceiver,
    task: Task,
    batch: Batch,
    *,
    key: tuple[object, ...],
    microbatches: int = 1,
    factor: float = 1.0,
    balance: float = 0.0,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Add `factor` times the gradient of the loss to `.grad`, and return the loss.

    `key` fixes the dropout and the gate noise, and `balance` is the weight of the gates' balance loss.
    """
    batch = batch.to(model.device)
    parts = batch.split(microbatches)

    def encode(index: int) -> Features:
        with seeded(*key, task.card.name, index, device=model.device), autocast(model.device, dtype):
            return model(parts[index].inputs, parts[index].targets, derive_seed(*key))

    def loss_of(features: Features, part: Batch) -> Tensor:
        with autocast(model.device, dtype):
            return task.loss(model, features, part) + balance * features.balance

    if batch.paired and len(parts) > 1:
        return _in_two_passes(encode, len(parts), lambda features: loss_of(features, batch), factor)
    counts = [len(part.answers()) for part in parts]
    total = torch.zeros((), device=model.device)
    for index, part in enumerate(parts):
        if counts[index]:
            loss = loss_of(encode(index), part) * (counts[index] / sum(counts))
            if loss.requires_grad:  # Not so where the task touches only frozen weights.
                (loss * factor).backward()
            total += loss.detach()
    return total


def _in_two_passes(
    encode: Callable[[int], Features], parts: int, loss_of: Callable[[Features], Tensor], factor: float
) -> Tensor:
    """For a loss that compares every sample with every other, in the memory of one microbatch.

    The first pass finds all features and the loss's gradient with respect to them. The second encodes each microbatch
    again, with the same dropout, and carries its rows of that gradient into the weights.
    """
    with torch.no_grad():
        first = [encode(index) for index in range(parts)]
    inputs = torch.cat([features.inputs for features in first]).requires_grad_()
    targets = torch.cat([features.targets for features in first if features.targets is not None]).requires_grad_()
    balance = first[0].balance.requires_grad_()  # All microbatches make the same decisions.
    loss = loss_of(Features(inputs, targets, balance))
    (loss * factor).backward()
    assert inputs.grad is not None and targets.grad is not None and balance.grad is not None
    sizes = [len(features.inputs) for features in first]
    for index, rows in enumerate(zip(inputs.grad.split(sizes), targets.grad.split(sizes), strict=True)):
        pairs = zip(encode(index), (*rows, balance.grad / parts), strict=True)
        live = [(output, gradient) for output, gradient in pairs if output is not None and output.requires_grad]
        if live:
            torch.autograd.backward([output for output, _ in live], [gradient for _, gradient in live])
    return loss.detach()


@contextmanager
def normalized(parameters: Iterable[nn.Parameter], norm: float) -> Iterator[None]:
    """Scale the gradient that the block adds to the given norm, so that no task outweighs another by its size."""
    earlier = {parameter: parameter.grad for parameter in parameters}
    for parameter in earlier:
        parameter.grad = None
    yield
    added = [parameter.grad for parameter in earlier if parameter.grad is not None]
    scale = norm / torch.nn.utils.get_total_norm(added).clamp(min=1e-12)
    for parameter, before in earlier.items():
        if parameter.grad is None:
            parameter.grad = before
        else:
            parameter.grad.mul_(scale).add_(0 if before is None else before)
