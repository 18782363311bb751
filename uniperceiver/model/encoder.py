"""The shared encoder: segments in, features out. F is the feature width."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.errors import InputError
from uniperceiver.layers.attention import KVCache
from uniperceiver.layers.block import Block, Stream
from uniperceiver.layers.head import Head
from uniperceiver.layers.layout import Span, lay_out, span_members
from uniperceiver.model.assembly import build_block, build_head
from uniperceiver.model.config import ModelConfig
from uniperceiver.model.embedder import Embedder, Piece
from uniperceiver.model.routing import Gates, Routing
from uniperceiver.segments import EncodedImage, Modality, Route, Segment

States = list[Tensor | None]
"""[B, L, D] for each span. None for an image that came encoded, and for a span that nothing needs."""


class Encoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embedder(config)
        self.gates = Gates(config)
        self.blocks = nn.ModuleList(build_block(config, layer) for layer in range(config.depth))
        towers = {config.tower_name(modality): modality for modality in config.modalities_in(config.depth)}
        self.heads = nn.ModuleDict({name: build_head(config, modality) for name, modality in towers.items()})

    def head(self, modality: Modality) -> Head:
        head = self.heads[self.config.tower_name(modality)]
        assert isinstance(head, Head)
        return head

    def merged_routing(self, routes: Iterable[Route]) -> Routing:
        """Decide and merge once, for many passes during which the weights do not change."""
        routing = self.gates(routes)
        for route, choices in routing.choices.items():
            for layer, block in enumerate(self.blocks):
                if isinstance(block, Block) and any(choice is not None for choice in choices[layer]):
                    choices[layer] = block.branch(route.modality).merge(choices[layer])
        return routing

    def forward(
        self, segments: Sequence[Segment], routing: Routing, cache: KVCache | None = None, *, project: bool = True
    ) -> Tensor:
        """One feature per `read` position, [n, F] in row-major order, or else one per sequence, [B, F].

        Without `project` they stop after the final norm, where the `tied` word table meets them.
        """
        pieces = self.embeddings(segments, opens=cache is None or cache.visible is None)
        if any(piece.read is not None for piece in pieces):
            modality, features = self._read(pieces, routing, cache)
        else:
            modality, features = segments[0].modality, self._pool(pieces, routing, cache)
            features = F.dropout(features, self.config.side(modality).feature_dropout, self.training)
        return self.head(modality).projection(features) if project else features

    def prefill(self, segments: Sequence[Segment], routing: Routing, cache: KVCache) -> None:
        """Put the opening segments of a sequence into an empty cache, and compute nothing else."""
        pieces = self.embeddings(segments)
        self._final_states(pieces, routing, cache, [None] * len(self._spans(pieces)))

    def encode_image(self, image: Segment, routing: Routing) -> EncodedImage:
        """All that later passes need of images in a tower of their own, which text cannot influence."""
        if self.config.image.tower is None or self.config.prompts.input_length:
            raise InputError("Images can be encoded ahead only in a tower of their own, with no deep prompts.")
        cache = KVCache(self.config.depth, room=0)
        pooled = self._pool(self.embeddings([image]), routing, cache)
        memory = [layer.buffer for layer in cache.layers if layer.buffer is not None]
        return EncodedImage(pooled, torch.stack(memory).permute(2, 0, 1, 3, 4, 5))

    def hidden_states(self, segments: Sequence[Segment]) -> Tensor:
        """[depth + 1, B, L, D]: the whole sequence, lead included, before the first block and after each."""
        routing = self.gates(segment.route for segment in segments)
        pieces = self.embeddings(segments)
        layers = self._run(pieces, routing, None, [slice(None)] * len(self._spans(pieces)))
        return torch.stack([torch.cat([x for x in states if x is not None], dim=1) for states in layers])

    def _pool(self, pieces: list[Piece], routing: Routing, cache: KVCache | None) -> Tensor:
        if isinstance(pieces[0].states, EncodedImage):
            return pieces[0].states.pooled.to(self.embeddings.text.words.dtype)
        spans = self._spans(pieces)
        modality = pieces[0].run.route.modality
        pool = self.config.side(modality).pool
        rows: list[slice | None] = [slice(1) if pool == "lead" else slice(None), *[None] * (len(spans) - 1)]
        states = self._final_states(pieces, routing, cache, rows)[0]
        assert states is not None
        own = [pieces[index] for index in spans[0]]
        lead = sum(piece.run.length for piece in own if piece.is_lead)
        real = torch.cat([_filled(piece.run.real, piece, True) for piece in own], dim=1)
        return self.head(modality).pool(states, real, lead, pool)

    def _read(self, pieces: list[Piece], routing: Routing, cache: KVCache | None) -> tuple[Modality, Tensor]:
        rows: list[slice | None] = []
        reads: list[Tensor] = []
        for span in self._spans(pieces):
            first = next((index for index in span if pieces[index].read is not None), None)
            if first is None:
                rows.append(None)
                continue
            skipped = sum(piece.run.length for piece in pieces[span.start : first])
            rows.append(slice(skipped or None, None))
            reads += [_filled(piece.read, piece, False) for piece in pieces[first : span.stop]]
            modality = pieces[first].run.route.modality
        states = torch.cat([x for x in self._final_states(pieces, routing, cache, rows) if x is not None], dim=1)
        return modality, self.head(modality).norm(states[torch.cat(reads, dim=1)])

    def _product_dtype(self) -> torch.dtype:
        words = self.embeddings.text.words
        kind = words.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else words.dtype

    @staticmethod
    def _spans(pieces: list[Piece]) -> list[range]:
        return span_members([piece.run for piece in pieces])

    def _final_states(
        self, pieces: list[Piece], routing: Routing, cache: KVCache | None, rows: list[slice | None]
    ) -> States:
        return deque(self._run(pieces, routing, cache, rows), maxlen=1).pop()

    def _run(
        self, pieces: list[Piece], routing: Routing, cache: KVCache | None, final_rows: list[slice | None]
    ) -> Iterator[States]:
        """Yield the states before the first block and after each. The last block computes only `final_rows`."""
        config = self.config
        members = [[pieces[index] for index in span] for span in self._spans(pieces)]
        routes = [span[0].run.route for span in members]
        encoded = [span[0].states if isinstance(span[0].states, EncodedImage) else None for span in members]
        states: States = [
            None if known else torch.cat([piece.states for piece in span if isinstance(piece.states, Tensor)], dim=1)
            for span, known in zip(members, encoded, strict=True)
        ]
        yield states

        side = "target" if routes[0].attributes.is_target and not config.prompts.shared else "input"
        prompt = side if getattr(config.prompts, f"{side}_length") else None
        probes = sum(piece.run.length for piece in pieces if piece.run.attend == "probe")
        first_memory = max(config.image.first_layer, config.text.first_layer)
        layouts: dict[tuple[bool, ...], list[Span]] = {}
        for layer, block in enumerate(self.blocks):
            entered = tuple(config.first_layer(route) <= layer for route in routes)
            if entered not in layouts:
                layouts[entered] = self._lay_out(pieces, layer, cache)
            rows = final_rows if layer == config.depth - 1 else [slice(None)] * len(routes)
            streams = []
            for index, span in enumerate(layouts[entered]):
                known, memory = encoded[index], None
                if known is not None and layer >= first_memory:
                    keys, values = known.keys_values[:, layer - first_memory].to(self._product_dtype()).unbind(dim=1)
                    memory = keys, values
                x = states[index] if entered[index] else None
                streams.append(Stream(span, x, routing.choices[span.route][layer], rows[index], memory))
            past = cache.layers[layer] if cache is not None and layer >= config.text.first_layer else None
            updated = block(streams, prompt, past, probes)
            states = [new if inside else old for new, old, inside in zip(updated, states, entered, strict=True)]
            yield states
        if cache is not None:
            _remember(cache, pieces)

    def _lay_out(self, pieces: list[Piece], layer: int, cache: KVCache | None) -> list[Span]:
        isolated = self.config.image.tower is not None

        def allow(query: Route, key: Route) -> bool:
            hidden = isolated and query.modality == "image" and key.modality == "text"
            return not hidden and self.config.first_layer(key) <= layer

        batch, device = _sample(pieces[0]).shape[0], _sample(pieces[0]).device
        spans = lay_out([piece.run for piece in pieces], batch, device, allow)
        if cache is None or cache.visible is None:
            return spans
        if len(spans) > 1 or spans[0].route.modality != "text":
            raise InputError("A cached sequence continues with text segments of one route.")
        if not spans[0].sees:
            return spans
        groups = torch.cat([_filled(piece.run.groups, piece, 0) for piece in pieces], dim=1)
        past = cache.visible.take_along_dim(groups[:, :, None], dim=1)[:, None]
        own = spans[0].mask
        own = past.new_ones(batch, 1, spans[0].length, spans[0].length) if own is None else own
        return [replace(spans[0], mask=torch.cat([past, own], dim=3))]


def _remember(cache: KVCache, pieces: list[Piece]) -> None:
    """Record which groups may see the words that this pass cached. One with no group is seen by all."""
    sample = _sample(pieces[0])
    if cache.visible is None:
        cache.visible = torch.ones(len(sample), cache.groups, 0, dtype=torch.bool, device=sample.device)
    every_group = torch.arange(cache.groups, device=sample.device)[:, None]
    for piece in pieces:
        if piece.run.route.modality == "image" and cache.visible.shape[2]:
            raise InputError("In a cached sequence, images come before text.")
        if piece.run.route.modality == "text" and piece.run.attend != "probe":
            seen = _filled(piece.run.real, piece, True)[:, None].expand(-1, cache.groups, -1)
            if piece.run.groups is not None:
                seen = seen & (piece.run.groups[:, None] == every_group)
            cache.visible = torch.cat([cache.visible, seen], dim=2)


def _sample(piece: Piece) -> Tensor:
    return piece.states.pooled if isinstance(piece.states, EncodedImage) else piece.states


def _filled(given: Tensor | None, piece: Piece, default: bool | int) -> Tensor:
    """[B, L]: `given`, or else `default` at each position of the piece."""
    if given is not None:
        return given
    return torch.full((len(_sample(piece)), piece.run.length), default, device=_sample(piece).device)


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
