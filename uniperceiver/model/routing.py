"""All gates of a model. They decide before the first block runs, so blocks hold no randomness or statistics."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uniperceiver.errors import InputError
from uniperceiver.layers.block import Choices
from uniperceiver.model.config import ModelConfig
from uniperceiver.moe import Decision, SegmentGate, TableGate
from uniperceiver.moe.gates import Question, Reuse, balance_losses, decide_in_stages
from uniperceiver.seeding import generator
from uniperceiver.segments import Route


class Routing(NamedTuple):
    choices: Mapping[Route, list[Choices]]
    """For each route, what it chose in each layer."""
    balance: Tensor
    """The balance loss over these routes, averaged over the gates; 0 with no gates."""


class Gates(nn.ModuleDict):
    """Keyed by layer, then by `attention`, `mlp` and, where the MLP's second product decides for itself, `mlp_down`.

    A later stage s of tasks has the gates `attention_s` and so on, and may have a `reuse_attention_s` for each.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, experts = config, config.experts
        wanted = {"attention": experts.attention, "mlp": experts.mlp}
        wanted["mlp_down"] = experts.mlp and not experts.share_mlp_decision
        self.names = [name for name in wanted if wanted[name]]
        if experts.router == "none" or experts.folded or experts.router == "token" or experts.router == "context":
            return
        stages = experts.stages or (experts.tasks,)
        gate = TableGate if experts.has_base else partial(SegmentGate, config.width, activation=experts.gate_activation)
        for layer in filter(config.has_experts, range(config.depth)):
            gates = self[str(layer)] = nn.ModuleDict()
            for stage, tasks in enumerate(stages):
                for name in self.names:
                    gates[_key(name, stage)] = gate(
                        experts.num_experts,
                        experts.top_k,
                        router=experts.router,
                        tasks=tasks,
                        noise=experts.noise if stage == len(stages) - 1 else 0.0,
                    )
                    if stage and stage not in experts.apart:
                        gates[f"reuse_{_key(name, stage)}"] = Reuse(tasks, stage * experts.num_experts)

    def forward(self, routes: Iterable[Route], noise_seed: int | None = None) -> Routing:
        """Training noise is keyed by `noise_seed`, the gate and the route, so every microbatch gets the same."""
        config, experts = self.config, self.config.experts
        choices = {route: self._folded(route) if experts.folded else [Choices()] * config.depth for route in routes}
        asked = {
            (layer, name): [r for r in choices if experts.apply_to(r) and config.expert_tower(r, layer)]
            for layer in map(int, self)
            for name in self.names
        }
        decided = self._decide(asked, noise_seed)
        by_count: dict[int, list[list[Decision]]] = {}
        for (layer, name), present in ((gate, present) for gate, present in asked.items() if present):
            by_count.setdefault(len(present), []).append([decided[layer, route][name] for route in present])
        for (layer, route), decisions in decided.items():
            choices[route][layer] = _choices(decisions)
        balances = [balance_losses(gates) for gates in by_count.values()]
        return Routing(choices, torch.cat(balances).mean() if balances else torch.zeros((), device="cpu"))

    def _decide(
        self, asked: Mapping[tuple[int, str], list[Route]], noise_seed: int | None
    ) -> dict[tuple[int, Route], dict[str, Decision]]:
        """All gates decide together, so that a GPU is read once, and only the chosen experts are then computed."""
        experts, questions = self.config.experts, {}
        for (layer, name), routes in asked.items():
            for route in routes:
                gates, keys = self[str(layer)], {at: _key(name, at) for at in experts.stages_of(route.task)}
                stages = [
                    (getattr(gates, key), getattr(gates, f"reuse_{key}", at * experts.num_experts))
                    for at, key in keys.items()
                ]
                noise = None if noise_seed is None else generator(noise_seed, str(layer), name, route)
                questions[layer, route, name] = Question(route, stages, noise)
        decided: dict[tuple[int, Route], dict[str, Decision]] = {}
        decisions = decide_in_stages(list(questions.values()), experts.top_k)
        for (layer, route, name), decision in zip(questions, decisions, strict=True):
            decided.setdefault((layer, route), {})[name] = decision
        return decided

    def _folded(self, route: Route) -> list[Choices]:
        config, experts, choices = self.config, self.config.experts, []
        for tower in (config.expert_tower(route, layer) for layer in range(config.depth)):
            if tower is None:
                choices.append(Choices())
                continue
            if experts.folded_key(route, tower) not in experts.folded:
                raise InputError(
                    f"This model was folded for {', '.join(card.name for card in config.tasks) or 'other routes'}, "
                    "and lacks the weights for what was asked. Use the model that it was folded from, or fold that "
                    "for more tasks."
                )
            own = Decision((experts.folded_in(tower).index(experts.folded_key(route, tower)),), None)
            choices.append(_choices(dict.fromkeys(self.names, own)))
        return choices


def _key(name: str, stage: int) -> str:
    return f"{name}_{stage}" if stage else name


def _choices(decisions: Mapping[str, Decision]) -> Choices:
    attention, mlp = decisions.get("attention"), decisions.get("mlp")
    return Choices(attention, attention, mlp, decisions.get("mlp_down", mlp))
