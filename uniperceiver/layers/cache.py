"""The KV cache. B samples, and heads of width d."""

from copy import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.layers.attention import BEAMS_AT_ONCE, KeysValues
from uniperceiver.moe.matmul import joined

_SAMPLES_AT_ONCE = 16
"""A cache that others join has room for so many. On a CPU that takes no memory until it is written to."""


class LayerCache:
    """One layer's past keys and values, in a buffer that grows by `room` positions at a time."""

    def __init__(self, room: int, groups: int = 1) -> None:
        self.room, self.length, self.is_sparse = room, 0, groups > BEAMS_AT_ONCE
        self.buffer: Tensor | None = None
        """[2, B, key-value heads, capacity, d]"""
        self._whole: Tensor | None = None
        """What `buffer` is the first samples of, once others have joined."""

    def extend(self, keys_values: KeysValues, keep: int) -> KeysValues:
        """Return the past followed by `keys_values`, of which the first `keep` positions join the past."""
        (batch, heads, added, width), dtype = keys_values[0].shape, keys_values[0].dtype
        if self.buffer is None:
            self.buffer = keys_values[0].new_empty(2, batch, heads, added + self.room, width)
        if (end := self.length + added) > self.buffer.shape[3] or self.buffer.dtype != dtype:
            self.buffer = self._moved(batch, end + self.room, dtype)
        keys, values = self.buffer.select(0, 0).narrow(2, 0, end), self.buffer.select(0, 1).narrow(2, 0, end)
        keys.narrow(2, self.length, added).copy_(keys_values[0])
        values.narrow(2, self.length, added).copy_(keys_values[1])
        self.length += keep
        return keys, values

    def take_in(self, other: "LayerCache") -> None:
        """Add its samples. Zeros fill up the shorter past."""
        assert self.buffer is not None and other.buffer is not None
        own, length, whole = self.buffer.shape[1], max(self.length, other.length), self._own_whole()
        batch = own + other.buffer.shape[1]
        if whole is None or batch > whole.shape[1] or length > whole.shape[3]:
            spare = -batch % _SAMPLES_AT_ONCE * self.buffer.is_cpu
            whole = self._moved(batch + spare, length + self.room, self.buffer.dtype)
        self.buffer = whole[:, :batch]
        self.buffer[:, :own, :, self.length : length] = self.buffer[:, own:, :, other.length : length] = 0
        self.buffer[:, own:, :, : other.length], self.length = other.buffer[:, :, :, : other.length], length

    def select(self, samples: Tensor) -> None:
        assert self.buffer is not None
        if self._own_whole() is None or not len(samples):
            self.buffer, self._whole = self.buffer[:, samples], None
        else:
            kept, self.buffer = self.buffer[:, samples, :, : self.length], self.buffer[:, : len(samples)]
            self.buffer[:, :, :, : self.length] = kept

    def _own_whole(self) -> Tensor | None:
        """An exported graph replaces the buffer."""
        assert self.buffer is not None
        return self._whole if self._whole is not None and self.buffer.data_ptr() == self._whole.data_ptr() else None

    def _moved(self, batch: int, capacity: int, dtype: torch.dtype) -> Tensor:
        assert self.buffer is not None
        (_, own, heads, _, width), past = self.buffer.shape, self.buffer[:, :, :, : self.length]
        with torch.inference_mode(False):  # It is also written to between the passes.
            self._whole = torch.empty(2, batch, heads, capacity, width, dtype=dtype, device=past.device)
        self._whole[:, :own, :, : self.length] = past
        return self._whole


class KVCache:
    """The past of a batch of sequences, owned by the caller.

    It only grows. The beams of a sample are groups in one sequence, so they share the image's keys and values, and
    reordering them permutes `visible` and copies no key.
    """

    def __init__(self, layers: int, room: int, groups: int = 1) -> None:
        self.groups = groups
        self.layers = [LayerCache(room, groups) for _ in range(layers)]
        self.visible: Tensor | None = None
        """[B, groups, past words]: what each group sees, besides the image before them. None until the first pass."""

    def stacked(self) -> Tensor:
        """[B, layers, 2, key-value heads, capacity, d], of the layers that hold any."""
        return joined([each.buffer.movedim(1, 0)[:, None] for each in self.layers if each.buffer is not None], dim=1)

    def fork(self) -> "KVCache":
        """A cache that goes on from the same past. Forks share their buffers, so use one at a time."""
        other = copy(self)
        other.layers = [copy(layer) for layer in self.layers]
        return other

    def follow(self, parents: Tensor) -> None:
        """Give each group the past of its parent group, [B, groups]."""
        assert self.visible is not None
        self.visible = self.visible.take_along_dim(parents[:, :, None], dim=1)

    def take_in(self, other: "KVCache") -> None:
        """Add its samples. The shorter pasts are filled up with positions that nothing sees."""
        assert self.visible is not None and other.visible is not None
        width = max(self.visible.shape[2], other.visible.shape[2])
        self.visible = torch.cat([F.pad(each.visible, (0, width - each.visible.shape[2])) for each in (self, other)])  # type: ignore[arg-type, union-attr]
        for layer, more in zip(self.layers, other.layers, strict=True):
            if layer.buffer is not None:
                layer.take_in(more)

    def select(self, samples: Tensor) -> None:
        """Keep only these samples."""
        assert self.visible is not None
        self.visible = self.visible[samples]
        for layer in self.layers:
            if layer.buffer is not None:
                layer.select(samples)
