"""Integer products for the blocks' projections, with no calibration data.

Weights have a scale per output, and activations one per token, found at run time. So a token with huge activations
costs the others no precision, and no result depends on the rest of its batch.
"""

from typing import Any

import torch
from torch import Tensor, nn

from uniperceiver.moe import Dense, FusedExperts

WEIGHT_LIMIT = 64
"""Without VNNI, x86 adds pairs of products in 16 bits, which hold 2 * 255 * 64 but would saturate at 127."""
_INPUT_LIMIT, _INPUT_ZERO = 127, 128


def use_int8(blocks: nn.Module) -> None:
    """Make every projection of `blocks` multiply integers. Run a pass once before tracing it."""
    product = _Product()
    for module in blocks.modules():
        if isinstance(module, Dense | FusedExperts):
            module.product = product


class _Product:
    def __init__(self) -> None:
        self._rounded: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # By address, since some rows of a weight are a new tensor each time. A trace then meets only the integers.
        key = weight.data_ptr(), int(weight.shape[0])
        if key not in self._rounded:
            scales = weight.detach().abs().amax(dim=1).clamp(min=1e-20) / WEIGHT_LIMIT
            self._rounded[key] = (weight.detach().T / scales).round().to(torch.int8).contiguous(), scales
        integers, scales = self._rounded[key]
        steps = torch.maximum(x.amax(dim=-1, keepdim=True), -x.amin(dim=-1, keepdim=True)) / _INPUT_LIMIT + 1e-20
        y = _IntegerProduct.apply(x / steps, integers) * scales * steps
        return y if bias is None else y + bias


class _IntegerProduct(torch.autograd.Function):
    """Rounds x [..., in] and multiplies it by integers [in, out]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, integers: Tensor) -> Tensor:
        return x.round() @ integers.float()

    @staticmethod
    def symbolic(graph: Any, x: Any, integers: Any) -> Any:
        one = graph.op("Constant", value_t=torch.tensor(1.0))
        zero = graph.op("Constant", value_t=torch.tensor(_INPUT_ZERO, dtype=torch.uint8))
        sums = graph.op("MatMulInteger", graph.op("QuantizeLinear", x, one, zero), integers, zero)
        return graph.op("Cast", sums, to_i=torch.onnx.TensorProtoDataType.FLOAT)
