"""A linear layer in 8-bit integers on a CPU. Each output and each token has a scale of its own."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uniperceiver.kernels.library import kernels

_TANH = (8 / torch.pi) ** 0.5
_SIGMOIDS = {
    None: (0, 0),
    "silu": (1, 0),
    "quick_gelu": (1.702, 0),
    "relu": (1e30, 0),
    "gelu_new": (_TANH, _TANH * 0.044715),
    "gelu": (_TANH, _TANH * 0.044715),
}
"""(a, b) of x * sigmoid(a x + b x^3). For `gelu` that is off by under 5e-4, far less than rounding to int8."""


class Before(NamedTuple):
    """What an input goes through first, in this order. It is done row by row with the rounding, which is faster."""

    activation: str | None = None
    gated: bool = False
    norm: nn.Module | None = None
    """A `LayerNorm` or an `RMSNorm`."""


NOTHING = Before()


class Int8:
    """A weight [out, in], rounded and packed. It is called like its layer, without gradients, and gives fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        found = kernels()
        assert found is not None and weight.is_cpu
        self.kernels, self.shape, self.is_fine = found, tuple(weight.shape), False
        self.packed = torch.empty(found.packed_size(*self.shape), dtype=torch.uint8, device="cpu")
        is_bf16 = weight.dtype == torch.bfloat16
        weight = weight.contiguous() if is_bf16 else weight.float().contiguous()
        found.call("pack", "6q", *self.shape, is_bf16, weight, _floats(bias), self.packed)

    def fine(self) -> "Int8":
        """The same weights, for inputs in two bytes. On few rows that costs little: reading the weights bounds it.

        With one byte, the least change to an input changes how later ones round, and so at times which token wins.
        """
        other = copy.copy(self)
        other.is_fine = True
        return other

    def __call__(self, x: Tensor, rows: slice | None = None) -> Tensor:
        """[..., in] to [..., out], or to the output `rows`. The layout cannot be sliced, so all are computed."""
        return self.apply(x) if rows is None else self.apply(x)[..., rows]

    def apply(
        self,
        x: Tensor,
        before: Before = NOTHING,
        residual: Tensor | None = None,
        a: Tensor | None = None,
        b: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Plus `residual` [..., out] and the update B A, in fp32. `mask` is that of `Unmerged`."""
        (outputs, inputs), (*leading, width), norm = self.shape, x.shape, before.norm
        if not x.is_cpu or width != inputs * (1 + before.gated):
            raise RuntimeError(f"An int8 layer of width {inputs} was given {list(x.shape)} on {x.device}.")
        x, count, rank = x.float().contiguous(), x.numel() // width, 0 if a is None else a.shape[0]
        y = x.new_empty(*leading, outputs)
        assert residual is None or residual.shape == y.shape
        scaling: Any = (None, None, 0) if norm is None else (norm.weight, getattr(norm, "bias", None), norm.eps)
        self.kernels.call(
            "linear",
            "8q2d3qd5q",
            *(count, outputs, inputs, 1 + self.is_fine, self.packed, x, _floats(residual), y),
            *(*_SIGMOIDS[before.activation], before.gated),
            *(_floats(scaling[0]), _floats(scaling[1]), scaling[2]),
            *(rank, mask is not None and count // mask.shape[0], _floats(a), None if b is None else _floats(b.T), mask),
        )
        return y


def has_int8() -> bool:
    return kernels() is not None


def _floats(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float().contiguous()
