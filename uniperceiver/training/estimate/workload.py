"""What an estimate starts from: the shapes of a step, and one rank's share of them and of the model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model.roles import Role
from uniperceiver.parallel.parts import holding
from uniperceiver.parallel.plan import Parallelism, Recompute
from uniperceiver.segments import Batch, Modality, Route, Segment
from uniperceiver.training.solver import SolverConfig

FLOAT = 4
"""The bytes of a weight, a gradient, or a value of the residual stream, under every precision."""


class SpanShape(NamedTuple):
    """In positions per sequence."""

    route: Route
    tower: Modality
    layers: range
    """Those that it passes in this shape."""
    length: int
    last: int
    """Those that the last block computes."""
    joined: int
    """The keys that it attends to, if they are copied together from several spans; else 0."""
    masked: int
    """The keys that its mask covers; 0 with no mask."""
    real: float
    """The share that is not padding."""


class Workload(NamedTuple):
    """One task's batch, over all ranks."""

    rows: int
    inputs: tuple[SpanShape, ...]
    targets: tuple[SpanShape, ...]
    candidates: int
    """The target texts or, with none, the words."""
    paired: bool
    predictions: int
    pixels: int
    chance: float
    """That a step has this task."""

    @classmethod
    def of(cls, model: UniPerceiver, batch: Batch, chance: float = 1.0) -> "Workload":
        """`model` is on the meta device."""
        images = [each.data for each in batch.inputs if each.modality == "image" and isinstance(each.data, Tensor)]
        targets = () if batch.targets is None else _span_shapes(model, [batch.targets])
        candidates = model.config.text.vocab_size if batch.targets is None else len(batch.targets)
        inputs, pixels = _span_shapes(model, batch.inputs), sum(each.numel() for each in images)
        return cls(len(batch), inputs, targets, candidates, batch.paired, batch.predictions, pixels, chance)


def _span_shapes(model: UniPerceiver, segments: Sequence[Segment]) -> tuple[SpanShape, ...]:
    config, encoder, shapes = model.config, model.encoder, []
    begun = encoder.begin([each[:1].to("meta") for each in segments])
    phases = [(begun, range(config.depth))]
    if encoder.connector is not None:
        first = config.text.first_layer
        phases = [(begun, range(first)), (encoder.connect(begun), range(first, config.depth))]
    for done, layers in phases:
        spans = encoder.lay_out(done, layers.stop - (layers.stop < config.depth))
        lengths = [sum(each.length * each.batch for each in done.segments[index]) for index in spans]
        for (index, span), length in zip(spans.items(), lengths, strict=True):
            reals = [each.real for each in segments if each.route == span.route and each.real is not None]
            real = 1 - sum(int((~real).sum()) / len(real) for real in reals) / length
            rows, keys = encoder.output_rows(done, index), sum(lengths[at] for at in span.sees)
            own = range(max(layers.start, done.first_layers[index]), layers.stop)
            last = len(range(length)[rows]) if rows else 0
            joined, masked = keys * (len(span.sees) > 1), keys * (span.mask is not None)
            shapes.append(SpanShape(span.route, span.tower, own, length, last, joined, masked, real))
    return tuple(shapes)


@dataclass(frozen=True)
class Setup:
    """How a model is trained, as far as that changes its memory or traffic."""

    plan: Parallelism = Parallelism()
    world: int = 1
    recompute: Recompute = Recompute()
    dtype: torch.dtype = torch.float32
    solver: SolverConfig = SolverConfig()


class Held(NamedTuple):
    """One parameter on one rank. Sizes are in values."""

    name: str
    layer: int | None
    is_expert: bool
    learns: bool
    used: int
    stored: int
    shards: int
    copies: int
    """The ranks that store the same part."""


class Visit(NamedTuple):
    """One span of one microbatch in one block."""

    layer: int
    span: SpanShape
    sequences: float
    queries: int
    learns: bool
    """Whether the backward pass reaches it."""
    routed: bool


class Share:
    """What one rank holds and computes."""

    def __init__(self, model: UniPerceiver, setup: Setup, rank: int) -> None:
        config, plan, world = model.config, setup.plan, setup.world
        self.config, self.setup, self.plan = config, setup, plan
        self.stage, self.data_ranks = plan.locate(rank, world).stage, plan.data_ranks(world)
        self.modes = setup.recompute.modes(plan, config.depth)
        self.layers = [layer for layer in range(config.depth) if plan.stage_of(layer, config.depth) == self.stage]
        self.neighbours = 2 * plan.virtual_stages - (self.stage == 0) - (self.stage == plan.pipeline - 1)
        """The stages before and after its own."""
        self.held: list[Held] = []
        self._first_learning: dict[str, int] = {}
        partition = cache(partial(plan.partition, world=world))
        for name, parameter in model.named_parameters():
            role, learns = model.roles[name], parameter.requires_grad
            if learns and role.place not in ("heads", "scoring"):
                self._note_learning(role)
            used, stored, same, shards, layer = holding(role, config, plan, rank, world)
            if used is not None and stored is not None:
                sizes = math.prod(used.local_shape), math.prod(stored.local_shape)
                copies = partition(same).count(partition(same)[rank])
                self.held.append(Held(name, layer, role.expert is not None, learns, *sizes, shards, copies))

    def _note_learning(self, role: Role) -> None:
        config = self.config
        layer = role.layer or config.text.first_layer * (role.place == "connector")
        # An image in a tower of its own sees no text, while text may see any image.
        is_prompt = role.place == "blocks" and role.tower is None
        is_visual = role.tower == "image" and role.place != "connector"
        reaches_images = config.image.tower is None or is_prompt or is_visual
        for modality in ("image", "text") if reaches_images else ("text",):
            self._first_learning[modality] = min(layer, self._first_learning.get(modality, layer))

    def rows(self, work: Workload) -> float:
        """In one microbatch."""
        return work.rows / self.data_ranks / self.setup.solver.accumulate

    def spans(self, work: Workload) -> list[tuple[SpanShape, float]]:
        """With their sequences in one microbatch. Unless targets are paired, every microbatch encodes them all."""
        targets = self.rows(work) if work.paired else work.candidates
        return [*((span, self.rows(work)) for span in work.inputs), *((span, targets) for span in work.targets)]

    def visits(self, work: Workload, layer: int) -> Iterator[Visit]:
        config = self.config
        for span, sequences in self.spans(work):
            if layer in span.layers:
                queries = span.last if layer == config.depth - 1 else span.length
                learns = self._first_learning.get(span.tower, config.depth) <= layer
                routed = config.has_experts(layer, span.tower)
                yield Visit(layer, span, sequences, queries, learns, routed)

    def merged(self, visit: Visit) -> float:
        """The values of the weights that a visit merges."""
        experts = self.config.experts
        if not visit.routed or experts.by_token:
            return 0
        own = [each for each in self.held if each.layer == visit.layer and each.is_expert]
        count = (len(experts.folded) or experts.total) // self.plan.expert
        return sum(each.used for each in own if visit.queries or ".qkv." in each.name) / count

    def dispatched(self, visit: Visit) -> float:
        """The rows that a visit sends to token experts."""
        experts = self.config.experts
        if not (visit.routed and experts.by_token):
            return 0
        rows = visit.sequences * visit.queries * experts.top_k
        if experts.token.capacity == "factor" and self.plan.expert > 1:
            return rows * experts.token.capacity_factor
        return rows * visit.span.real

    def buffer(self, work: Workload) -> float:
        """The bytes in which one stage hands a microbatch to the next, with their eighth to spare."""
        values = (span.length * count * self.config.shape(span.tower).width for span, count in self.spans(work))
        return FLOAT * sum(values) * 9 / 8
