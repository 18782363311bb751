"""Products in 8-bit integers on a CPU, by oneDNN's operator. Each output and each token has a scale of its own."""

import copy
import functools
from contextlib import suppress

import torch
from torch import Tensor

from uniperceiver.moe.matmul import full_precision, onednn_linear

_MIXED = 32
"""Neighbouring inputs that are mixed by an orthogonal matrix, which spreads an outlier over all of them."""
_FINE_LIMIT, _FINE_ZERO = 127 * 256, torch.tensor(128 * 256 + 128.5, device="cpu")
"""Each of the two bytes, the low one first, has its zero at 128."""
_FEW_BLOCKS = 2048
_ROWS_AT_ONCE = 256
"""Of a weight, so that rounding it stays in the processor's cache."""


class Int8:
    """A weight [out, in], rounded and packed. It is called like its layer, without gradients, and gives fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.mixer, self.zeros = _hadamard(weight.shape[1]), torch.zeros(1, dtype=torch.long)
        self.bias = bias = None if bias is None else bias.detach().float()
        self.is_fine = False
        # Without VNNI, oneDNN repacks int8 weights in every call. On few rows, FBGEMM's fp16 ones are then faster.
        self._halves = None
        if _weight_limit() < 127 and "fbgemm" in torch.backends.quantized.supported_engines:
            self._halves = functools.cache(lambda: torch.ops.quantized.linear_prepack_fp16(weight.float(), bias))
        rounded, self.scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
        for at in range(0, len(weight), _ROWS_AT_ONCE):
            mixed, largest = self._mixed(weight.detach()[at : at + _ROWS_AT_ONCE])
            steps = largest.clamp_(min=1e-30).div_(_weight_limit())
            rounded[at : at + _ROWS_AT_ONCE], self.scales[at : at + _ROWS_AT_ONCE] = (
                mixed.div_(steps).round_(),
                steps[:, 0],
            )
        self.packed = torch.ops.onednn.qlinear_prepack(rounded, None)

    def fine(self) -> "Int8":
        """The same weights, for inputs in two bytes. On few rows that costs little: reading the weights bounds it.

        With one byte, the least change to an input changes how later ones round, and so at times which token wins.
        A CPU without VNNI uses the weights in fp16 instead.
        """
        other = copy.copy(self)
        other.is_fine = True
        return other

    def __call__(self, x: Tensor, rows: slice | None = None) -> Tensor:
        """[..., in] to [..., out], or to the output `rows`. The layout cannot be sliced, so all are computed."""
        if self.is_fine and self._halves is not None and x.numel():
            y = torch.ops.quantized.linear_dynamic_fp16.default(x.float(), self._halves())
            return y if rows is None else y[..., rows]
        mixed, largest = self._mixed(x)  # Where the largest is 0, so is the product, whatever a row is rounded to.
        if self.is_fine:
            whole = torch.addcdiv(_FINE_ZERO, mixed, largest, value=_FINE_LIMIT).int()
            both = whole.view(torch.uint8).as_strided((2, *x.shape), (1, *[4 * step for step in whole.stride()]))
            low, high = _product(both.contiguous(), _FINE_LIMIT, self.packed, self.scales, self.zeros).unbind()
            y = low.add(high, alpha=256)
        else:
            whole = mixed.mul_(127 / largest).add_(128.5).to(torch.int16)
            y = _product(whole.to(torch.uint8), 127, self.packed, self.scales, self.zeros)
        y = y.mul_(largest) if self.bias is None else torch.addcmul(self.bias, y, largest, out=y)
        return y if rows is None else y[..., rows]

    def _mixed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[..., in], and the largest size in each row, [..., 1]."""
        blocks = x.float().reshape(-1, self.mixer.shape[0])
        with full_precision(x.device):
            if blocks.shape[0] <= _FEW_BLOCKS:  # Then the number of calls counts, and else the passes over memory.
                mixed = blocks.mm(self.mixer).view_as(x)
                return mixed, mixed.abs().amax(-1, True)
            mixed = onednn_linear(blocks, self.mixer).view_as(x)
        return mixed, mixed.amax(-1, True).maximum(-mixed.amin(-1, True))


def has_int8() -> bool:
    """Whether this build of PyTorch has the operator, and it gives right results on this CPU."""
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.onednn, "qlinear_prepack") and _weight_limit() > 0


def _product(x: Tensor, limit: int, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """x is unsigned, with its zero at 128: on signed inputs oneDNN may fall back to a kernel that takes minutes."""
    if not x.numel():
        return scales.new_empty(*x.shape[:-1], len(scales))
    return torch.ops.onednn.qlinear_pointwise.default(
        x, 1 / limit, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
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
            if (_product(largest, 1, packed, torch.ones(64), zeros) == 64 * 127 * limit).all():
                return limit
    return 0
