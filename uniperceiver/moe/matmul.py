"""The matrix product behind every projection.

PyTorch gives fp32 products on a CPU to MKL. With few rows, as in decoding, oneDNN is faster on both Intel's and AMD's
processors, the more so on weights that are packed ahead. `torch.backends.mkldnn.enabled = False` turns that off.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Called like `F.linear`."""

HAS_BF16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
"""Whether the CPU multiplies in bf16. Emulating it is many times slower than fp32."""
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_FEW_ROWS = range(3, 33)
"""With fewer, MKL can multiply as fast as it reads the weight."""
_MOST_SWAPPED = 8192
"""Outputs. With as many as a vocabulary has, swapping the operands is slower."""
_LEAST_WEIGHTS = 1 << 17
"""On smaller matrices, preparing a oneDNN call costs what it would save."""


def reuse_freed_memory() -> None:
    """glibc hands freed memory back once it exceeds twice the largest block yet freed, up to 32 MB.

    Each layer of a tower would then fault its pages in anew, which can take as long as its products.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def _autocasts(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The precision in which a product with x is computed here."""
    return torch.get_autocast_dtype(x.device.type) if _autocasts(x.device) else x.dtype


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Turns autocast off for a while."""
    return torch.autocast(device.type, enabled=False) if _autocasts(device) else nullcontext()


def joined(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, also for tensors in fp16, which autocast to bf16 refuses."""
    with full_precision(tensors[0].device):
        return torch.cat(list(tensors), dim)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[..., in] to [..., out]."""
    if torch.is_grad_enabled() or not suits_onednn(weight) or x.dtype != weight.dtype:
        return F.linear(x, weight, bias)
    if x.shape[:-1].numel() not in _FEW_ROWS:
        return F.linear(x, weight, bias)
    if len(weight) > _MOST_SWAPPED:
        return onednn_linear(x, weight, bias)
    # oneDNN repacks its second operand in every call, so that is the place for the small one.
    # A third axis keeps the copy from PyTorch's routine for transposes, which is slow on narrow ones.
    output = onednn_linear(weight, x.flatten(0, -2)).T[None].contiguous().view(*x.shape[:-1], -1)
    return output if bias is None else output.add_(bias)


def uses_onednn(like: Tensor) -> bool:
    """Whether products on this tensor's device and in its precision may go to oneDNN, here and now."""
    # Tracing and the transforms of `torch.func` need PyTorch's ordinary operations.
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    available = _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled)
    return available and like.is_cpu and like.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def suits_onednn(weight: Tensor) -> bool:
    """Whether oneDNN may multiply by this weight, and would gain by it."""
    return uses_onednn(weight) and weight.numel() >= _LEAST_WEIGHTS


class Packed:
    """A weight [out, in] laid out ahead as oneDNN reads it, which `linear` would do anew in each call. No gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _FEW_ROWS.stop // 2)
        self.bias = None if bias is None else bias.detach()

    def __call__(self, x: Tensor, rows: slice | None = None) -> Tensor:
        """[..., in] to [..., out], or to the output `rows`. The layout cannot be sliced, so all are computed."""
        output = (
            onednn_linear(x, self.weight, self.bias) if x.numel() else x.new_empty(*x.shape[:-1], self.weight.shape[0])
        )
        return output if rows is None else output[..., rows]

    def __reduce__(self) -> tuple[Any, ...]:
        """oneDNN's own tensors cannot be copied or pickled."""
        return Packed, (self.weight.to_dense(), self.bias)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
