"""The keys and values of pictures that pass the base weights alone, which are the same in every epoch."""

import hashlib
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.layers.attention import KVCache
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.segments import PAD, EncodedImage, Segment, States
from uniperceiver.training.precision import autocast

_BUDGET = 3e9
"""Bytes. The first pictures that fit are kept: every epoch is shuffled, so no others would be met more often."""


class PictureCache:
    def __init__(self, model: UniPerceiver, dtype: torch.dtype) -> None:
        self.model, self.dtype, self.room = model, dtype, _BUDGET
        self._kept: dict[bytes, Tensor] = {}

    def __call__(self, image: Segment) -> Segment:
        """A conversation's first segment as its keys and values, if its tiles are encoded and no task changes it."""
        is_frozen = image.route.task in self.model.config.experts.text_only and image.read is None
        if not (is_frozen and isinstance(image.data, States) and image.tokens is not None and len(image)):
            return image
        real = image.tokens != PAD
        rows = [self._keys_values(image[row : row + 1], max(int(real[row].sum()), 1)) for row in range(len(image))]
        padded = torch.cat([F.pad(each, (0, 0, 0, real.shape[1] - each.shape[4])) for each in rows])
        return Segment(EncodedImage(padded.new_empty(len(image), 0), padded), image.route, "causal", real)

    def _keys_values(self, image: Segment, length: int) -> Tensor:
        """[1, text layers, 2, key-value heads, length, d], for one row."""
        assert isinstance(image.data, States) and image.tokens is not None and image.tiles is not None
        image, encoder = replace(image, tokens=image.tokens[:, :length]), self.model.encoder
        parts = image.tokens, image.data.states[image.tiles]  # type: ignore[union-attr]
        key = hashlib.sha256(b"".join(each.numpy().tobytes() for each in parts)).digest()  # type: ignore[union-attr]
        if key in self._kept:
            return self._kept[key]
        cache = KVCache(self.model.config.depth, room=0)
        with torch.no_grad(), autocast(self.model.device, self.dtype):
            encoder.prefill([image.to(self.model.device)], encoder.gates([image.route]), cache)
        found = torch.stack([each.buffer for each in cache.layers if each.buffer is not None]).movedim(2, 0).cpu()
        if found.nbytes <= self.room:
            self._kept[key], self.room = found, self.room - found.nbytes
        return found
