"""From segments to spans and attention masks, derived once per pass.

A span is a run of adjacent segments with one route. It has its own hidden states, one product per projection and one
attention call, over the keys of just those spans that it can see.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver.segments import Attend, Route


class Run(NamedTuple):
    """The positions of one embedded segment. The tensors are [B, L]."""

    route: Route
    attend: Attend
    length: int
    real: Tensor | None = None
    positions: Tensor | None = None
    groups: Tensor | None = None


@dataclass(frozen=True)
class Span:
    route: Route
    length: int
    sees: tuple[int, ...]
    """The spans whose keys it attends to, in order."""
    mask: Tensor | None
    """[B, 1, length, keys of those spans], true where attention is allowed. None allows all."""
    real: Tensor | None = None
    """[B, length], false on padding. None if there is none."""


def span_members(runs: Sequence[Run]) -> list[range]:
    """The indices of the runs in each span."""
    starts = [index for index, run in enumerate(runs) if index == 0 or run.route != runs[index - 1].route]
    return list(map(range, starts, [*starts[1:], len(runs)]))


def lay_out(runs: Sequence[Run], batch: int, device: torch.device, allow: Callable[[Route, Route], bool]) -> list[Span]:
    """Group runs into spans and work out what each sees. `allow(query, key)` can hide one route from another."""
    members = span_members(runs)
    spans = []
    for own in members:
        sees = tuple(
            index
            for index, other in enumerate(members)
            if any(_reaches(runs, query, key, allow) for query in own for key in other)
        )
        keys = [key for index in sees for key in members[index]]
        blocks = [[_visible(runs, query, key, allow, device) for key in keys] for query in own]
        mask = None
        if any(block is not None for row in blocks for block in row):
            mask = _assemble(blocks, [runs[i].length for i in own], [runs[i].length for i in keys], batch, device)
        lengths, real = [runs[i].length for i in own], None
        if any(runs[i].real is not None for i in own):
            reals = [None if (each := runs[i].real) is None else each[:, None] for i in own]
            real = _assemble([reals], [1], lengths, batch, device)[:, 0, 0]
        spans.append(Span(runs[own[0]].route, sum(lengths), sees, mask, real))
    return spans


def _reaches(runs: Sequence[Run], query: int, key: int, allow: Callable[[Route, Route], bool]) -> bool:
    """Whether any position of run `query` can see any of run `key`."""
    if not allow(runs[query].route, runs[key].route):
        return False
    if runs[key].attend == "probe":
        return key == query
    return runs[key].attend == "full" or (runs[query].attend != "full" and key <= query)


def _visible(
    runs: Sequence[Run], query: int, key: int, allow: Callable[[Route, Route], bool], device: torch.device
) -> Tensor | None:
    """A mask that broadcasts to [B, query length, key length], or None if everything is visible."""
    asking, asked = runs[query], runs[key]
    if not _reaches(runs, query, key, allow):
        return torch.zeros(1, 1, 1, dtype=torch.bool, device=device)
    if asked.attend == "probe":
        return torch.eye(asked.length, dtype=torch.bool, device=device)[None]
    visible = None if asked.real is None else asked.real[:, None, :]
    if asked.attend == "full":
        return visible
    if asking.groups is not None and asked.groups is not None:
        same_group = asking.groups[:, :, None] == asked.groups[:, None, :]
        visible = same_group if visible is None else visible & same_group
    # A probe counts in the positions of the run just before it. Any earlier causal run lies wholly in the past.
    if key == query or (asking.attend == "probe" and key == query - 1):
        here, there = _positions(asking, device)[:, :, None], _positions(asked, device)[:, None, :]
        past = there < here if asking.attend == "probe" else there <= here
        visible = past if visible is None else visible & past
    return visible


def _positions(run: Run, device: torch.device) -> Tensor:
    return torch.arange(run.length, device=device)[None] if run.positions is None else run.positions


def _assemble(
    blocks: list[list[Tensor | None]], heights: list[int], widths: list[int], batch: int, device: torch.device
) -> Tensor:
    everything = torch.ones(1, 1, 1, dtype=torch.bool, device=device)
    rows = [
        torch.cat(
            [
                (everything if block is None else block).expand(batch, height, width)
                for block, width in zip(row, widths, strict=True)
            ],
            dim=2,
        )
        for row, height in zip(blocks, heights, strict=True)
    ]
    return torch.cat(rows, dim=1)[:, None]
