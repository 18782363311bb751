"""From other libraries' parameter names and layouts to ours. D is the width, G the side of the patch grid."""

import logging
import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.families.source import Weights

logger = logging.getLogger(__name__)

# What the parts of a block are called in ViT, DINOv2, CLIP and SigLIP, timm and GPT-2.
_STACKS = ("encoder.layer", "encoder.layers", "layers", "blocks", "h")
_PARTS = {
    "norm1": ("layernorm_before", "norm1", "layer_norm1", "ln_1"),
    "norm2": ("layernorm_after", "norm2", "layer_norm2", "ln_2"),
    "out": ("attention.output.dense", "attention.o_proj", "self_attn.out_proj", "attn.proj", "attn.c_proj"),
    "mlp.up": ("intermediate.dense", "mlp.fc1", "mlp.c_fc"),
    "mlp.down": ("output.dense", "mlp.fc2", "mlp.c_proj"),
}
_PACKED = ("attn.qkv", "attn.c_attn")


class Checkpoint:
    """A source's tensors in fp32, found under any of their known names.

    Args:
        prefix: what a model with a task head, or with two towers, puts before the names of this tower.
    """

    def __init__(self, name: str, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
        self.name = name
        self._tensors = {key.removeprefix(f"{prefix}."): value for key, value in tensors.items()}

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def __getitem__(self, key: str) -> Tensor:
        if key not in self:
            raise InputError(f"The weights of {self.name} lack {key}, which its config calls for.")
        return self._tensors[key].detach().float()

    def layer(self, ours: str, *theirs: str, bias: bool = True) -> Weights:
        """A linear layer, convolution or norm. Where the source may have no `bias`, a missing one is zeros."""
        found = next((name for name in theirs if f"{name}.weight" in self), theirs[0])
        weight = self[f"{found}.weight"]
        offset = self[f"{found}.bias"] if bias or f"{found}.bias" in self else torch.zeros(len(weight))
        return {f"{ours}.weight": weight, f"{ours}.bias": offset}

    def blocks(self, depth: int, *, layer_scale: bool = False, bias: bool = True, qkv_bias: bool = True) -> Weights:
        stack = next((s for s in _STACKS if any(key.startswith(f"{s}.0.") for key in self._tensors)), _STACKS[0])
        weights: Weights = {}
        for index in range(depth):
            ours, theirs = f"blocks.{index}", f"{stack}.{index}"
            for part, names in _PARTS.items():
                weights |= self.layer(f"{ours}.{part}", *(f"{theirs}.{name}" for name in names), bias=bias)
            weights |= self._qkv(f"{ours}.qkv", theirs, qkv_bias)
            for number in (1, 2) if layer_scale else ():
                timm = f"{theirs}.ls{number}.gamma"
                scale = timm if timm in self else f"{theirs}.layer_scale{number}.lambda1"
                weights[f"{ours}.scale{number}"] = self[scale]
        return weights

    def _qkv(self, ours: str, block: str, bias: bool) -> Weights:
        for packed in _PACKED:
            if f"{block}.{packed}.weight" in self:
                return self.layer(ours, f"{block}.{packed}", bias=bias)
        parts = []
        for role in ("query", "key", "value"):
            names = f"attention.attention.{role}", f"attention.{role[0]}_proj", f"self_attn.{role[0]}_proj"
            parts.append(self.layer(ours, *(f"{block}.{name}" for name in names), bias=bias))
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}

    def contrastive_head(self, projection: str) -> Weights:
        """The projection into the space of image-text similarities, and their scale, where the source has them."""
        weights = self.layer("head.projection", projection, bias=False) if f"{projection}.weight" in self else {}
        return weights | ({"logit_scale": self["logit_scale"].reshape(())} if "logit_scale" in self else {})

    def positions(self, table: Tensor, grid: int, *, antialias: bool) -> Tensor:
        """The patch positions [N, D] as [G * G, D], interpolated bicubically as the source does."""
        side = math.isqrt(len(table))
        if side * side != len(table):
            raise InputError(f"{self.name} has {len(table)} patch positions, which do not form a square.")
        if side == grid:
            return table
        logger.info("Interpolated the positions of %s from %d x %d to %d x %d.", self.name, side, side, grid, grid)
        image = table.reshape(1, side, side, -1).permute(0, 3, 1, 2)
        image = F.interpolate(image, (grid, grid), mode="bicubic", align_corners=False, antialias=antialias)
        return image[0].flatten(1).T
