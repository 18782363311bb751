"""Which part of each parameter a rank holds. It follows from its role and the layout, with no communication."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver.model import ModelConfig
from uniperceiver.model.roles import Role
from uniperceiver.parallel.plan import Parallelism


class Region(NamedTuple):
    """Some of a tensor of the global `shape`: for each dimension, the runs [start, stop) that are held."""

    shape: tuple[int, ...]
    runs: tuple[tuple[tuple[int, int], ...], ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls(tuple(shape), tuple(((0, size),) for size in shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in runs) for runs in self.runs)

    @property
    def is_whole(self) -> bool:
        return self.local_shape == self.shape

    def _indices(self) -> tuple[Tensor, ...]:
        """An open mesh, as from `numpy.ix_`."""
        along = [torch.cat([torch.arange(*run, device="cpu") for run in runs or [(0, 0)]]) for runs in self.runs]
        return tuple(each.view(-1, *[1] * (len(along) - 1 - dim)) for dim, each in enumerate(along))

    def cut(self, whole: Tensor) -> Tensor:
        return whole if self.is_whole else whole[self._indices()]

    def paste(self, part: Tensor, whole: Tensor) -> None:
        whole[... if self.is_whole else self._indices()] = part

    def split(self, dim: int, index: int, count: int, packed: Sequence[int] = (1,)) -> "Region":
        """Share `index` of `count` of each tensor that is packed along a whole dimension, in those proportions."""
        edges = [self.shape[dim] * end // sum(packed) for end in accumulate(packed, initial=0)]
        runs = tuple((a + (b - a) * index // count, a + (b - a) * (index + 1) // count) for a, b in pairwise(edges))
        return self._replace(runs=(*self.runs[:dim], runs, *self.runs[dim + 1 :]))

    def chunk(self, index: int, count: int) -> "Region":
        """The rows that `torch.chunk`, and so FSDP2, would give to rank `index`."""
        size, runs, before = -(-self.local_shape[0] // count), [], 0
        for start, stop in self.runs[0]:
            first, last = max(index * size - before, 0), min((index + 1) * size - before, stop - start)
            runs += [(start + first, start + last)] if first < last else []
            before += stop - start
        return self._replace(runs=(tuple(runs), *self.runs[1:]))


class Holding(NamedTuple):
    used: Region | None
    """What the rank computes with. None if the parameter belongs to another stage or another expert rank."""
    stored: Region | None
    """What it keeps between steps, which under FSDP2 is less."""
    same: tuple[str, ...]
    """The coordinates in which the ranks that store the same region agree."""
    shards: int
    """The size of its FSDP2 group."""
    layer: int | None
    """That of its block, if it is in one."""


def holding(role: Role, config: ModelConfig, plan: Parallelism, rank: int, world: int) -> Holding:
    at, region, held = plan.locate(rank, world), Region.whole(role.shape), True
    same: list[str] = []
    layer = role.layer if role.place == "blocks" else None
    if layer is not None:
        same, held = ["stage"], plan.stage_of(layer, config.depth) == at.stage
    if expert := role.expert is not None and plan.expert > 1:
        same, held = [*same, "expert"], held and (role.expert or 0) * plan.expert // config.experts.total == at.expert

    if layer is not None and role.tower is not None and plan.grid > 1:
        modality = next(each for each in config.modalities_in(layer) if config.tower_name(each) == role.tower)
        heads, x, y = (at.x * plan.tensor[1] + at.y, plan.grid), (at.x, plan.tensor[0]), (at.y, plan.tensor[1])
        # For the output and the input dimension: the coordinates, this rank's share, and the tensors packed in it.
        splits: dict[str | None, list[tuple[str, tuple[int, int], Sequence[int]] | None]] = {
            "qkv": [("xy", heads, config.shape(modality).qkv), None],
            "out": [None, ("xy", heads, [1])],
        }
        # The grid leaves token experts whole.
        if not (config.experts.by_token and config.has_experts(layer, modality)):
            splits |= {
                "up": [("x", x, [1] * (1 + config.tower(modality).gated_mlp)), ("y", y, [1])],
                "norm": [("x", x, [1]), None],
                "down": [("y", y, [1]), ("x", x, [1])],
            }
        for dim, split in enumerate(splits.get(role.part, [])[: len(role.shape)]):
            if split is not None:
                same, region = [*same, *split[0]], region.split(dim, *split[1], split[2])

    stored, shards = region, 1
    if plan.shard > 1 and role.place != "scoring":
        coordinate, shards = ("expert_shard", plan.expert_shard(world)) if expert else ("shard", plan.shard)
        same, stored = [*same, coordinate], region.chunk(getattr(at, coordinate), shards)
    return Holding(region if held else None, stored if held else None, tuple(same), shards, layer)
