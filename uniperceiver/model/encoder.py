"""The encoder: segments in, features out.

`begin` embeds the segments, `advance` runs the blocks, and `finish` reads the result. F is the feature width.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.layers import masks
from uniperceiver.layers.attention import rotation_at
from uniperceiver.layers.block import ALL, Span
from uniperceiver.layers.cache import KVCache
from uniperceiver.layers.head import Head
from uniperceiver.model.assembly import build_block, build_connector, build_head
from uniperceiver.model.captions import image_route
from uniperceiver.model.config import ModelConfig
from uniperceiver.model.embedder import Embedder
from uniperceiver.model.prepared import Prepared
from uniperceiver.model.routing import Gates, Routing
from uniperceiver.moe import Load
from uniperceiver.moe.matmul import matmul_dtype, reuse_freed_memory
from uniperceiver.segments import EncodedImage, Modality, Route, Segment, States, Tiles, first_tensor, to_device

_CPU_PATCHES = 1024
"""In one pass of a frozen tower. With more, a CPU spends its time fetching fresh memory."""
_GPU_IMAGES = 16


@dataclass(frozen=True)
class Pass:
    """A batch of sequences on its way through the blocks. Each list has an entry per span."""

    segments: list[list[Segment]]
    """As they were embedded."""
    states: list[Tensor | None]
    """[B, L, D]. None for an encoded image, and at the end for a span that nothing needs."""
    first_layers: list[int]
    batch: int
    class_tokens: int
    """How many positions open the sequence, and are left out of a mean."""
    wanted: Literal["features", "all", "nothing"] = "features"
    """What the last block is to compute."""
    loads: Mapping[int, Load] = field(default_factory=dict)
    """By layer, of the token routers that it has passed."""


class Encoder(nn.Module):
    free_rows = 16
    """A step on so many tokens takes little longer than on one, since reading the weights bounds it."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embedder(config)
        self.gates = Gates(config)
        self.blocks = nn.ModuleList(build_block(config, layer) for layer in range(config.depth))
        self.connector = build_connector(config) if config.image.connector else None
        towers = {config.tower_name(modality): modality for modality in config.modalities_in(config.depth)}
        self.heads = nn.ModuleDict({name: build_head(config, modality) for name, modality in towers.items()})
        # `zeros_like` on the meta device would import sympy, which slows every start.
        self.output_words = nn.Parameter(torch.zeros(self.embeddings.text.words.shape)) if config.text.untied else None
        self.group: comm.Group = None
        """Where weights are split over ranks, those that must all make each pass, with or without rows."""
        self.prepared = Prepared(self)
        reuse_freed_memory()

    def forward(
        self, segments: Sequence[Segment], routing: Routing, cache: KVCache | None = None, *, project: bool = True
    ) -> Tensor:
        """One feature per `read` position, [n, F] in row-major order, or else one per sequence, [B, F].

        Without `project` they stop after the final norm, where the word table meets them.
        """
        return self.finish(self.advance(self.begin(segments, cache), routing, cache), project=project)

    def begin(self, segments: Sequence[Segment], cache: KVCache | None = None) -> Pass:
        """Embed the segments, and join neighbours with one route into spans."""
        config, opens = self.config, cache is None or cache.visible is None
        self.prepared.widen_for(segments[0].route.task)
        if not config.text_reads_images and len({segment.modality for segment in segments}) > 1:
            raise InputError("This model's towers never meet, so it cannot read an image and a text together.")
        embedded = [self.embeddings(segment, opens and index == 0) for index, segment in enumerate(segments)]
        spans = [list(span) for _, span in groupby(sum(embedded, []), key=lambda segment: segment.route)]
        class_tokens = sum(segment.length for segment in embedded[0][:-1])
        if isinstance(segments[0].data, States) and segments[0].modality == "image" and not config.image.connector:
            class_tokens = segments[0].length % len(self.embeddings.image.spatial)
        states = [
            None if isinstance(span[0].data, EncodedImage) else torch.cat([first_tensor(s.data) for s in span], dim=1)
            for span in spans
        ]
        return Pass(spans, states, [self._first_layer(span[0]) for span in spans], segments[0].batch, class_tokens)

    def advance(self, begun: Pass, routing: Routing, cache: KVCache | None = None, layers: range | None = None) -> Pass:
        """Run the blocks: all of them, or those of one stage of a pipeline."""
        config, done = self.config, begun
        if cache is None and all(states is None for states in begun.states):  # An encoded image is already pooled.
            return begun
        side = "target" if begun.segments[0][0].route.attributes.is_target and not config.prompts.shared else "input"
        prompt = side if getattr(config.prompts, f"{side}_length") else None
        spans: dict[int, Span] = {}
        for layer in range(config.depth) if layers is None else layers:
            if self.connector is not None and layer == config.text.first_layer:
                done = self.connect(done)
            # Masks change only where a span enters the stack, or leaves it through a connector.
            if not spans or layer in (*done.first_layers, config.text.first_layer):
                spans = self.lay_out(done, layer, cache)
            if not spans:
                continue
            inputs = [self._for_block(span, done, index, layer, routing) for index, span in spans.items()]
            past = cache.layers[layer] if cache is not None and layer >= config.text.first_layer else None
            outputs, loads = self.blocks[layer](inputs, prompt, past)
            new = dict(zip(spans, outputs, strict=True))
            states = [new.get(index, old) for index, old in enumerate(done.states)]
            done = replace(done, states=states, loads={**done.loads, layer: Load.total(loads)} if loads else done.loads)
        if cache is not None:
            segments = sum(done.segments, [])
            masks.record_in_cache(cache, segments, [self._last_tower(each) == "text" for each in segments])
        return done

    def finish(self, done: Pass, *, project: bool = True) -> Tensor:
        """The features of a pass that has been through every block."""
        reading = [segment for span in done.segments for segment in span if segment.read is not None]
        tower = self._last_tower(reading[-1] if reading else done.segments[0][0])
        if reading:
            features = self.head(tower).norm(_states_read(done))
        else:
            features = F.dropout(self._pool(done), self.config.side(tower).feature_dropout, self.training)
        return self.head(tower).projection(features) if project else features

    def lay_out(self, done: Pass, layer: int, cache: KVCache | None = None) -> dict[int, Span]:
        """The spans that have entered by `layer`, by their index, with their masks and positions."""
        config, entered = self.config, [index for index, first in enumerate(done.first_layers) if first <= layer]
        segments, past = [done.segments[index] for index in entered], masks.visible_past(cache, done.segments)
        towers = [config.runs_on(span[0].modality, layer) for span in segments]
        texts = [at for at, tower in enumerate(towers) if tower == "text"]
        rotations = {}
        if texts and (frequencies := config.tower("text").rotary):
            positions = masks.rotary_positions([segments[at] for at in texts], past)
            rotations = {at: rotation_at(each, frequencies) for at, each in zip(texts, positions, strict=True)}
        spans = {}
        for at, (index, own, tower) in enumerate(zip(entered, segments, towers, strict=True)):
            # An image in a tower of its own sees no text.
            among = [
                other for other in range(len(segments)) if config.tower_name(tower) != "image" or other not in texts
            ]
            sees, mask = masks.attention_mask(segments, at, among)
            spans[index] = Span(
                own[0].route,
                tower,
                states=None,
                sees=sees,
                mask=mask if past is None else masks.unless_full(masks.after_past(past, mask)),
                padding_mask=masks.padding_mask(own) if any(each.real is not None for each in own) else None,
                rotation=rotations.get(at),
                probes=sum(each.length for each in own if each.attend == "probe"),
            )
        return spans

    def connect(self, done: Pass) -> Pass:
        """Turn each image that has been through its tower into a span of text tokens."""
        segments, states = list(done.segments), list(done.states)
        for index, (span, x) in enumerate(zip(done.segments, done.states, strict=True)):
            if span[0].modality == "image" and span[0].attend == "full":
                assert self.connector is not None and x is not None
                is_new = done.first_layers[index] < self.config.text.first_layer
                tokens = self.connector(x, self.prepared.connector(span[0].route.task)) if is_new else x
                image = self.embeddings.image_as_text(tokens, span[-1], done.batch)
                segments[index], states[index] = [image], first_tensor(image.data)
        return replace(done, segments=segments, states=states, class_tokens=0)

    def output_rows(self, done: Pass, index: int) -> slice | None:
        """The positions of a span that `finish` needs, and so the only ones that the last block computes."""
        if done.wanted != "features":
            return ALL if done.wanted == "all" else None
        if (first := _first_read(done.segments[index])) is not None:
            return slice(sum(each.length for each in done.segments[index][:first]), None) if first else ALL
        if index > 0 or any(_first_read(span) is not None for span in done.segments):
            return None
        pool = self.config.side(self._last_tower(done.segments[0][0])).pool
        if pool == "last" and done.segments[0][-1].real is None:
            return slice(-1, None)
        return slice(1) if pool == "lead" else ALL

    def _for_block(self, span: Span, done: Pass, index: int, layer: int, routing: Routing) -> Span:
        """A laid-out span with what it brings to one block."""
        if isinstance(image := done.segments[index][0].data, EncodedImage):
            stored = image.keys_values[:, layer - done.first_layers[index]]
            stored = stored if self.prepared.rounds(span.route.task) else stored.to(matmul_dtype(self.anchor))
            return span._replace(rows=None, keys_values=(stored[:, 0], stored[:, 1]))
        rows = self.output_rows(done, index) if layer == self.config.depth - 1 else ALL
        return span._replace(states=done.states[index], rows=rows, choices=routing.choices[span.route][layer])

    def _first_layer(self, segment: Segment) -> int:
        config = self.config
        if isinstance(segment.data, EncodedImage):  # It holds the layers in which text can read it.
            return max(config.image.first_layer, config.text.first_layer)
        if isinstance(segment.data, States):
            layer = config.states_layer(segment.modality)
            assert layer is not None
            return layer
        return config.first_layer(segment.route)

    def _last_tower(self, segment: Segment) -> Modality:
        return self.config.runs_on(segment.modality, self.config.depth)

    def _pool(self, done: Pass) -> Tensor:
        span, states = done.segments[0], done.states[0]
        if isinstance(span[0].data, EncodedImage):
            return span[0].data.pooled.to(self.anchor.dtype)
        assert states is not None
        tower = self._last_tower(span[0])
        real = masks.padding_mask(span)[:, -states.shape[1] :]  # The last block may have computed only the end.
        return self.head(tower).pool(states, real, done.class_tokens, self.config.side(tower).pool)

    def head(self, modality: Modality) -> Head:
        head = self.heads[self.config.tower_name(modality)]
        assert isinstance(head, Head)
        return head

    @property
    def anchor(self) -> Tensor:
        """A parameter whose device and precision are the model's. The large ones may be held in bf16."""
        return self.embeddings.image.temporal

    @property
    def word_table(self) -> Tensor:
        """[V, D]: what scores the words."""
        return self.embeddings.text.words if self.output_words is None else self.output_words

    def routing(self, routes: Iterable[Route]) -> Routing:
        """What these routes chose. Evaluation without gradients prepares it once, until a weight changes."""
        return self.gates(routes) if self.training or torch.is_grad_enabled() else self.prepared.routing(list(routes))

    def train(self, mode: bool = True) -> "Encoder":
        if mode:
            self.prepared.clear()
        return super().train(mode)

    def prefill(self, segments: Sequence[Segment], routing: Routing, cache: KVCache) -> None:
        """Put the opening segments of a sequence into an empty cache, and compute nothing else."""
        self.advance(replace(self.begin(segments), wanted="nothing"), routing, cache)

    def encode_image(self, image: Segment) -> EncodedImage | States:
        """All that later passes need of still images in a tower of their own, as far as no task changes it."""
        config, begun = self.config, self.begin([image])
        routing = self.prepared.base_routing(image.route)  # It stops below any experts.
        if config.image.tower is None or config.prompts.input_length:
            raise InputError("Images can be encoded ahead only in a tower of their own, with no deep prompts.")
        if (layer := config.states_layer("image")) is not None:
            (states,) = self.advance(begun, routing, layers=range(layer)).states
            assert states is not None
            connects = self.connector is not None and layer == config.text.first_layer
            states = self.connector(states, self.prepared.connector(image.route.task)) if connects else states  # type: ignore[misc]
            return States(states if self.connector is None else states.unflatten(0, (image.batch, -1)))
        cache = KVCache(config.depth, room=0)
        pooled = self._pool(self.advance(begun, routing, cache))
        return EncodedImage(pooled, cache.stacked())

    @property
    def images_at_once(self) -> int:
        """The best number of squares for one pass of a frozen tower."""
        patches = (self.config.image.size // self.config.image.patch) ** 2
        return min(max(_CPU_PATCHES // patches, 1), _GPU_IMAGES) if self.anchor.is_cpu else _GPU_IMAGES

    def encode_tiles(self, tiles: Tiles, task: str) -> Tiles:
        """With states in place of pixels. A few go at a time, so that a long document takes little memory."""
        shown = tiles.places[:, :, 0] > 0
        if isinstance(tiles.data, States) or not shown.any():
            return tiles
        parts = []
        for rows, columns in (some.T for some in shown.nonzero().split(self.images_at_once)):
            frames = tiles.places[rows, columns, 3:]
            image = Segment(tiles.values[rows, columns], image_route(task), positions=frames)
            parts.append(first_tensor(self.encode_image(image.to(self.anchor.device)))[:, 0])
        states = parts[0].new_zeros(*shown.shape, *parts[0].shape[1:])
        states[shown] = torch.cat(parts)
        return Tiles(states, tiles.places)

    def encode_text(self, texts: Segment) -> States:
        """What the layers below the text tower's first experts make of texts."""
        layers = range(self.config.states_layer("text") or 0)
        (states,) = self.advance(self.begin([texts]), self.prepared.base_routing(texts.route), layers=layers).states
        assert states is not None
        return States(states)


def _first_read(span: Sequence[Segment]) -> int | None:
    return next((index for index, segment in enumerate(span) if segment.read is not None), None)


def _states_read(done: Pass) -> Tensor:
    """The states [n, D] at the `read` positions. Those are found on the host, where `Segment.to` leaves them."""
    reads, states = [], []
    for span, x in zip(done.segments, done.states, strict=True):
        if (first := _first_read(span)) is not None and x is not None:
            states.append(x)
            for each in span[first:]:
                unread = each.read is None
                reads.append(torch.zeros(each.batch, each.length, dtype=torch.bool) if unread else each.read.cpu())  # type: ignore[union-attr]
    places = torch.cat(reads, dim=1).flatten().nonzero()[:, 0]
    return torch.cat(states, dim=1).flatten(0, 1).index_select(0, to_device(places, states[0].device))


_SWITCHING = threading.Lock()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run without gradients, dropout or gate noise. The last thread to leave puts a training module back as it was."""
    with _SWITCHING:
        inside = vars(module).get("_evaluations", 0)
        switches = bool(inside or module.training)
        if switches:
            vars(module.eval())["_evaluations"] = inside + 1
    try:
        with torch.no_grad():
            yield
    finally:
        with _SWITCHING:
            if switches:
                vars(module)["_evaluations"] -= 1
                if not vars(module)["_evaluations"]:
                    module.train()
