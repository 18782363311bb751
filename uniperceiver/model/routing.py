"""All gates of a model. They decide before the first block runs, so blocks hold no randomness or statistics."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uniperceiver.errors import InputError
from uniperceiver.layers.choices import Choices
from uniperceiver.model.config import ModelConfig
from uniperceiver.moe import Decision, SegmentGate, balance_loss
from uniperceiver.seeding import generator
from uniperceiver.segments import Route


class Routing(NamedTuple):
    choices: Mapping[Route, list[Choices]]
    """For each route, what it chose in each layer."""
    balance: Tensor
    """The balance loss over these routes, averaged over the gates; 0 with no gates."""


class Gates(nn.ModuleDict):
    """Keyed by layer, then by `attention`, `mlp` and, where the MLP's second product decides for itself, `mlp_down`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, experts = config, config.experts
        if experts.router == "none" or experts.folded or experts.router == "token" or experts.router == "context":
            return
        wanted = {"attention": experts.attention, "mlp": experts.mlp}
        wanted["mlp_down"] = experts.mlp and not experts.share_mlp_decision
        for layer in filter(config.has_experts, range(config.depth)):
            gates = {
                name: SegmentGate(
                    config.width,
                    experts.num_experts,
                    experts.top_k,
                    router=experts.router,
                    tasks=experts.tasks,
                    noise=experts.noise,
                    activation=experts.gate_activation,
                )
                for name in wanted
                if wanted[name]
            }
            self[str(layer)] = nn.ModuleDict(gates)

    def forward(self, routes: Iterable[Route], noise_seed: int | None = None) -> Routing:
        """Training noise is keyed by `noise_seed`, the gate and the route, so every microbatch gets the same."""
        choices = {route: [Choices()] * self.config.depth for route in routes}
        shared = [route for route in choices if self.config.tower_name(route.modality) == "shared"]
        for route in shared if self.config.experts.folded else ():
            choices[route] = self._folded(route)
        balances = []
        for layer, gates in self.items():
            present = [route for route in shared if self.config.first_layer(route) <= int(layer)]
            decided: dict[Route, dict[str, Decision]] = {route: {} for route in present}
            for name, gate in gates.named_children():
                for route in present:
                    noise = None if noise_seed is None else generator(noise_seed, layer, name, route)
                    decided[route][name] = gate(route, noise)
                if present:
                    balances.append(balance_loss([decided[route][name] for route in present]))
            for route, decision in decided.items():
                attention, mlp = decision.get("attention"), decision.get("mlp")
                choices[route][int(layer)] = Choices(attention, attention, mlp, decision.get("mlp_down", mlp))
        return Routing(choices, torch.stack(balances).mean() if balances else torch.zeros((), device="cpu"))

    def _folded(self, route: Route) -> list[Choices]:
        experts = self.config.experts
        if experts.route_key(route) not in experts.folded:
            raise InputError(
                f"This model was folded for {', '.join(card.name for card in self.config.tasks) or 'other routes'}, "
                "and lacks the weights for what was asked. Use the model that it was folded from, or fold that for "
                "more tasks."
            )
        own = Decision((experts.folded.index(experts.route_key(route)),), None)
        attention, mlp = own if experts.attention else None, own if experts.mlp else None
        chosen = Choices(attention, attention, mlp, mlp)
        return [chosen if self.config.has_experts(layer) else Choices() for layer in range(self.config.depth)]
