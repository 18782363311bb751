"""Tasks that are added later get experts of their own, and may draw on the frozen ones of earlier tasks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from uniperceiver.moe.gates import Decision, decide
from uniperceiver.segments import Route, to_device


class Reuse(nn.Module):
    """A signed weight on each of the `earlier` experts, for the inputs and the targets of each new task.

    They start at zero, so a new task starts from the base weights. Competing for a gate's top k instead, an earlier
    expert would either change that start or never be chosen, and so never get a gradient.
    """

    def __init__(self, tasks: Sequence[str], earlier: int) -> None:
        super().__init__()
        self.tasks = tuple(tasks)
        self.shares = nn.Parameter(torch.zeros(2 * len(tasks), earlier))

    def forward(self, route: Route, before: Decision | None, own: Decision) -> Decision:
        """One decision over all experts. `own` counts from the first new one; `before` is what the task had so far."""
        shares = self.shares[2 * self.tasks.index(route.task) + route.attributes.is_target].float()
        assert own.weights is not None
        if before is not None and before.weights is not None:
            shares = shares.index_add(0, to_device(torch.tensor(before.experts), shares.device), before.weights)
        experts = (*range(len(shares)), *(len(shares) + index for index in own.experts))
        return Decision(experts, torch.cat([shares, own.weights]), own.probabilities)


class Question(NamedTuple):
    """Which experts does one route take in one layer?"""

    route: Route
    stages: Sequence[tuple[Any, Any]]
    """For each stage that trained the route's task, in order: its `Gate`, and its `Reuse` or, in the first, None."""
    noise: torch.Generator | None = None


def decide_in_stages(questions: Sequence[Question], top_k: int, alone: bool = False) -> list[Decision]:
    """For each question, one decision over the experts of all its stages. The gates `decide` together."""
    scores = [gate.noisy_logits(route, noise) for route, stages, noise in questions for gate, _ in stages]
    own, decisions = iter(decide(scores, top_k, alone)), []
    for route, stages, _ in questions:
        so_far = None
        for _, reuse in stages:
            so_far = next(own) if reuse is None else reuse(route, so_far, next(own))
        assert so_far is not None
        decisions.append(so_far)
    return decisions
