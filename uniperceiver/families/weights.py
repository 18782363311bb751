"""Maps between our names for weights and another library's. D is the width, G the side of the patch grid."""

import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.hub import Repository
from uniperceiver.model.embedder import resize_positions

Weights = dict[str, Tensor]

_OPTIONAL = ("head.projection", "logit_scale")
"""A tower that was saved alone may come without these."""

logger = logging.getLogger(__name__)


class Names(NamedTuple):
    """For each of our layers or single tensors in a tower, the source's. Several are packed row after row."""

    prefix: str
    """What the whole model puts before the tower's names. A tower that was saved alone lacks it."""
    stack: str
    """The list of blocks, after the prefix."""
    block: Mapping[str, str | tuple[str, ...]]
    ends: Mapping[str, str]
    """What comes before and after the blocks, by its name in the whole model."""
    unbiased: tuple[str, ...] = ()
    """The endings of our layers for which the source may have no bias. It is then zero."""

    def table(self, depth: int) -> dict[str, tuple[str, ...]]:
        table: dict[str, tuple[str, ...]] = {ours: (theirs,) for ours, theirs in self.ends.items()}
        for index in range(depth):
            for ours, theirs in self.block.items():
                parts = [theirs] if isinstance(theirs, str) else theirs
                table[f"blocks.{index}.{ours}"] = tuple(f"{self.prefix}{self.stack}.{index}.{part}" for part in parts)
        return table


class Checkpoint:
    """A source's tensors in fp32, found with or without the `prefix` of their tower."""

    def __init__(self, name: str, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
        self.name, self._prefix = name, prefix
        self._tensors = {key.removeprefix(prefix): value for key, value in tensors.items()}

    @classmethod
    def of(cls, repository: Repository, prefix: str) -> "Checkpoint":
        return cls(repository.name, repository.tensors(), prefix)

    def __contains__(self, key: str) -> bool:
        return key.removeprefix(self._prefix) in self._tensors

    def __getitem__(self, key: str) -> Tensor:
        if key not in self:
            raise InputError(f"The weights of {self.name} lack {key}, which its config calls for.")
        return self._tensors[key.removeprefix(self._prefix)].detach().float()

    def take(self, names: Names, depth: int) -> Weights:
        """The tensors of `names`, under our names."""
        weights = {}
        for ours, theirs in names.table(depth).items():
            if theirs[0] in self or theirs[0].endswith(".weight"):
                weights[ours] = self[theirs[0]]
            elif ours not in _OPTIONAL or f"{theirs[0]}.weight" in self:
                weights[f"{ours}.weight"] = torch.cat([self[f"{layer}.weight"] for layer in theirs])
                weights[f"{ours}.bias"] = torch.cat([self._bias(x, ours.endswith(names.unbiased)) for x in theirs])
        return weights

    def _bias(self, layer: str, optional: bool) -> Tensor:
        absent = optional and f"{layer}.bias" not in self
        return torch.zeros(len(self[f"{layer}.weight"])) if absent else self[f"{layer}.bias"]

    def output_words(self, words: Tensor, *, tied: bool) -> Weights:
        """Its own output layer. As in transformers, a stored one that differs is kept whatever the config says."""
        if tied and ("lm_head.weight" not in self or self["lm_head.weight"].equal(words)):
            return {}
        return {"output_words": self["lm_head.weight"]}

    def positions(self, table: Tensor, grid: int, *, antialias: bool = False) -> Tensor:
        """The patch positions [N, D] as [G * G, D], interpolated bicubically as the source does."""
        side = math.isqrt(len(table))
        if side * side != len(table):
            raise InputError(f"{self.name} has {len(table)} patch positions, which do not form a square.")
        if side == grid:
            return table
        logger.info("Interpolated the positions of %s from %d x %d to %d x %d.", self.name, side, side, grid, grid)
        return resize_positions(table, grid, antialias=antialias)
