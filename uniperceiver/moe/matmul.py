"""The matrix product behind every projection.

PyTorch gives fp32 products on a CPU to MKL. oneDNN, which it also ships, is faster in two cases: with few rows, as in
decoding, and on AMD processors, where MKL runs its generic code and leaves AVX-512 unused. With few rows it gains again
from weights that are packed ahead. `torch.backends.mkldnn.enabled = False` turns all of this off.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Called like `F.linear`."""

_INSTRUCTIONS = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else ""
_IS_AMD = bool(torch.cpu.get_capabilities().get("sse4a"))
"""Only AMD's processors have SSE4a."""
_FEW_ROWS = 32
_STREAMED_ROWS = 0 if _IS_AMD else 2
"""Up to as many, MKL on Intel multiplies as fast as it can read the weight."""
_MOST_SWAPPED = math.inf if _IS_AMD else 8192
"""Outputs. With as many as a vocabulary has, swapping the operands is slower on Intel."""
_MANY_ROWS = 1024
"""With more, MKL's repacking of the weight no longer counts."""
_CACHED_WEIGHTS = 1 << 20
"""Up to as many stay in the processor's cache, where their layout matters little."""
_LEAST_WEIGHTS = 1 << 17
"""On smaller matrices, preparing a oneDNN call costs what it would save."""


def _autocasts(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The precision in which a product with x is computed here."""
    return torch.get_autocast_dtype(x.device.type) if _autocasts(x.device) else x.dtype


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Turns autocast off for a while."""
    return torch.autocast(device.type, enabled=False) if _autocasts(device) else nullcontext()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[..., in] to [..., out]."""
    if not _suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    decodes = _STREAMED_ROWS < len(rows) <= _FEW_ROWS and not torch.is_grad_enabled()
    if decodes and len(weight) <= _MOST_SWAPPED:
        # oneDNN repacks its second operand in every call, so that is the place for the small one.
        # A third axis keeps the copy from PyTorch's routine for transposes, which is slow on narrow ones.
        output = _onednn(weight, rows.contiguous()).T[None].contiguous()[0]
        output = output if bias is None else output.add_(bias)
    elif decodes or _beats_mkl(rows, weight):
        output = Product.apply(rows, weight, bias, None) if torch.is_grad_enabled() else _onednn(rows, weight, bias)
    else:
        return F.linear(x, weight, bias)
    return output.unflatten(0, x.shape[:-1])


def is_eager() -> bool:
    """Whether operations simply run. Tracing and the transforms of `torch.func` need PyTorch's ordinary ones."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())


def uses_onednn(like: Tensor) -> bool:
    """Whether products on this tensor's device and in its precision may go to oneDNN, here and now."""
    if not is_eager():
        return False
    available = _INSTRUCTIONS.startswith("AVX") and bool(torch.backends.mkldnn.enabled)
    return available and like.is_cpu and like.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return uses_onednn(x) and x.dtype == weight.dtype and x.dim() > 1 and x.numel() > 0 and is_large(weight)


def _beats_mkl(rows: Tensor, weight: Tensor) -> bool:
    if not (_IS_AMD and _suits_onednn(rows, weight)):
        return False
    if _INSTRUCTIONS == "AVX512":
        return True
    # With AVX2 the lead is small. Copying the rows loses it, and so does a large weight that is transposed.
    suits = weight.numel() <= _CACHED_WEIGHTS or (weight.is_contiguous() and len(rows) <= _MANY_ROWS)
    return suits and rows.is_contiguous()


def is_large(weight: Tensor) -> bool:
    return weight.numel() >= _LEAST_WEIGHTS


class Packed:
    """A weight [out, in] laid out ahead as oneDNN reads it, which `linear` would do anew in each call. No gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _FEW_ROWS // 2)
        self.bias = None if bias is None else bias.detach()

    def __call__(self, x: Tensor, rows: slice | None = None) -> Tensor:
        """[..., in] to [..., out], or to the output `rows`. The layout cannot be sliced, so all are computed."""
        if x.numel():
            output = _onednn(x.contiguous(), self.weight, self.bias)
        else:
            output = x.new_empty(*x.shape[:-1], self.weight.shape[0])
        return output if rows is None else output[..., rows]

    def __reduce__(self) -> tuple[Any, ...]:
        """oneDNN's own tensors cannot be copied or pickled."""
        return Packed, (self.weight.to_dense(), self.bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class Product(torch.autograd.Function):
    """`linear` on rows [n, in], with its gradients. The weight's is written into what `empty` makes for its shape."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, empty: Callable[[torch.Size], Tensor] | None
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.empty = empty
        return _onednn(x, weight, bias) if _beats_mkl(x, weight) else F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted, gradient = ctx.needs_input_grad, gradient.contiguous()
        if not wanted[1]:
            for_weight = None
        elif ctx.empty is None:
            for_weight = linear(gradient.T, x.T)
        elif _beats_mkl(gradient.T, x.T):
            for_weight = ctx.empty(weight.shape).copy_(linear(gradient.T, x.T))
        else:
            for_weight = ctx.empty(weight.shape).addmm_(gradient.T, x, beta=0)
        for_bias = gradient.sum(dim=0) if wanted[2] else None
        return linear(gradient, weight.T) if wanted[0] else None, for_weight, for_bias, None
