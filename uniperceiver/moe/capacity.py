"""Counting tokens per expert, and how many an expert takes in training: on one rank, or on all as in FastMoE.

S tokens, k choices. There are E experts on W ranks, L = E / W on each. An id is a global expert index, or -1 for a
choice that was dropped. Ids of any shape are read row by row.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from uniperceiver import comm
from uniperceiver.errors import InputError, suggest

Priority = Literal["auto", "order", "random", "weight"]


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


@dataclass(frozen=True)
class Capacity:
    """Each expert takes ceil(k * factor * S / E) of the S real tokens of a call: at least `minimum`, and at most S.

    Args:
        priority: which tokens a full expert keeps: the earliest, random ones, or those whose first choice has the
            highest weight. `auto` is `random` for top-1 and `order` otherwise. First choices go before second ones.
        across_ranks: one capacity for the tokens of the whole expert group. Lower ranks are served first, and a
            token's choices queue together.
    """

    factor: float = 1.0
    minimum: int = 4
    priority: Priority = "auto"
    across_ranks: bool = False

    def __post_init__(self) -> None:
        if not self.factor > 0 or self.minimum < 0:
            raise InputError(f"A capacity needs a factor above 0 and a minimum of at least 0, not {self}.")
        if self.priority not in get_args(Priority):
            raise InputError(f"Unknown priority {self.priority!r}. {suggest(self.priority, get_args(Priority))}")

    def slots(self, tokens: Tensor, top_k: int, num_experts: int) -> Tensor:
        # In whole numbers, because floats would round 1.1 * 50 up to 56.
        share = Fraction(min(self.factor, num_experts)).limit_denominator(10**6) * top_k / num_experts
        wanted = (tokens * share.numerator + share.denominator - 1) // share.denominator
        return torch.minimum(wanted.clamp(min=self.minimum), tokens)

    def drop(self, ids: Tensor, weights: Tensor, num_experts: int, group: comm.Group) -> Tensor:
        """The ids [S, k] with -1 for the choices that found their expert full. `weights` [S, k] are the gate's."""
        top_k, tokens = ids.shape[1], (ids[:, 0] >= 0).sum()
        if self.priority == "weight":
            order = weights[:, 0].argsort(descending=True, stable=True)
        elif self.priority == "random" or (self.priority == "auto" and top_k == 1):
            order = torch.rand(len(ids), device=ids.device).argsort(stable=True)
        else:
            order = torch.arange(len(ids), device=ids.device)
        if self.across_ranks:
            slots = self.slots(comm.all_reduce(tokens, group), top_k, num_experts)
            _, kept = apply_global_capacity(ids[order], num_experts, slots, group)
        else:
            kept = prune_ids(ids[order].T.contiguous(), self.slots(tokens, top_k, num_experts).expand(num_experts)).T
        return torch.empty_like(ids).index_copy_(0, order, kept)


class DynamicPadding:
    """Drops nothing, and pads every expert's rows to a standing size so that shapes seldom change.

    A call that needs more is padded to its need. Treat it like a learning-rate scheduler: `step` it once per training
    step and save its `state_dict`. The layer never changes it, so evaluation and recompute leave it alone.
    """

    def __init__(self, *, start: int = 256, period: int = 20, history: int = 5, margin: int = 20) -> None:
        if min(start, period, history) < 1 or margin < 0:
            raise InputError("Dynamic padding needs a start, period and history of at least 1, and no negative margin.")
        self.period, self.history, self.margin = period, history, margin
        self.size, self.steps = start, 0
        self.needs: list[int] = []

    def step(self, need: int) -> None:
        """Note a `Load.need`. Every `period` steps the size becomes the mean of the last `history`, plus `margin`."""
        self.needs, self.steps = [*self.needs, need][-self.history :], self.steps + 1
        if self.steps % self.period == 0:
            self.size = math.ceil(sum(self.needs) / len(self.needs) + self.margin)

    def state_dict(self) -> dict[str, Any]:
        return {"size": self.size, "steps": self.steps, "needs": list(self.needs)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.size, self.steps, self.needs = state["size"], state["steps"], list(state["needs"])
