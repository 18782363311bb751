"""Getting a batch from a loader process to a GPU: pixels travel as bytes, and all tensors through pinned memory."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.segments import Batch, to_device


def pack_pixels(batch: Batch, format: ImageFormat) -> Batch:
    """Undo the normalisation, for a quarter of the size. Pixels that mixup or erasing took off the grid stay floats."""

    def pack(pixels: Tensor) -> Tensor:
        mean, std = _statistics(format, pixels.device)
        levels = pixels.mul(255 * std).add_(255 * mean).round_().clamp_(0, 255).to(torch.uint8)
        return levels if _normalized(levels, format).equal(pixels) else pixels

    return _with_pixels(batch, torch.float32, pack)


def unpack_pixels(batch: Batch, format: ImageFormat, device: torch.device) -> Batch:
    return _with_pixels(batch, torch.uint8, lambda levels: _normalized(to_device(levels, device), format))


def pinned(value: Any) -> Any:
    """A batch, or any part of one, with its tensors in pinned memory."""
    if isinstance(value, Tensor):
        return value.contiguous().pin_memory()
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(pinned, value))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: pinned(getattr(value, field.name)) for field in fields(value)})
    return value


def _with_pixels(batch: Batch, dtype: torch.dtype, change: Callable[[Tensor], Tensor]) -> Batch:
    def is_pixels(data: object) -> bool:
        return isinstance(data, Tensor) and data.dtype == dtype and data.dim() > 3

    inputs: Any = batch.inputs
    return replace(batch, inputs=tuple(replace(x, data=change(x.data)) if is_pixels(x.data) else x for x in inputs))


def _statistics(format: ImageFormat, device: torch.device) -> Tensor:
    """The mean and the deviation, [2, 3, 1, 1]."""
    return to_device(torch.tensor([format.mean, format.std]), device)[..., None, None]


def _normalized(levels: Tensor, format: ImageFormat) -> Tensor:
    mean, std = _statistics(format, levels.device)
    return levels.float().div_(255).sub_(mean).div_(std)
