"""Fused attention over several sources of keys, and the cache of past ones. d is the width of a head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_SHORT = 256

KeysValues = tuple[Tensor, Tensor]
"""Each [B, H, L, d]."""


def split_heads(x: Tensor, heads: int, parts: int) -> tuple[Tensor, ...]:
    """[B, L, parts * D] to `parts` tensors [B, H, L, d]."""
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)


def join(sources: Sequence[KeysValues], dtype: torch.dtype) -> KeysValues:
    """Concatenate keys, and values, along their length."""
    if len(sources) == 1:
        return sources[0][0].to(dtype), sources[0][1].to(dtype)
    keys = torch.cat([keys.to(dtype) for keys, _ in sources], dim=2)
    return keys, torch.cat([values.to(dtype) for _, values in sources], dim=2)


def attend(queries: Tensor, memory: KeysValues, mask: Tensor | None) -> Tensor:
    """Queries [B, H, L, d] to [B, L, D]. `mask` covers the last keys; those before it are visible to all."""
    keys, values = memory
    mask = _over_all_keys(mask, keys)
    # On a CPU, the fused kernel's bf16 backward pass is several times slower than two products on short sequences.
    if queries.is_cpu and queries.dtype == torch.bfloat16 and queries.requires_grad and keys.shape[2] <= _SHORT:
        scores = (queries * queries.shape[3] ** -0.5) @ keys.mT
        scores = scores if mask is None else scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
        attended = scores.softmax(dim=3) @ values
    else:
        attended = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
    return attended.transpose(1, 2).flatten(2)


def summarize(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of the values [B, H, keys, d] that each query may see, [B, L or 1, D]."""
    values, mask = values.transpose(1, 2).flatten(2), _over_all_keys(mask, values)
    if mask is None:
        return values.mean(dim=1, keepdim=True)
    return (mask[:, 0] / mask[:, 0].sum(dim=2, keepdim=True).clamp(min=1)).to(values.dtype) @ values


def _over_all_keys(mask: Tensor | None, keys: Tensor) -> Tensor | None:
    if mask is None or mask.shape[-1] == keys.shape[2]:
        return mask
    return F.pad(mask, (keys.shape[2] - mask.shape[-1], 0), value=True)


class LayerCache:
    """One layer's past keys and values, in buffers with `room` for that many more positions."""

    def __init__(self, room: int) -> None:
        self.room, self.length = room, 0
        self.buffer: Tensor | None = None
        """[2, B, H, capacity, d]"""

    def extend(self, memory: KeysValues, keep: int) -> KeysValues:
        """Return the past followed by `memory`, of which the first `keep` positions join the past."""
        keys, values = memory
        batch, heads, added, width = keys.shape
        if self.buffer is None:
            self.buffer = keys.new_empty(2, batch, heads, added + self.room, width)
        end = self.length + added
        self.buffer[0, :, :, self.length : end] = keys
        self.buffer[1, :, :, self.length : end] = values
        self.length += keep
        return self.buffer[0, :, :, :end], self.buffer[1, :, :, :end]


class KVCache:
    """The past of a batch of sequences, owned by the caller.

    It only grows. The beams of a sample are groups in one sequence, so they share the image's keys and values, and
    reordering them permutes `visible` and copies no key.
    """

    def __init__(self, layers: int, room: int, groups: int = 1) -> None:
        self.groups = groups
        self.layers = [LayerCache(room) for _ in range(layers)]
        self.visible: Tensor | None = None
        """[B, groups, past words]: what each group sees, besides the image before them. None until the first pass."""

    def follow(self, parents: Tensor) -> None:
        """Give each group the past of its parent group, [B, groups]."""
        assert self.visible is not None
        self.visible = self.visible.take_along_dim(parents[:, :, None], dim=1)

    def select(self, samples: Tensor) -> None:
        """Keep only these samples."""
        assert self.visible is not None
        self.visible = self.visible[samples]
        for layer in self.layers:
            if layer.buffer is not None:
                layer.buffer = layer.buffer[:, samples]
