"""Memory that a CPU's largest gradients use again in each step.

A GPU's allocator keeps what is freed. A CPU's hands large blocks back to the system, which then maps and clears them
page by page in the next backward pass. Token experts and a word table have many such pages for little arithmetic.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.moe.matmul import Product, is_eager, is_large, linear, matmul_dtype


class GradientMemory:
    """Holds up to `count` gradients of one weight, until a pass that does not train it."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self._free: list[Tensor | None] = [None] * count

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Called like `F.linear`."""
        # A gradient that is added to an earlier one is freed at once, and the next expert's takes its place.
        if self._serves(weight) and weight.grad is None and x.dim() == 2 and matmul_dtype(x) == torch.float32:
            return Product.apply(x, weight, bias, self.empty)
        return linear(x, weight, bias)

    def embedding(self, ids: Tensor, table: Tensor) -> Tensor:
        """Called like `F.embedding`."""
        return _LookUp.apply(ids, table, self) if self._serves(table) else F.embedding(ids, table)

    def empty(self, shape: torch.Size) -> Tensor:
        """An fp32 tensor, whose memory comes back here when nothing refers to it any more."""
        if not self._free:
            return torch.empty(shape, dtype=torch.float32, device="cpu")
        kept = self._free.pop()
        if kept is None or kept.shape != shape:
            kept = torch.empty(shape, dtype=torch.float32, device="cpu")
        # The array lives exactly as long as any view of the tensor that is made from it.
        array = kept.numpy()
        weakref.finalize(array, self._free.append, kept)
        return torch.from_numpy(array)

    def _serves(self, weight: Tensor) -> bool:
        # Ranks that shard a gradient must be free to drop the whole one.
        if not (is_eager() and weight.is_cpu) or torch.distributed.is_initialized():
            return False
        if not (torch.is_grad_enabled() and weight.requires_grad):
            self._free = [None] * self.count
            return False
        return weight.is_leaf and weight.dtype == torch.float32 and is_large(weight)

    def __reduce__(self) -> tuple[Any, ...]:
        return GradientMemory, (self.count,)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, memory: GradientMemory) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.memory, ctx.shape = memory, table.shape
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        (ids,), total = ctx.saved_tensors, ctx.memory.empty(ctx.shape).zero_()
        return None, total.index_add_(0, ids.flatten(), gradient.reshape(-1, ctx.shape[1])), None
