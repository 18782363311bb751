"""The feed-forward sub-layer: of dense blocks, of merged experts, and as a token expert. F is its inner width."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from uniperceiver.errors import InputError, suggest
from uniperceiver.moe.fused import Choice, Projection

Activation = Literal["gelu", "gelu_new", "quick_gelu", "relu", "silu"]
"""Named as in transformers: `gelu` is exact, and `gelu_new` is the tanh approximation."""

Step = Callable[[Tensor], Tensor]


def activate(x: Tensor, activation: Activation, *, inplace: bool = False) -> Tensor:
    """Overwriting x spares a CPU the fresh pages of a second large tensor."""
    if activation == "relu":
        return F.relu(x, inplace=inplace)
    if activation == "silu":
        return F.silu(x, inplace=inplace)
    if activation == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    gelu = torch.ops.aten.gelu_ if inplace and not torch.jit.is_tracing() else F.gelu
    return gelu(x, approximate="tanh" if activation == "gelu_new" else "none")


class MLP(nn.Module):
    """up, activation, dropout, norm, down, dropout.

    Args:
        gated: `up` gives 2F values, u then v, and the activation is act(u) * v: GeGLU with `gelu`, SwiGLU with `silu`.
        norm: a norm over F before `down` (sub-LN).
    """

    def __init__(
        self,
        up: Projection,
        down: Projection,
        activation: Activation = "gelu",
        *,
        gated: bool = False,
        norm: nn.Module | None = None,
        activation_dropout: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if activation not in get_args(Activation):
            raise InputError(f"Unknown activation {activation!r}. {suggest(activation, get_args(Activation))}")
        self.up, self.norm, self.down = up, norm, down
        self.activation, self.gated = activation, gated
        self.activation_dropout, self.dropout = activation_dropout, dropout
        self.recompute_activation = False
        """Whether the input of `down` is freed after use, and computed again for its backward pass."""

    def forward(self, x: Tensor, up: Choice = None, down: Choice = None) -> Tensor:
        """[..., in] to [..., out]."""
        return self.through(x, partial(self.up, choice=up), self.norm, partial(self.down, choice=down))

    def through(self, x: Tensor, up: Step, norm: Step | None, down: Step) -> Tensor:
        """The same steps on other weights, such as those of many experts at once."""

        def inner(hidden: Tensor) -> Tensor:
            if self.gated:
                hidden, gate = hidden.chunk(2, dim=-1)
                hidden = activate(hidden, self.activation) * gate
            else:
                inplace = not torch.is_grad_enabled() and not _is_hooked(self.up)
                hidden = activate(hidden, self.activation, inplace=inplace)
            hidden = F.dropout(hidden, self.activation_dropout) if self.training else hidden
            return hidden if norm is None else norm(hidden)

        hidden = up(x)
        frees = self.recompute_activation and hidden.requires_grad and hidden.numel() > 0
        output = _without_keeping(inner, hidden, down) if frees else down(inner(hidden))
        return F.dropout(output, self.dropout) if self.training else output


def _is_hooked(module: nn.Module) -> bool:
    """Whether a forward hook may have kept the module's output. PyTorch has no public way to ask."""
    return bool(module._forward_hooks or nn.modules.module._global_forward_hooks)


class _Saved(torch.autograd.Function):
    """Saves its input, so that inside a checkpoint its node can be asked for a recomputed copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _without_keeping(inner: Step, x: Tensor, outer: Step) -> Tensor:
    """outer(inner(x)). A checkpoint around both would repeat `outer`'s product, and its communication."""
    hidden = checkpoint(lambda x: _Saved.apply(inner(x)), x, use_reentrant=False)
    node, address = hidden.grad_fn, hidden.untyped_storage().data_ptr()

    def pack(saved: Tensor) -> Any:
        is_hidden = saved.untyped_storage().data_ptr() == address
        return (saved.shape, saved.stride(), saved.storage_offset()) if is_hidden else saved.detach()

    def unpack(packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else node.saved_tensors[0].as_strided(*packed)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return outer(hidden)
