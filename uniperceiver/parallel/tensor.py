"""Tensor parallelism on an x by y grid. S rows, width H, inner width F.

Every rank of the grid has the whole residual stream. Attention is split by heads. An MLP takes the [S/x, H/y] block
of its input through `up` to [S/y, F/x] and through `down` to [S/x, H/y], and the blocks are gathered again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver import comm
from uniperceiver.layers.block import Branch
from uniperceiver.moe import MLP
from uniperceiver.moe.fused import Choice
from uniperceiver.moe.matmul import full_precision, linear, matmul_dtype


def split_branch(branch: Branch, x: comm.Group, y: comm.Group, grid: comm.Group, overlap: bool) -> None:
    """Make a branch compute with the parts of its weights that `holding` gives to this rank."""
    branch.heads, branch.kv_heads = branch.heads // comm.size(grid), branch.kv_heads // comm.size(grid)
    branch.out.matmul = lambda x, weight, bias: _plus(comm.all_reduce(linear(x, weight), grid), bias)
    if isinstance(mlp := branch.mlp, MLP):
        mlp.up.matmul = _GridMatmul(x, y, overlap, after_activation=False)
        mlp.down.matmul = _GridMatmul(y, x, overlap, after_activation=True)
        mlp.forward = partial(_on_own_block, mlp.forward, x, y)  # type: ignore[method-assign]
        if isinstance(mlp.norm, nn.LayerNorm):
            mlp.norm.forward = partial(_split_norm, mlp.norm, x)  # type: ignore[method-assign]
    elif mlp.reads_context:  # The summary is of values, and each rank has those of its own heads.
        mlp.register_forward_pre_hook(lambda _, given: (*given[:2], _gather_columns(given[2], grid)))


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.to(x.dtype)


def _gather_columns(x: Tensor, group: comm.Group) -> Tensor:
    return comm.all_gather(x[None], group).movedim(0, -2).flatten(-2)


def _on_own_block(
    forward: Callable[..., Tensor], x: comm.Group, y: comm.Group, states: Tensor, *choices: Choice
) -> Tensor:
    rows, across, along = states.flatten(0, -2), comm.size(x), comm.size(y)
    padded = F.pad(rows, (0, 0, 0, -max(len(rows), 1) % (across * along) + (len(rows) == 0)))
    block = padded.chunk(across)[comm.rank(x)].chunk(along, dim=1)[comm.rank(y)].clone()
    output = _gather_columns(comm.all_gather(forward(block, *choices), x), y)
    return output[: len(rows)].view(states.shape)


def _split_norm(norm: nn.LayerNorm, group: comm.Group, x: Tensor) -> Tensor:
    """A LayerNorm whose columns are spread over a group."""

    def mean(values: Tensor) -> Tensor:
        return comm.all_reduce(values.mean(dim=1, keepdim=True), group) / comm.size(group)

    centred = x.float() - mean(x.float())
    return (centred * (mean(centred.square()) + norm.eps).rsqrt() * norm.weight + norm.bias).to(x.dtype)


@dataclass(frozen=True)
class _GridMatmul:
    """Gather the rows over one group, multiply, and sum and scatter them over the other. The bias comes last."""

    gather: comm.Group
    scatter: comm.Group
    overlap: bool
    after_activation: bool
    """Then the rows that are gathered are the wider ones, and that is the step to overlap."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = matmul_dtype(x)
        with full_precision(x.device):
            return _plus(_GridFunction.apply(x.to(dtype).contiguous(), weight.to(dtype), self), bias)


class _GridFunction(torch.autograd.Function):
    """It saves only this rank's rows of the input, and gathers them again for the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, how: _GridMatmul) -> Tensor:
        ctx.how = how
        ctx.save_for_backward(x, weight)
        if how.overlap and how.gather is not None and (how.after_activation or how.scatter is None):
            return comm.reduce_scatter(_gather_and_multiply(x, weight, how.gather, overlap=True)[1], how.scatter)
        rows = comm.all_gather(x, how.gather)
        if how.overlap and how.scatter is not None:
            return _multiply_while_scattering(rows, weight, how.scatter)
        return comm.reduce_scatter(linear(rows, weight), how.scatter)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), how = ctx.saved_tensors, ctx.how
        rows = _start(dist.all_gather_single, x, len(x) * comm.size(how.gather), how.gather)
        gradient, summands = _gather_and_multiply(gradient.contiguous(), weight.T, how.scatter, how.overlap)
        for_x, gathered = _start(dist.reduce_scatter_single, summands, len(x), how.gather), rows()
        for_weight = linear(gradient.T, gathered.T) if ctx.needs_input_grad[1] else None
        return for_x(), for_weight, None


def _start(collective: Callable[..., Any], x: Tensor, rows: int, group: comm.Group) -> Callable[[], Tensor]:
    """Begin a collective, and return what waits for its result."""
    if group is None:
        return lambda: x
    result = x.new_empty(rows, x.shape[1])
    work = collective(result, x, group=group, async_op=True)
    return lambda: (work.wait(), result)[1]


def _gather_and_multiply(x: Tensor, weight: Tensor, group: comm.Group, overlap: bool) -> tuple[Tensor, Tensor]:
    """All ranks' rows and their product. With `overlap`, each rank's are multiplied as they arrive."""
    if not overlap or group is None:
        gathered = comm.all_gather(x, group)
        return gathered, linear(gathered, weight)
    parts = [x if rank == comm.rank(group) else torch.empty_like(x) for rank in range(comm.size(group))]
    works: list[Any] = [
        dist.broadcast(part, group=group, group_src=rank, async_op=True) for rank, part in enumerate(parts)
    ]
    products = [(work.wait(), linear(part, weight))[1] for work, part in zip(works, parts, strict=True)]
    return torch.cat(parts), torch.cat(products)


def _multiply_while_scattering(x: Tensor, weight: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Each rank's share of the rows is on its way to that rank while the next is multiplied."""
    products = []
    works: list[Any] = []
    for rank, rows in enumerate(x.chunk(comm.size(group))):
        products.append(linear(rows, weight))
        works.append(dist.reduce(products[-1], group=group, group_dst=rank, async_op=True))
    for work in works:
        work.wait()
    return products[comm.rank(group)]
