"""Replacing gates and experts by one dense weight for each route in use."""

import re
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.model.encoder import evaluating
from uniperceiver.model.uniperceiver import UniPerceiver
from uniperceiver.moe import Merged
from uniperceiver.segments import Route, Segment

TOLERANCE = 1e-4
"""The largest `relative_difference` of a folded or exported model from its source, in fp32."""

_PROJECTIONS = ("qkv", "out", "mlp.up", "mlp.down")


def fold_routes(model: UniPerceiver, routes: Iterable[Route], tasks: Iterable[str]) -> UniPerceiver:
    """A copy that serves only `routes`, and remembers only the cards of `tasks`."""
    config, experts, kept = model.config, model.config.experts, set(tasks)
    layers = list(filter(config.has_experts, range(config.depth)))
    if layers and experts.by_token:
        raise InputError(
            f"This model cannot be folded: its `{experts.router}` router picks experts by each token's content, so no "
            "one set of weights serves a task. The attribute, modality and task routers can be."
        )
    by_key: dict[str, Route] = {}
    # Of the routes that share weights, the one that enters first has them in every layer.
    for route in sorted(routes, key=config.first_layer) if layers else ():
        if config.tower_name(route.modality) == "shared":
            by_key.setdefault(experts.route_key(route), route)
    weights = {
        name: value.clone() for name, value in model.state_dict().items() if not re.search(r"\.(experts|gates)\.", name)
    }
    own = dict(model.named_parameters())
    with evaluating(model):
        choices = model.encoder.gates(by_key.values()).choices
        for index, route in enumerate(by_key.values()):
            for layer in layers:
                merged = model.encoder.blocks[layer].merge(route.modality, choices[route][layer])  # type: ignore[operator]
                for name, dense in zip(_PROJECTIONS, merged, strict=True):
                    stem = f"encoder.blocks.{layer}.towers.shared.{name}.experts"
                    if f"{stem}.0.weight" in own:
                        # A route that enters the stack later has no decision here, and never reads these.
                        unused = own[f"{stem}.0.weight"], own[f"{stem}.0.bias"]
                        weight, bias = dense if isinstance(dense, Merged) else unused
                        weights |= {f"{stem}.{index}.weight": weight.clone(), f"{stem}.{index}.bias": bias.clone()}
    if layers and not by_key:
        raise InputError("None of these tasks passes through the experts, so there are no weights to fold.")
    cards = tuple(card for card in config.tasks if card.name in kept)
    folded = UniPerceiver(replace(config, experts=replace(experts, folded=tuple(by_key)), tasks=cards), weights)
    folded.to(model.device, model.dtype).eval().vocabularies.adopt(model.vocabularies.current())
    return folded


def relative_difference(expected: Tensor, found: Tensor) -> Tensor:
    """The largest difference, over the largest expected value."""
    return (expected - found).abs().max() / expected.abs().max().clamp(min=1e-9)


def largest_difference(first: UniPerceiver, second: UniPerceiver, routes: Iterable[Route]) -> float:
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
