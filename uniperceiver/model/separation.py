"""The weights that gates give their experts, and how far the routes differ in them. E experts."""

from collections.abc import Iterable, Mapping
from itertools import combinations
from statistics import fmean

import torch

from uniperceiver.model.config import ExpertConfig
from uniperceiver.model.encoder import evaluating
from uniperceiver.model.network import Network
from uniperceiver.moe import Decision
from uniperceiver.segments import Route

GatePlace = tuple[str, int]
"""A gate's name and layer."""

RouteWeights = Mapping[Route, Mapping[GatePlace, list[float]]]
"""For each route and each gate that it passes, [E]: the weight of each expert in the merge."""

_COLLAPSED = 0.1


def route_weights(model: Network, routes: Iterable[Route]) -> RouteWeights:
    """What the gates decide in evaluation."""
    config, experts, gates = model.config, model.config.experts, model.encoder.gates
    with evaluating(gates):
        routing = gates(filter(config.serves, routes))
    found: dict[Route, dict[GatePlace, list[float]]] = {route: {} for route in routing.choices}
    for route, layers in routing.choices.items():
        for layer, choices in enumerate(layers):
            decisions = {"attention": choices.qkv, "mlp": choices.up}
            decisions |= {} if experts.share_mlp_decision else {"mlp_down": choices.down}
            for gate, decision in decisions.items():
                if isinstance(decision, Decision):
                    weights = torch.zeros(len(experts.folded) or experts.total)
                    weights[list(decision.experts)] = 1.0 if decision.weights is None else decision.weights.cpu()
                    found[route][gate, layer] = weights.tolist()
    return found


def separations(experts: ExpertConfig, weights: RouteWeights) -> dict[GatePlace, float]:
    """For each gate, the mean total variation distance between two routes' mixes of experts.

    It is 0 where all routes take the same mix, and 1 where no two share an expert. Routes that the router cannot tell
    apart count as one, and a gate with nothing to tell apart is left out.
    """
    mixes: dict[GatePlace, dict[str, list[float]]] = {}
    for route, gates in weights.items():
        for place, mix in gates.items():
            mixes.setdefault(place, {})[experts.route_key(route)] = [each / sum(map(abs, mix)) for each in mix]
    return {
        place: fmean(sum(abs(a - b) for a, b in zip(*pair, strict=True)) / 2 for pair in combinations(each.values(), 2))
        for place, each in mixes.items()
        if len(each) > 1 and experts.num_experts > 1
    }


def collapse_warning(experts: ExpertConfig, weights: RouteWeights) -> str | None:
    """Names the gates whose routes all take nearly the same mix, if there are any."""
    found = separations(experts, weights)
    collapsed = [f"{gate} in layer {layer}" for (gate, layer), distance in found.items() if distance < _COLLAPSED]
    if not collapsed:
        return None
    advice = "Try more MOE.NUM_EXPERTS" if experts.has_base else "A new model with MOE.BASE true avoids this"
    return (
        f"{len(collapsed)} of {len(found)} gates have collapsed: {', '.join(collapsed)}. They give every route nearly "
        f"the same experts, which then act as one dense layer. {advice}."
    )
