"""Gates that choose experts for a whole segment from its route. E experts, k choices.

Tasks that are added later get experts of their own, and may draw on the frozen ones of earlier tasks.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.errors import InputError, suggest
from uniperceiver.moe.matmul import full_precision
from uniperceiver.segments import Attributes, Route, to_device

Router = Literal["attribute", "modality", "task"]

_GAP = 2.0
_TURNS = {
    Route.of("", "image", reads=("image",)).attributes: 0,
    Route.of("", "text", reads=("image",), target=True).attributes: 1,
    Route.of("", "image", reads=("image", "text")).attributes: 2,
    Route.of("", "text", reads=("image", "text"), causal=True).attributes: 3,
    Route.of("", "text", reads=("text",)).attributes: 5,
    Route.of("", "text", reads=("image", "text")).attributes: 6,
    Route.of_words("").attributes: 7,
}
"""The order in which the built-in tasks' routes are dealt experts. With too few to go round, like shares with like."""


class Decision(NamedTuple):
    """The experts chosen for one segment, best first.

    A gate that is called by itself in training on a GPU lists all experts, with weight 0 for those not chosen, because
    naming them would stall the host in every layer. So does compiled code, where it would break the graph.
    """

    experts: tuple[int, ...]
    weights: Tensor | None
    """[k], or None to take a single expert as it is."""
    probabilities: Tensor | None = None
    """[E], the gate's softmax over all experts, for the balance loss."""


class Gate(nn.Module, ABC):
    """Scores the experts for a route, always in fp32, and takes the best.

    Args:
        router: what the gate sees: the eight attributes, the modality, or the task and its side (input or target).
        tasks: the names that the `task` router knows.
        noise: in training, scores get normal noise with a standard deviation of `noise` / E.
    """

    def __init__(self, num_experts: int, top_k: int, router: Router, tasks: Sequence[str], noise: float) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts:
            raise InputError(f"top_k is {top_k}, but must lie between 1 and the number of experts, {num_experts}.")
        if router not in get_args(Router):
            raise InputError(f"Unknown router {router!r}. {suggest(router, get_args(Router))}")
        self.top_k, self.router, self.tasks, self.noise = top_k, router, tuple(tasks), noise

    @abstractmethod
    def logits(self, route: Route) -> Tensor:
        """[E]"""

    def forward(self, route: Route, generator: torch.Generator | None = None) -> Decision:
        """Decide for one route. Training noise comes from `generator`, a CPU one, or else the ambient generator."""
        return decide([self.noisy_logits(route, generator)], self.top_k, alone=self.training)[0]

    def noisy_logits(self, route: Route, generator: torch.Generator | None = None) -> Tensor:
        """[E], for `decide`. Evaluation has no noise."""
        if self.router == "task" and route.task not in self.tasks:
            raise InputError(
                f"The task router has not been trained on {route.task!r}, so it must borrow the route of a trained "
                f"task (TASKS.<name>.ROUTE). {suggest(route.task, self.tasks)}"
            )
        scores = self.logits(route)
        if self.training and self.noise:
            noise = torch.randn(len(scores), generator=generator, device="cpu") * self.noise / len(scores)
            scores = scores + to_device(noise, scores.device)
        return scores


def decide(scores: Sequence[Tensor], top_k: int, alone: bool = False) -> list[Decision]:
    """A decision for each of the `scores` [E], with one read from the device for them all.

    `alone` is for training in which each layer decides for itself, and must not read a GPU at all.
    """
    if not scores:
        return []
    stacked = torch.stack(list(scores))
    # A stable sort breaks ties by index on every device, which `topk` does not promise.
    chosen, probabilities = stacked.argsort(dim=1, descending=True, stable=True)[:, :top_k], stacked.softmax(1)
    # Renormalising a single weight would make it 1 and leave the gate without a gradient.
    weights = probabilities.gather(1, chosen) if top_k == 1 else stacked.gather(1, chosen).softmax(1)
    if torch.compiler.is_compiling() or (alone and not chosen.is_cpu):
        weights = torch.zeros_like(probabilities).scatter(1, chosen, weights)
        named = [tuple(range(len(row))) for row in scores]
    else:
        named = [tuple(experts) for experts in chosen.tolist()]
    # A frozen gate's weights must not draw a backward pass through layers that have nothing to learn.
    return [
        Decision(experts, own if row.requires_grad else own.detach(), shares)
        for row, experts, own, shares in zip(scores, named, weights, probabilities, strict=True)
    ]


class TableGate(Gate):
    """Learns a row of scores for each route. It is the gate for experts that are differences from a base weight.

    Routes start on different experts. They share no parameter that could draw them to the same one, and Adam moves a
    score by about the learning rate in a step, whatever the model's width.
    """

    def __init__(
        self,
        num_experts: int,
        top_k: int = 2,
        *,
        router: Router = "attribute",
        tasks: Sequence[str] = (),
        noise: float = 0.0,
    ) -> None:
        super().__init__(num_experts, top_k, router, tasks, noise)
        rows = {"attribute": 2 ** len(Attributes._fields), "modality": 2, "task": 2 * len(tasks)}[router]
        self.scores = nn.Parameter(dealt_scores(rows, num_experts, top_k, router))

    def logits(self, route: Route) -> Tensor:
        if self.router == "task":
            row = self.tasks.index(route.task) + len(self.tasks) * route.attributes.is_target
        else:
            row = _as_number(route.attributes) if self.router == "attribute" else int(route.attributes.is_text)
        return self.scores[row].float()


def dealt_scores(rows: int, num_experts: int, top_k: int, router: str, device: str | None = None) -> Tensor:
    """[rows, E]: what a `TableGate` starts from. Routes take their first expert in turn, and the others E / k apart.

    Each choice scores `_GAP` below the one before, and so do the remaining experts together. With any number of
    experts, that gives top-2 the weights 0.88 and 0.12, and top-1 the weight 0.88.
    """
    first = [-_GAP * top_k - math.log(max(num_experts - top_k, 1))] * num_experts
    for rank in range(top_k):
        first[rank * (num_experts // top_k)] = -_GAP * rank
    known = {_as_number(flags): turn for flags, turn in _TURNS.items() if router == "attribute"}
    turns = (known.get(row, row) % num_experts for row in range(rows))
    return torch.tensor([first[-turn:] + first[:-turn] for turn in turns], device=device).view(rows, num_experts)


def _as_number(flags: Attributes) -> int:
    return sum(int(flag) << place for place, flag in enumerate(reversed(flags)))


class SegmentGate(Gate):
    """The paper's gate, for whole experts: it embeds a route, normalises that and scores the experts.

    Args:
        activation: put a GELU before the norm.
    """

    def __init__(
        self,
        width: int,
        num_experts: int,
        top_k: int = 2,
        *,
        router: Router = "attribute",
        tasks: Sequence[str] = (),
        noise: float = 0.0,
        activation: bool = False,
    ) -> None:
        super().__init__(num_experts, top_k, router, tasks, noise)
        sizes = {"attribute": len(Attributes._fields), "modality": 2, "task": len(tasks) + 2}
        self.activation = activation
        self.embed = nn.Linear(sizes[router], width)
        self.norm = nn.LayerNorm(width)
        self.score = nn.Linear(width, num_experts, bias=False)

    def logits(self, route: Route) -> Tensor:
        device = self.score.weight.device
        with full_precision(device):
            hidden = to_device(torch.tensor(self._describe(route), dtype=torch.float32, device="cpu"), device)
            hidden = F.linear(hidden, self.embed.weight.float(), self.embed.bias.float())
            hidden = F.gelu(hidden) if self.activation else hidden
            hidden = F.layer_norm(hidden, hidden.shape, self.norm.weight.float(), self.norm.bias.float())
            return F.linear(hidden, self.score.weight.float())

    def _describe(self, route: Route) -> Sequence[bool]:
        flags = route.attributes
        if self.router == "attribute":
            return flags
        if self.router == "modality":
            return flags.is_image, flags.is_text
        return not flags.is_target, flags.is_target, *(task == route.task for task in self.tasks)


def balance_loss(decisions: Sequence[Decision]) -> Tensor:
    """E * sum(mean probability * share of first choices) over one gate's decisions: 1 when the load is even."""
    return balance_losses([decisions])[0]


def balance_losses(gates: Sequence[Sequence[Decision]]) -> Tensor:
    """[gates]: the `balance_loss` of each. They have made equally many decisions."""
    rows = [each.probabilities for decisions in gates for each in decisions if each.probabilities is not None]
    probabilities = torch.stack(rows).unflatten(0, (len(gates), -1))
    return probabilities.shape[2] * probabilities.mean(dim=1).gather(1, probabilities.argmax(dim=2)).mean(dim=1)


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
    """For each stage that trained the route's task, in order: its `Gate`, and its `Reuse` or first expert."""
    noise: torch.Generator | None = None


def _joined(before: Decision | None, own: Decision, first: int) -> Decision:
    experts = tuple(first + index for index in own.experts)
    if before is None or before.weights is None or own.weights is None:
        return own._replace(experts=experts)
    return Decision((*before.experts, *experts), torch.cat([before.weights, own.weights]), own.probabilities)


def decide_in_stages(questions: Sequence[Question], top_k: int, alone: bool = False) -> list[Decision]:
    """For each question, one decision over the experts of all its stages. The gates `decide` together."""
    scores = [gate.noisy_logits(route, noise) for route, stages, noise in questions for gate, _ in stages]
    own, decisions = iter(decide(scores, top_k, alone)), []
    for route, stages, _ in questions:
        so_far = None
        for _, reuse in stages:
            so_far = _joined(so_far, next(own), reuse) if isinstance(reuse, int) else reuse(route, so_far, next(own))
        assert so_far is not None
        decisions.append(so_far)
    return decisions
