"""The matrix product behind every projection.

PyTorch gives fp32 products on a CPU to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which PyTorch also
ships, is about twice as fast there. `torch.backends.mkldnn.enabled = False` turns it off.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Called like `F.linear`."""

_HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_LEAST_WEIGHTS = 1 << 17
"""On smaller matrices, preparing a oneDNN call costs what it would save."""


def _autocasts(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def product_dtype(x: Tensor) -> torch.dtype:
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
    run = _OneDNN.apply if torch.is_grad_enabled() else _onednn
    return run(rows, weight, bias).unflatten(0, x.shape[:-1])


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not _HAS_AVX512 or torch.compiler.is_compiling() or torch.jit.is_tracing() or not torch.backends.mkldnn.enabled:
        return False
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and x.dim() > 1 and x.numel() > 0 and weight.numel() >= _LEAST_WEIGHTS


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDNN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted, gradient = ctx.needs_input_grad, gradient.contiguous()
        return (
            linear(gradient, weight.T) if wanted[0] else None,
            linear(gradient.T, x.T) if wanted[1] else None,
            gradient.sum(dim=0) if wanted[2] else None,
        )
