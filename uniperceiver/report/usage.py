"""Which experts each route uses. E experts."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model.separation import GatePlace, RouteWeights, route_weights
from uniperceiver.moe import Load
from uniperceiver.segments import Route
from uniperceiver.tasks import Task

Counts = dict[Route, dict[int, Tensor]]
"""For each route that was run, by layer, how often a token router chose each expert: [E]."""


class Usage(NamedTuple):
    task: str
    route: Route
    shares: Mapping[GatePlace, list[float]]
    """By gate and layer, [E]: the weight of each expert in the merge, or its share of the tokens' choices."""


@contextmanager
def counting(model: UniPerceiver) -> Iterator[Counts]:
    """Count by route, which the model's own loads do not: they are summed over the spans of a sequence."""
    counts: Counts = {}

    def record(layer: int, _: nn.Module, given: tuple[Any, ...], result: tuple[list[Any], list[Load]]) -> None:
        spans, (outputs, loads) = given[0], result
        routes = [span.route for span, output in zip(spans, outputs, strict=True) if output is not None]
        shared = [route for route in routes if model.config.tower_name(route.modality) in model.config.experts.towers]
        for route in shared:
            counts.setdefault(route, {})
        for route, load in zip(shared if loads else (), loads, strict=True):
            counts[route][layer] = counts[route].get(layer, 0) + load.chosen.cpu()

    with ExitStack() as hooks:
        for layer, block in enumerate(model.encoder.blocks):
            hooks.enter_context(block.register_forward_hook(partial(record, layer)))
        yield counts


def expert_usage(model: UniPerceiver, tasks: Iterable[Task], counts: Mapping[str, Counts]) -> list[Usage]:
    """`counts`, by task, are all that is known of token routers. Other routers are asked."""
    config, found = model.config, []
    for task in tasks:
        seen = counts.get(task.card.name, {})
        if config.experts.by_token:
            ordered = sorted(seen, key=lambda route: (route.attributes.is_target, route.attributes.is_text))
            shares: RouteWeights = {
                route: {("mlp", at): (x / x.sum()).tolist() for at, x in seen[route].items()} for route in ordered
            }
        else:
            shares = route_weights(model, task.routes() if task.has_routes else seen)
        found += [Usage(task.card.name, route, each) for route, each in shares.items() if each]
    return found
