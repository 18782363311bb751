"""Replacing gates and experts by one dense weight for each route in use."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.model.encoder import evaluating
from uniperceiver.model.network import Network
from uniperceiver.segments import Route, Segment

Model = TypeVar("Model", bound=Network)

TOLERANCE = 1e-4
"""The largest `relative_difference` of a folded or exported model from its source, in fp32."""


def fold_routes(model: Model, routes: Iterable[Route], tasks: Iterable[str]) -> Model:
    """A copy that serves only `routes`, and remembers only the cards of `tasks`."""
    config, experts, kept = model.config, model.config.experts, set(tasks)
    layers = list(filter(config.has_experts, range(config.depth)))
    if layers and experts.by_token:
        raise InputError(
            f"This model cannot be folded: its `{experts.router}` router picks experts by each token's content, so no "
            "one set of weights serves a task. The attribute, modality and task routers can be."
        )
    # Of the routes that share weights, the one that enters first has them in every layer.
    by_key: dict[str, Route] = {}
    for route in sorted(routes, key=config.first_layer):
        for met in filter(None, (config.expert_tower(route, layer) for layer in layers)):
            by_key.setdefault(experts.folded_key(route, met), route)
    if layers and not by_key:
        raise InputError("None of these tasks passes through the experts, so there are no weights to fold.")
    cards = tuple(card for card in config.tasks if card.name in kept)
    config = replace(config, experts=replace(experts, folded=tuple(by_key)), tasks=cards)
    roles = Network.outline(config).roles
    own, weights = model.state_dict(), {}
    with evaluating(model):
        decided = model.encoder.gates(by_key.values()).choices
        choices = {
            (key, layer): model.encoder.blocks[layer].merge(tower, decided[route][layer])  # type: ignore[operator]
            for key, route in by_key.items()
            for layer in layers
            if (tower := config.expert_tower(route, layer)) and experts.folded_key(route, tower) == key
        }
    for name, role in roles.items():
        if role.expert is None:
            weights[name] = own[name]
            continue
        key = config.experts.folded_in(str(role.tower))[role.expert]
        merged = getattr(choices.get((key, role.layer or 0)), str(role.part), None)
        if merged is None:  # The route uses the base weight, or enters the stack later and never reads this one.
            weights[name] = own.get(name.replace(f".experts.{role.expert}.", "."), torch.zeros(role.shape))
        else:
            weights[name] = getattr(merged, role.attribute)
    folded = type(model)(config, weights)
    folded.to(model.device, model.dtype).eval().vocabularies.adopt(model.vocabularies.current())
    return folded


def relative_difference(expected: Tensor, found: Tensor) -> Tensor:
    """The largest difference, over the largest expected value."""
    return (expected - found).abs().max() / expected.abs().max().clamp(min=1e-9)


def largest_difference(first: Network, second: Network, routes: Iterable[Route]) -> float:
    """Between two models' features of random inputs on these routes, relative to the largest feature."""
    config, draw, differences = first.config, torch.Generator().manual_seed(0), []
    pixels = torch.randn(2, 3, config.image.size, config.image.size, generator=draw)
    ids = torch.randint(config.text.vocab_size, (2, min(8, config.text.max_length)), generator=draw)
    for route in dict.fromkeys(routes):
        segment = Segment(pixels if route.modality == "image" else ids, route)
        with evaluating(first), evaluating(second):
            a, b = (model.encode([segment.to(model.device)]).float().cpu() for model in (first, second))
        differences.append(relative_difference(a, b))
    return torch.stack(differences).max().item()
