"""Products in 8-bit integers on a CPU, by oneDNN's operator. Each output and each token has a scale of its own, so a
row's result does not depend on its batch."""

import functools
from contextlib import suppress

import torch
from torch import Tensor

from uniperceiver.moe.matmul import full_precision, onednn_linear

_MIXED = 32
"""Neighbouring inputs that are mixed by an orthogonal matrix, which spreads an outlier over all of them."""
_FEW_BLOCKS = 2048
_ROWS_AT_ONCE = 256
"""Of a weight, so that rounding it stays in the processor's cache."""


class Int8:
    """A weight [out, in], rounded and packed. It is called like its layer, without gradients, and gives fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.mixer, self.zeros = _hadamard(weight.shape[1]), torch.zeros(1, dtype=torch.long)
        self.bias = None if bias is None else bias.detach().float()
        parts = [self._round(part, _weight_limit()) for part in weight.detach().split(_ROWS_AT_ONCE)]
        self.scales = torch.cat([largest for _, largest in parts])[:, 0].clamp_(min=1e-30) / (_weight_limit() * 127)
        rounded = torch.cat([(each.sub_(128) * (largest > 0)).to(torch.int8) for each, largest in parts])
        self.packed = torch.ops.onednn.qlinear_prepack(rounded, None)

    def __call__(self, x: Tensor, rows: slice | None = None) -> Tensor:
        """[..., in] to [..., out], or to the output `rows`. The layout cannot be sliced, so all are computed."""
        rounded, largest = self._round(x, 127)
        y = _product(rounded.to(torch.uint8), self.packed, self.scales, self.zeros)
        y = y.mul_(largest) if self.bias is None else torch.addcmul(self.bias, y, largest, out=y)
        return y if rows is None else y[..., rows]

    def _round(self, x: Tensor, limit: int) -> tuple[Tensor, Tensor]:
        """Whole numbers [..., in] within `limit` of 128, and the size [..., 1] that each row has at the limit."""
        blocks = x.float().reshape(-1, self.mixer.shape[0])
        is_long = blocks.shape[0] > _FEW_BLOCKS  # Then the passes over memory count, and else the number of calls.
        with full_precision(x.device):
            mixed = (onednn_linear if is_long else torch.mm)(blocks, self.mixer).view(x.shape)
        # Where this is 0, so is the product, whatever the numbers are.
        largest = mixed.amax(-1, True).maximum(-mixed.amin(-1, True)) if is_long else mixed.abs().amax(-1, True)
        return mixed.mul_(largest.reciprocal().mul_(limit)).add_(128.5).to(torch.int16), largest


def has_int8() -> bool:
    """Whether this build of PyTorch has the operator, and it gives right results on this CPU."""
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.onednn, "qlinear_prepack") and _weight_limit() > 0


def _product(x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """x is unsigned, with its zero at 128: on signed inputs oneDNN may fall back to a kernel that takes minutes."""
    if not x.numel():
        return scales.new_empty(*x.shape[:-1], len(scales))
    return torch.ops.onednn.qlinear_pointwise.default(
        x, 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


@functools.cache
def _hadamard(width: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < _MIXED and width % (2 * len(matrix)) == 0:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, matrix)
    return matrix


@functools.cache
def _weight_limit() -> int:
    """Without VNNI, pairs of products are added in 16 bits, which holds only smaller weights."""
    largest, zeros = torch.full((64, 64), 255, dtype=torch.uint8), torch.zeros(1, dtype=torch.long)
    with suppress(RuntimeError):  # oneDNN has no kernel for this CPU.
        for limit in (127, 63):
            packed = torch.ops.onednn.qlinear_prepack(torch.full((64, 64), limit, dtype=torch.int8), None)
            if (_product(largest, packed, torch.ones(64), zeros) == 64 * 127 * limit).all():
                return limit
    return 0
