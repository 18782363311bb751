"""Which experts each route uses, and the report's sections on that. E experts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import ModelConfig
from uniperceiver.model.separation import GatePlace, RouteWeights, route_weights
from uniperceiver.moe import Load
from uniperceiver.report.charts import Points, cell, heat_map, line_chart
from uniperceiver.report.history import History
from uniperceiver.report.page import Markup, note, row, table, tag
from uniperceiver.segments import Route
from uniperceiver.tasks import Task

Counts = dict[Route, dict[int, Tensor]]
"""For each route that was run, by layer, how often a token router chose each expert: [E]."""

_GATES = {"attention": "Attention", "mlp": "MLP", "mlp_down": "MLP output"}

Shares = Mapping[str, Mapping[int, Sequence[float]]]
"""For each row of a heat map, by layer, the share of each expert."""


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


def expert_section(config: ModelConfig, usage: Sequence[Usage]) -> Iterator[Markup]:
    yield tag("h2", "Experts")
    yield table(_towers(config), ("Modality", "Weights", "Layers"))
    experts = config.experts
    if not any(map(config.has_experts, range(config.depth))):
        yield tag("p", "The model has no gated experts.")
    elif not usage:
        why = "Tokens choose for themselves, so it takes inputs to see how: name some photos after the model."
        yield note(why if experts.by_token else "The model stores no task that uses its experts.")
    elif experts.folded:
        yield tag("p", "The model is folded: it has no gates, and each route has one dense weight in each projection.")
        weights = ((each.task, _part(each.route), next(iter(each.shares.values())).index(1)) for each in usage)
        yield table(((task, part, str(index)) for task, part, index in weights), ("Task", "Segment", "Dense weight"))
    else:
        meaning = "share of the tokens' choices in the samples below" if experts.by_token else "weight in the merge"
        yield tag("p", f"A column per expert, with its {meaning}, in percent. Grey: no gate is passed.")
        for gate in dict.fromkeys(gate for each in usage for gate, _ in each.shares):
            shares = {
                f"{each.task}: {_part(each.route)}": {at: x for (name, at), x in each.shares.items() if name == gate}
                for each in usage
            }
            yield from (tag("h3", _GATES[gate]), _maps(shares), _unused(shares))


def separation_section(history: History) -> Iterator[Markup]:
    """What the gates of merged experts did in training."""
    if layers := history.under("separation"):
        yield tag("h2", "How far the routes differ, by step")
        yield tag("p", "At 0, a gate gives every route the same mix of experts. At 1, no two routes share an expert.")
        yield row(line_chart(f"Layer {at}", {_GATES.get(g, g): x for g, x in layers[at].items()}) for at in layers)


def load_section(history: History) -> Iterator[Markup]:
    """What token routers did in training."""
    logged = history.under("load")
    if not logged:
        return
    loads = {task: _by_layer(series) for task, series in logged.items()}
    yield tag("h2", "Load in training")
    yield tag("p", "Each expert's share of a task's choices, in percent, when it was last logged.")
    yield _maps({task: {at: steps[max(steps)] for at, steps in each.items()} for task, each in loads.items()})
    yield tag("h3", "The busiest expert's load over an even one, by step")
    yield row(
        line_chart(task, {f"layer {at}": [(step, max(x) * len(x)) for step, x in each[at].items()] for at in each})
        for task, each in loads.items()
    )
    yield tag("h3", "Dropped tokens, in percent of choices, by step")
    dropped = {
        task: {f"layer {layer}": [(step, 100 * share) for step, share in points] for layer, points in each.items()}
        for task, each in history.under("dropped").items()
    }
    any_dropped = any(share for each in dropped.values() for points in each.values() for _, share in points)
    yield row(line_chart(*each) for each in dropped.items()) if any_dropped else tag("p", "None were dropped.")


def _by_layer(series: Mapping[str, Points]) -> dict[int, dict[float, list[float]]]:
    """From series called `layer/expert` to the experts' shares by layer and step."""
    numbered = {tuple(map(int, name.split("/"))): points for name, points in series.items()}
    layers: dict[int, dict[float, list[float]]] = {}
    count = 1 + max(expert for _, expert in numbered)
    for (layer, expert), points in sorted(numbered.items()):
        for step, share in points:
            layers.setdefault(layer, {}).setdefault(step, [0.0] * count)[expert] = share
    return layers


def _maps(shares: Shares) -> Markup:
    """The darkest colour is the largest share, or else an even load over many experts would be all but white."""
    known = [each for layers in shares.values() for each in layers.values()]
    experts, largest = [str(at) for at in range(len(known[0]))], max(map(max, known)) or 1

    def cells(label: str, layer: int) -> Iterator[Markup]:
        if layer not in shares[label]:
            yield from [cell(None, f"{label} does not pass layer {layer}")] * len(experts)
        for at, share in enumerate(shares[label].get(layer, ())):
            hint = f"{label}, layer {layer}, expert {at}: {share:.1%}"
            yield cell(share / largest, hint, f"{100 * share:.0f}" if share else "")

    layers = sorted({layer for each in shares.values() for layer in each})
    return row(heat_map(f"Layer {at}", experts, ((label, cells(label, at)) for label in shares)) for at in layers)


def _unused(shares: Shares) -> Markup:
    idle = []
    for layer in sorted({layer for each in shares.values() for layer in each}):
        by_expert = zip(*(each[layer] for each in shares.values() if layer in each), strict=True)
        if experts := [str(expert) for expert, values in enumerate(by_expert) if not any(values)]:
            idle.append(f"{', '.join(experts)} in layer {layer}")
    return tag("p", f"Never chosen: {'; '.join(idle)}." if idle else "Every expert is chosen.")


def _part(route: Route) -> str:
    return "target text" if route.attributes.is_target else route.modality


def _towers(config: ModelConfig) -> Iterator[tuple[str, str, str]]:
    image, text = Route.of("", "image", reads=("image",)), Route.of("", "text", reads=("text",))
    for route in (image, text, Route.of_words("")):
        first, own = config.first_layer(route), config.tower_name(route.modality) != "shared"
        passed = [at for at in range(first, config.depth) if route.modality in config.modalities_in(at)]
        layers = f"{passed[0]} to {passed[-1]}" if passed else "none"
        yield _part(route), "its own tower" if own else "shared", layers
