"""Communication between ranks. Every function takes a group, and a group of None is this process alone.

The collectives on tensors are differentiable, and their backward passes are their exact adjoints. So if the loss is the
sum of every rank's loss, the gradient of a weight is the sum of its gradients on the ranks that hold it.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from uniperceiver.errors import InputError

Group = dist.ProcessGroup | None
Value = TypeVar("Value")


def world() -> Group:
    """All ranks, or None outside a distributed run."""
    return dist.group.WORLD if dist.is_initialized() and dist.get_world_size() > 1 else None


def _is_alone(group: Group) -> bool:
    # PyTorch skips the collectives of a rank outside the group, which would leave their results undefined.
    if group is not None and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise InputError(f"Rank {dist.get_rank()} is not in this group. `comm.split_world` gives every rank its own.")
    return group is None


def rank(group: Group) -> int:
    return 0 if _is_alone(group) else dist.get_rank(group)


def size(group: Group) -> int:
    return 1 if _is_alone(group) else dist.get_world_size(group)


def barrier(group: Group) -> None:
    all_reduce_max([0], group)


def split_world(key: Callable[[int], object], timeout: timedelta | None = None) -> Group:
    """The group of the ranks that have the same `key(rank)` as this one. All ranks must call it together."""
    parts: dict[object, list[int]] = {}
    for each in range(size(world())):
        parts.setdefault(key(each), []).append(each)
    if len(parts) == size(world()):
        return None
    return cast(Group, dist.new_subgroups_by_enumeration(list(parts.values()), timeout=timeout)[0])


def expert_groups(num_experts: int, timeout: timedelta | None = None) -> tuple[Group, Group]:
    """The ranks that hold all experts between them, and the ranks that hold the same experts as this one.

    With fewer experts than ranks, rank r holds expert r mod `num_experts`.
    """
    ranks = min(num_experts, size(world()))
    if ranks < 1 or num_experts % ranks or size(world()) % ranks:
        raise InputError(f"Of {num_experts} experts and {size(world())} ranks, one number must divide the other.")
    return split_world(lambda each: each // ranks, timeout), split_world(lambda each: each % ranks, timeout)


def all_reduce_max(values: Sequence[int], group: Group) -> list[int]:
    """The maximum of each number over the ranks. If the group has a CPU backend, it waits for no GPU."""
    if _is_alone(group):
        return list(values)
    devices = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
    found = torch.tensor(values, dtype=torch.long, device="cpu" if "cpu" in devices else devices[0])
    dist.all_reduce(found, dist.ReduceOp.MAX, group)
    return found.tolist()


def gather_results(result: Value, group: Group) -> list[Value]:
    """Every rank's Python value, in rank order, on every rank."""
    if _is_alone(group):
        return [result]
    results: list[Any] = [None] * size(group)
    dist.all_gather_object(results, result, group)
    return results


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, run: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.adjoint = adjoint
        return run(x.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(gradient), None, None


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum over the ranks."""

    def run(x: Tensor) -> Tensor:
        total = x.clone()
        dist.all_reduce(total, group=group)
        return total

    return x if _is_alone(group) else _Linear.apply(x, run, partial(all_reduce, group=group))


def all_gather(x: Tensor, group: Group, sizes: Sequence[int] | None = None) -> Tensor:
    """The rows [n, ...] of all ranks, in rank order. Where their numbers differ, `sizes` gives each rank's."""

    def run(x: Tensor) -> Tensor:
        gathered = x.new_empty(size(group) * len(x), *x.shape[1:])
        dist.all_gather_single(gathered, x, group)
        return gathered

    if _is_alone(group):
        return x
    if sizes is not None and (len(sizes) != size(group) or sizes[rank(group)] != len(x)):
        raise InputError(f"Rank {rank(group)} of {size(group)} has {len(x)} rows, but `sizes` is {list(sizes)}.")
    if sizes is None or len(set(sizes)) == 1:
        return _Linear.apply(x, run, partial(reduce_scatter, group=group))
    padded = torch.cat([x, x.new_zeros(max(sizes) - len(x), *x.shape[1:])])
    return torch.cat([part[:n] for part, n in zip(all_gather(padded, group).chunk(len(sizes)), sizes, strict=True)])


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    """This rank's equal share of the rows of the sum over the ranks."""

    def run(x: Tensor) -> Tensor:
        share = x.new_empty(len(x) // size(group), *x.shape[1:])
        dist.reduce_scatter_single(share, x, group=group)
        return share

    return x if _is_alone(group) else _Linear.apply(x, run, partial(all_gather, group=group))


def all_to_all(
    x: Tensor, group: Group, send: Sequence[int] | None = None, receive: Sequence[int] | None = None
) -> Tensor:
    """Send `send[r]` rows to rank r, and return the `receive[r]` rows from each, in rank order. Any may be 0.

    By default the shares are equal. If x needs a gradient on one rank, it must need one on all.
    """

    def run(x: Tensor) -> Tensor:
        received = x.new_empty(len(x) if receive is None else sum(receive), *x.shape[1:])
        dist.all_to_all_single(received, x, list(receive or ()), list(send or ()), group)
        return received

    if (send is None) != (receive is None):
        raise InputError("Give both `send` and `receive`, or neither. An `all_to_all` of `send` gives `receive`.")
    adjoint = partial(all_to_all, group=group, send=receive, receive=send)
    return x if _is_alone(group) else _Linear.apply(x, run, adjoint)
