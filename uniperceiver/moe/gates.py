"""Gates that choose experts for a whole segment from its route. E experts, k choices."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.errors import InputError, suggest
from uniperceiver.moe.products import full_precision
from uniperceiver.segments import Attributes, Route, to_device

Router = Literal["attribute", "modality", "task"]


class Decision(NamedTuple):
    """The experts chosen for one segment, best first.

    Training on a GPU lists all experts, with weight 0 for those not chosen, because naming them would stall the host.
    So does compiled code, where it would break the graph.
    """

    experts: tuple[int, ...]
    weights: Tensor | None
    """[k], or None to take a single expert as it is."""
    probabilities: Tensor | None = None
    """[E], the gate's softmax over all experts, for the balance loss."""


class SegmentGate(nn.Module):
    """Embeds a route, normalises it and scores the experts, always in fp32.

    Args:
        router: what the gate sees: the eight attributes, the modality, or the task and its side (input or target).
        tasks: the names that the `task` router knows.
        noise: in training, scores get normal noise with a standard deviation of `noise` / E.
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
        super().__init__()
        if not 1 <= top_k <= num_experts:
            raise InputError(f"top_k is {top_k}, but must lie between 1 and the number of experts, {num_experts}.")
        sizes = {"attribute": len(Attributes._fields), "modality": 2, "task": len(tasks) + 2}
        if router not in sizes:
            raise InputError(f"Unknown router {router!r}. {suggest(router, sizes)}")
        self.router, self.tasks, self.top_k = router, tuple(tasks), top_k
        self.noise, self.activation = noise, activation
        self.embed = nn.Linear(sizes[router], width)
        self.norm = nn.LayerNorm(width)
        self.score = nn.Linear(width, num_experts, bias=False)

    def _describe(self, route: Route) -> Sequence[bool]:
        flags = route.attributes
        if self.router == "attribute":
            return flags
        if self.router == "modality":
            return flags.is_image, flags.is_text
        if route.task not in self.tasks:
            raise InputError(
                f"The task router has not been trained on {route.task!r}, so it must borrow the route of a trained "
                f"task (TASKS.<name>.ROUTE). {suggest(route.task, self.tasks)}"
            )
        return not flags.is_target, flags.is_target, *(task == route.task for task in self.tasks)

    def forward(self, route: Route, generator: torch.Generator | None = None) -> Decision:
        """Decide for one route. Training noise comes from `generator`, a CPU one, or else the ambient generator."""
        device = self.score.weight.device
        with full_precision(device):
            hidden = to_device(torch.tensor(self._describe(route), dtype=torch.float32, device="cpu"), device)
            hidden = F.linear(hidden, self.embed.weight.float(), self.embed.bias.float())
            hidden = F.gelu(hidden) if self.activation else hidden
            hidden = F.layer_norm(hidden, hidden.shape, self.norm.weight.float(), self.norm.bias.float())
            scores = F.linear(hidden, self.score.weight.float())
        if self.training and self.noise:
            noise = torch.randn(len(scores), generator=generator, device="cpu") * self.noise / len(scores)
            scores = scores + to_device(noise, device)
        # A stable sort breaks ties by index on every device, which `topk` does not promise.
        chosen = scores.argsort(descending=True, stable=True)[: self.top_k]
        probabilities = scores.softmax(0)
        # Renormalising a single weight would make it 1 and leave the gate without a gradient.
        weights = probabilities[chosen] if self.top_k == 1 else scores[chosen].softmax(0)
        if torch.compiler.is_compiling() or (self.training and not decides_on_host(device)):
            everyone = tuple(range(len(scores)))
            return Decision(everyone, torch.zeros_like(scores).scatter(0, chosen, weights), probabilities)
        return Decision(tuple(chosen.tolist()), weights, probabilities)


def decides_on_host(device: torch.device) -> bool:
    """Whether reading a decision costs nothing, so that experts which were not chosen can be left out."""
    return device.type == "cpu"


def balance_loss(decisions: Sequence[Decision]) -> Tensor:
    """E * sum(mean probability * share of first choices) over one gate's decisions: 1 when the load is even."""
    probabilities = torch.stack([each.probabilities for each in decisions if each.probabilities is not None])
    return probabilities.shape[1] * probabilities.mean(0)[probabilities.argmax(dim=1)].mean()
