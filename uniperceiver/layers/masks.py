"""What each position may attend to, and where it stands, worked out from the embedded segments of each span."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.layers.cache import KVCache
from uniperceiver.segments import Segment

Segments = Sequence[Segment]
"""The segments of one span."""


def attention_mask(
    spans: Sequence[Segments], asking: int, among: Sequence[int]
) -> tuple[tuple[int, ...], Tensor | None]:
    """Which of the spans `among` the span `asking` sees, and its mask [B, 1, L, their keys]. None allows all."""
    sequence = [segment for span in spans for segment in span]
    ends = list(accumulate(map(len, spans)))
    places = [range(end - len(span), end) for span, end in zip(spans, ends, strict=True)]
    queries = places[asking]
    sees = tuple(at for at in among if any(_reaches(sequence, query, key) for query in queries for key in places[at]))
    keys = [key for at in sees for key in places[at]]
    blocks = [[_visible(sequence, query, key) for key in keys] for query in queries]
    if all(block is None for row in blocks for block in row):
        return sees, None
    everything = torch.ones(1, 1, 1, dtype=torch.bool, device=sequence[0].device)
    rows = []
    for asked, row in zip(spans[asking], blocks, strict=True):
        sizes = [(asked.batch, asked.length, sequence[key].length) for key in keys]
        filled = [everything if block is None else block for block in row]
        rows.append(torch.cat([block.expand(size) for block, size in zip(filled, sizes, strict=True)], dim=2))
    return sees, torch.cat(rows, dim=1)[:, None]


def _reaches(sequence: Segments, query: int, key: int) -> bool:
    """Whether any position of the segment `query` can see any of the segment `key`."""
    if sequence[key].attend == "probe":
        return key == query
    return sequence[key].attend == "full" or (sequence[query].attend != "full" and key <= query)


def _visible(sequence: Segments, query: int, key: int) -> Tensor | None:
    """A mask that broadcasts to [B, query length, key length], or None if everything is visible."""
    asking, asked = sequence[query], sequence[key]
    if not _reaches(sequence, query, key):
        return torch.zeros(1, 1, 1, dtype=torch.bool, device=asked.device)
    if asked.attend == "probe":
        places = torch.arange(asked.length, device=asked.device)
        return (places[:, None] == places)[None]
    visible = None if asked.real is None else asked.real[:, None, :]
    if asked.attend == "full":
        return visible
    if asking.groups is not None and asked.groups is not None:
        same_group = asking.groups[:, :, None] == asked.groups[:, None, :]
        visible = same_group if visible is None else visible & same_group
    # A probe counts in the positions of the segment just before it. Any earlier causal one lies wholly in the past.
    if key == query or (asking.attend == "probe" and key == query - 1):
        here, there = _positions(asking)[:, :, None], _positions(asked)[:, None, :]
        past = there < here if asking.attend == "probe" else there <= here
        visible = past if visible is None else visible & past
    return visible


def _positions(segment: Segment) -> Tensor:
    return torch.arange(segment.length, device=segment.device)[None] if segment.positions is None else segment.positions


def _filled(segment: Segment, given: Tensor | None, default: int, dtype: torch.dtype) -> Tensor:
    if given is not None:
        return given
    return torch.full((segment.batch, segment.length), default, dtype=dtype, device=segment.device)


def padding_mask(span: Segments) -> Tensor:
    """[B, L], false on padding."""
    return torch.cat([_filled(segment, segment.real, 1, torch.bool) for segment in span], dim=1)


def rotary_positions(spans: Sequence[Segments], past: Tensor | None) -> list[Tensor]:
    """[B, L] for each span: how many real tokens come before each one. Groups all start from the same place.

    `past` [B, L, cached tokens] is what the one span that continues a cached sequence sees of it.
    """
    start: Tensor | int = 0
    if past is not None:
        start = past.sum(dim=2)[:, :1] - _positions(spans[0][0])[:, :1]
    result = []
    for span in spans:
        parts = []
        for segment in span:
            parts.append((start + _positions(segment)).expand(segment.batch, -1))
            if segment.groups is None:
                start = start + (segment.length if segment.real is None else segment.real.sum(dim=1, keepdim=True))
        result.append(torch.cat(parts, dim=1))
    return result


def visible_past(cache: KVCache | None, spans: Sequence[Segments]) -> Tensor | None:
    """[B, L, cached tokens]: what each position sees of the cache. None where a sequence begins."""
    if cache is None or cache.visible is None:
        return None
    if len(spans) > 1 or spans[0][0].modality != "text":
        raise InputError("A cached sequence continues with text segments of one route.")
    groups = torch.cat([_filled(segment, segment.groups, 0, torch.long) for segment in spans[0]], dim=1)
    return cache.visible[torch.arange(groups.shape[0], device=groups.device)[:, None], groups]


def after_past(past: Tensor, mask: Tensor | None) -> Tensor:
    """A span's mask over its own keys, with the cached ones put in front."""
    own = past.new_ones(past.shape[0], 1, past.shape[1], past.shape[1]) if mask is None else mask
    return torch.cat([past[:, None], own], dim=3)


def unless_full(mask: Tensor) -> Tensor | None:
    """Greedy decoding hides nothing, and each layer is faster without a mask. Only a CPU can tell for free."""
    return None if mask.is_cpu and not torch.compiler.is_compiling() and len(mask) and mask.all() else mask


def record_in_cache(cache: KVCache, segments: Segments, is_text: Sequence[bool]) -> None:
    """Note which groups may see the tokens that a pass has cached. One with no group is seen by all."""
    device = segments[0].device
    if cache.visible is None:
        cache.visible = torch.ones(segments[0].batch, cache.groups, 0, dtype=torch.bool, device=device)
    for segment, in_text_tower in zip(segments, is_text, strict=True):
        if not in_text_tower and cache.visible.shape[2]:
            raise InputError("In a cached sequence, images come before text.")
        if in_text_tower and segment.attend != "probe":
            seen = padding_mask([segment])[:, None].expand(-1, cache.groups, -1)
            if segment.groups is not None:
                seen = seen & (segment.groups[:, None] == torch.arange(cache.groups, device=device)[:, None])
            cache.visible = torch.cat([cache.visible, seen], dim=2)
