"""All gates of a model. They decide before the first block runs, so blocks hold no randomness or statistics."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uniperceiver.layers.linear import Choices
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
        if experts.router == "none":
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
        return Routing(choices, torch.stack(balances).mean() if balances else torch.zeros(()))
