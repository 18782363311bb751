"""What the pieces of a pass can see: of one another, and of a cached past."""

from dataclasses import replace

import torch

from uniperceiver.errors import InputError
from uniperceiver.layers.attention import KVCache
from uniperceiver.layers.layout import Span, lay_out
from uniperceiver.model.config import ModelConfig
from uniperceiver.model.embedder import Piece
from uniperceiver.segments import Route


def lay_out_pieces(config: ModelConfig, pieces: list[Piece], layer: int, cache: KVCache | None) -> list[Span]:
    isolated = config.image.tower is not None

    def allow(query: Route, key: Route) -> bool:
        hidden = isolated and query.modality == "image" and key.modality == "text"
        return not hidden and config.first_layer(key) <= layer

    spans = lay_out([piece.run for piece in pieces], pieces[0].batch, pieces[0].device, allow)
    if cache is None or cache.visible is None:
        return spans
    if len(spans) > 1 or spans[0].route.modality != "text":
        raise InputError("A cached sequence continues with text segments of one route.")
    if not spans[0].sees:
        return spans
    groups = torch.cat([piece.filled(piece.run.groups, 0) for piece in pieces], dim=1)
    past = cache.visible.take_along_dim(groups[:, :, None], dim=1)[:, None]
    own = spans[0].mask
    own = past.new_ones(pieces[0].batch, 1, spans[0].length, spans[0].length) if own is None else own
    return [replace(spans[0], mask=torch.cat([past, own], dim=3))]


def remember(cache: KVCache, pieces: list[Piece]) -> None:
    """Record which groups may see the words that this pass cached. One with no group is seen by all."""
    if cache.visible is None:
        cache.visible = torch.ones(pieces[0].batch, cache.groups, 0, dtype=torch.bool, device=pieces[0].device)
    every_group = torch.arange(cache.groups, device=pieces[0].device)[:, None]
    for piece in pieces:
        if piece.run.route.modality == "image" and cache.visible.shape[2]:
            raise InputError("In a cached sequence, images come before text.")
        if piece.run.route.modality == "text" and piece.run.attend != "probe":
            seen = piece.filled(piece.run.real, True)[:, None].expand(-1, cache.groups, -1)
            if piece.run.groups is not None:
                seen = seen & (piece.run.groups[:, None] == every_group)
            cache.visible = torch.cat([cache.visible, seen], dim=2)
