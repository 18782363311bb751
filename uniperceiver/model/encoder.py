"""The shared encoder: segments in, features out. F is the feature width."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.layers.attention import KVCache
from uniperceiver.layers.block import Stream
from uniperceiver.layers.choices import Choices
from uniperceiver.layers.head import Head
from uniperceiver.layers.layout import Span, span_members
from uniperceiver.model.assembly import build_block, build_head
from uniperceiver.model.config import ModelConfig
from uniperceiver.model.embedder import Embedder, Piece
from uniperceiver.model.routing import Gates, Routing
from uniperceiver.model.visibility import lay_out_pieces, remember
from uniperceiver.model.weight_cache import Derived
from uniperceiver.moe import Load
from uniperceiver.moe.products import product_dtype
from uniperceiver.segments import EncodedImage, Modality, Route, Segment, to_device


@dataclass(frozen=True)
class Pass:
    """A batch of sequences on its way through the blocks."""

    pieces: list[Piece]
    spans: list[range]
    """The pieces of each span."""
    states: list[Tensor | None]
    """[B, L, D] for each span. None for an image that came encoded, and at the end for a span that nothing needs."""
    rows: list[slice | None]
    """The positions of each span that the last block computes."""
    loads: Mapping[int, Load] = field(default_factory=dict)
    """By layer, of the token routers that it has passed."""


class Encoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embedder(config)
        self.gates = Gates(config)
        self.blocks = nn.ModuleList(build_block(config, layer) for layer in range(config.depth))
        towers = {config.tower_name(modality): modality for modality in config.modalities_in(config.depth)}
        self.heads = nn.ModuleDict({name: build_head(config, modality) for name, modality in towers.items()})
        self.group: comm.Group = None
        """Where weights are split over ranks, those that must all make each pass, with or without rows."""
        self.merged: Derived[tuple[object, ...], list[Choices]] = Derived()

    def train(self, mode: bool = True) -> "Encoder":
        if mode:
            self.merged.clear()
        return super().train(mode)

    def head(self, modality: Modality) -> Head:
        head = self.heads[self.config.tower_name(modality)]
        assert isinstance(head, Head)
        return head

    def routing(self, routes: Iterable[Route]) -> Routing:
        """The weights of these routes. In evaluation without gradients they are merged once, until a weight changes."""
        if self.training or torch.is_grad_enabled() or not len(self.gates):
            return self.gates(routes)
        config, words = self.config, self.embeddings.text.words
        known = self.merged.valid_for(self)
        keys = {
            route: (
                config.experts.route_key(route),
                route.modality,
                config.first_layer(route),
                words.device,
                words.dtype,
            )
            for route in routes
        }
        for route, key in keys.items():
            if key not in known:
                known[key] = [
                    block.merge(route.modality, chosen) if any(chosen) else chosen  # type: ignore[operator]
                    for block, chosen in zip(self.blocks, self.gates([route]).choices[route], strict=True)
                ]
        return Routing({route: known[key] for route, key in keys.items()}, torch.zeros(()))

    def forward(
        self, segments: Sequence[Segment], routing: Routing, cache: KVCache | None = None, *, project: bool = True
    ) -> Tensor:
        """One feature per `read` position, [n, F] in row-major order, or else one per sequence, [B, F].

        Without `project` they stop after the final norm, where the `tied` word table meets them.
        """
        return self.finish(self.advance(self.begin(segments, cache), routing, cache), project=project)

    def prefill(self, segments: Sequence[Segment], routing: Routing, cache: KVCache) -> None:
        """Put the opening segments of a sequence into an empty cache, and compute nothing else."""
        begun = self.begin(segments)
        self.advance(replace(begun, rows=[None] * len(begun.spans)), routing, cache)

    def encode_image(self, image: Segment, routing: Routing) -> EncodedImage:
        """All that later passes need of images in a tower of their own, which text cannot influence."""
        if self.config.image.tower is None or self.config.prompts.input_length:
            raise InputError("Images can be encoded ahead only in a tower of their own, with no deep prompts.")
        cache = KVCache(self.config.depth, room=0)
        pooled = self._pool(self.advance(self.begin([image]), routing, cache))
        memory = [layer.buffer for layer in cache.layers if layer.buffer is not None]
        return EncodedImage(pooled, torch.stack(memory).permute(2, 0, 1, 3, 4, 5))

    def hidden_states(self, segments: Sequence[Segment]) -> Tensor:
        """[depth + 1, B, L, D]: the whole sequence, lead included, before the first block and after each."""
        routing, begun = self.gates(segment.route for segment in segments), self.begin(segments)
        passes = [replace(begun, rows=[slice(None)] * len(begun.spans))]
        for layer in range(self.config.depth):
            passes.append(self.advance(passes[-1], routing, layers=range(layer, layer + 1)))
        return torch.stack([torch.cat([x for x in each.states if x is not None], dim=1) for each in passes])

    def begin(self, segments: Sequence[Segment], cache: KVCache | None = None) -> Pass:
        """Embed the segments, and work out which positions will be needed at the end."""
        pieces = self.embeddings(segments, opens=cache is None or cache.visible is None)
        spans = span_members([piece.run for piece in pieces])
        embedded = [[each for index in span if isinstance(each := pieces[index].states, Tensor)] for span in spans]
        rows: list[slice | None] = [None] * len(spans)
        for index, span in enumerate(spans):
            if (first := _first_read(pieces, span)) is not None:
                rows[index] = slice(sum(piece.run.length for piece in pieces[span.start : first]) or None, None)
        if not any(rows) and embedded[0]:
            rows[0] = slice(1) if self.config.side(segments[0].modality).pool == "lead" else slice(None)
        return Pass(pieces, spans, [torch.cat(each, dim=1) if each else None for each in embedded], rows)

    def advance(self, begun: Pass, routing: Routing, cache: KVCache | None = None, layers: range | None = None) -> Pass:
        """Run the blocks: all of them, or those of one stage of a pipeline."""
        config, pieces, states, loads = self.config, begun.pieces, begun.states, dict(begun.loads)
        if cache is None and not any(begun.rows):  # Nothing is wanted but the pooled feature of an encoded image.
            return begun
        leads = [pieces[span.start] for span in begun.spans]
        routes = [piece.run.route for piece in leads]
        side = "target" if routes[0].attributes.is_target and not config.prompts.shared else "input"
        prompt = side if getattr(config.prompts, f"{side}_length") else None
        probes = sum(piece.run.length for piece in pieces if piece.run.attend == "probe")
        first_memory = max(config.image.first_layer, config.text.first_layer)
        layouts: dict[tuple[bool, ...], list[Span]] = {}
        for layer in range(config.depth) if layers is None else layers:
            entered = tuple(config.first_layer(route) <= layer for route in routes)
            if entered not in layouts:
                layouts[entered] = lay_out_pieces(config, pieces, layer, cache)
            rows = begun.rows if layer == config.depth - 1 else [slice(None)] * len(routes)
            streams = []
            for index, span in enumerate(layouts[entered]):
                known, memory = leads[index].states, None
                if isinstance(known, EncodedImage) and layer >= first_memory:
                    dtype = product_dtype(self.embeddings.text.words)
                    keys, values = known.keys_values[:, layer - first_memory].to(dtype).unbind(dim=1)
                    memory = keys, values
                x = states[index] if entered[index] else None
                streams.append(Stream(span, x, routing.choices[span.route][layer], rows[index], memory))
            past = cache.layers[layer] if cache is not None and layer >= config.text.first_layer else None
            updated, routed = self.blocks[layer](streams, prompt, past, probes)
            states = [new if inside else old for new, old, inside in zip(updated, states, entered, strict=True)]
            loads |= {layer: Load.total(routed)} if routed else {}
        if cache is not None:
            remember(cache, pieces)
        return replace(begun, states=states, loads=loads)

    def finish(self, done: Pass, *, project: bool = True) -> Tensor:
        """The features of a pass that has been through every block."""
        reading = [piece for piece in done.pieces if piece.read is not None]
        modality = (reading[-1] if reading else done.pieces[0]).run.route.modality
        if reading:
            features = self.head(modality).norm(_read(done))
        else:
            features = F.dropout(self._pool(done), self.config.side(modality).feature_dropout, self.training)
        return self.head(modality).projection(features) if project else features

    def _pool(self, done: Pass) -> Tensor:
        own = [done.pieces[index] for index in done.spans[0]]
        if isinstance(own[0].states, EncodedImage):
            return own[0].states.pooled.to(self.embeddings.text.words.dtype)
        modality, states = own[0].run.route.modality, done.states[0]
        assert states is not None
        lead = sum(piece.run.length for piece in own if piece.is_lead)
        real = torch.cat([piece.filled(piece.run.real, True) for piece in own], dim=1)
        return self.head(modality).pool(states, real, lead, self.config.side(modality).pool)


def _first_read(pieces: list[Piece], span: range) -> int | None:
    return next((index for index in span if pieces[index].read is not None), None)


def _read(done: Pass) -> Tensor:
    """The states [n, D] at the `read` positions. Those are found on the host, where `Segment.to` leaves them."""
    reads = [
        torch.zeros(piece.batch, piece.run.length, dtype=torch.bool) if piece.read is None else piece.read.cpu()
        for span in done.spans
        if (first := _first_read(done.pieces, span)) is not None
        for piece in done.pieces[first : span.stop]
    ]
    states = torch.cat([x for x in done.states if x is not None], dim=1).flatten(0, 1)
    places = torch.cat(reads, dim=1).flatten().nonzero()[:, 0]
    return states.index_select(0, to_device(places, states.device))


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run without gradients, dropout or gate noise, and then go back to the mode that the module was in."""
    was_training = module.training
    if was_training:
        module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        if was_training:
            module.train()
