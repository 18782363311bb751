"""ONNX for our own operator, and for those that the exporter spells in many nodes. Decoding pays for each node."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

import uniperceiver.export.int8  # noqa: F401  It registers our operator.

_INPUT_ZERO = 128


def translations() -> dict[Any, Callable[..., Any]]:
    """For `torch.onnx.export`, which takes parameters without annotations for tensors. Cut axes have fixed sizes."""
    from onnx_ir import DataType, tensor
    from onnxscript import opset23 as op

    def integer_product(x, integers):  # type: ignore[no-untyped-def]
        zero = op.Constant(value=tensor(_INPUT_ZERO, DataType.UINT8))
        sums = op.MatMulInteger(op.QuantizeLinear(x, op.Constant(value_float=1.0), zero), integers, zero)
        return op.Cast(sums, to=DataType.FLOAT)

    def part(x: Any, start: int, end: int, dim: int) -> Any:
        bounds: list[Any] = [op.Constant(value_ints=[each]) for each in (start, end, dim)]
        return op.Slice(x, *bounds)

    def split(x, sizes: Sequence[int], dim: int = 0):  # type: ignore[no-untyped-def]
        return [part(x, start, end, dim) for start, end in pairwise(accumulate(sizes, initial=0))]

    def split_evenly(x, size: int, dim: int = 0):  # type: ignore[no-untyped-def]
        return [part(x, start, start + size, dim) for start in range(0, x.shape[dim], size)]

    def roll(x, shifts: Sequence[int], dims: Sequence[int]):  # type: ignore[no-untyped-def]
        (shift,), (dim,) = shifts, dims
        return op.Concat(part(x, -shift, x.shape[dim], dim), part(x, 0, -shift, dim), axis=dim)

    return {
        torch.ops.uniperceiver.integer_product.default: integer_product,
        torch.ops.aten.split_with_sizes.default: split,
        torch.ops.aten.split.Tensor: split_evenly,
        torch.ops.aten.roll.default: roll,
    }
