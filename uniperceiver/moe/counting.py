"""Counting tokens per expert, and one capacity for all ranks together, as in FastMoE and Paddle.

There are E experts on W ranks, L = E / W on each. An id is a global expert index, or -1 for a choice that was dropped.
Ids of any shape are read row by row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver import comm


class Counts(NamedTuple):
    sent: Tensor
    """[E]: what this rank sends to each expert."""
    received: Tensor
    """[W * L]: entry w * L + j is what rank w sends to this rank's expert j."""


def count_tokens(ids: Tensor, num_experts: int, group: comm.Group = None) -> Counts:
    # Unlike `bincount`, this does not read the largest id on the host.
    bins = ids.flatten() + 1
    sent = bins.new_zeros(num_experts + 1).scatter_add_(0, bins, torch.ones_like(bins))[1:]
    return Counts(sent, comm.all_to_all(sent, group))


def sort_by_expert(ids: Tensor, num_experts: int) -> Tensor:
    """The flat indices of all entries: grouped by expert, each group in its original order, the dropped ones last."""
    return (ids.flatten() % (num_experts + 1)).argsort(stable=True)


def token_positions(ids: Tensor, num_experts: int) -> Tensor:
    """The same without the dropped ones. With k choices each, entry i belongs to token i // k."""
    return sort_by_expert(ids, num_experts)[: int((ids >= 0).sum())]


def queue_places(ids: Tensor, num_experts: int) -> Tensor:
    """For each entry, how many earlier ones chose the same expert."""
    order = sort_by_expert(ids, num_experts)
    starts = torch.cat([ids.new_zeros(1), count_tokens(ids, num_experts).sent.cumsum(0)])
    places = torch.arange(len(order), device=ids.device) - starts[ids.flatten()[order]]
    return torch.empty_like(places).scatter_(0, order, places).view(ids.shape)


def limit_counts(received: Tensor, capacity: Tensor | int, ranks: int) -> Tensor:
    """Grant the requests [W * L] in rank order until each expert's `capacity`, one number or [L], is used up."""
    wanted = received.view(ranks, -1)
    earlier = wanted.cumsum(dim=0) - wanted
    return torch.minimum(wanted, (capacity - earlier).clamp(min=0)).flatten()


def prune_ids(ids: Tensor, granted: Tensor) -> Tensor:
    """Drop the entries that come after the `granted` [E] of their expert."""
    return ids.where(queue_places(ids, len(granted)) < granted[ids], -1)


def apply_global_capacity(
    ids: Tensor, num_experts: int, capacity: Tensor | int, group: comm.Group = None
) -> tuple[Counts, Tensor]:
    """The counts and ids that remain if no expert takes more than `capacity` from all ranks together."""
    received = limit_counts(count_tokens(ids, num_experts, group).received, capacity, comm.size(group))
    sent = comm.all_to_all(received, group)
    return Counts(sent, received), prune_ids(ids, sent)
