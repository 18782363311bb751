"""Integer products for the blocks' projections, with no calibration data.

Weights have a scale per output, and activations one per token, found at run time. So a token with huge activations
costs the others no precision, and no result depends on the rest of its batch.
"""

import torch
from torch import Tensor, nn

from uniperceiver.moe import Dense, FusedExperts

WEIGHT_LIMIT = 64
"""Without VNNI, x86 adds pairs of products in 16 bits, which hold 2 * 255 * 64 but would saturate at 127."""
_INPUT_LIMIT, _INPUT_ZERO = 127, 128


def use_int8(blocks: nn.Module) -> None:
    """Make every projection of `blocks`, which have no gates left, multiply integers.

    A weight becomes integers, and its bias [out, 2] also holds their scales. So choosing an expert, or some of its
    rows, works as before.
    """
    for module in [each for each in blocks.modules() if isinstance(each, Dense | FusedExperts)]:
        module.matmul = _product
        for linear in (each for each in module.modules() if isinstance(each, nn.Linear)):
            weight = linear.weight.detach()
            scales = weight.abs().amax(dim=1).clamp(min=1e-20) / WEIGHT_LIMIT
            bias = torch.zeros_like(scales) if linear.bias is None else linear.bias.detach()
            linear.weight = nn.Parameter((weight / scales[:, None]).round().to(torch.int8), requires_grad=False)
            linear.bias = nn.Parameter(torch.stack([scales, bias], dim=1), requires_grad=False)


def _product(x: Tensor, integers: Tensor, scales_and_bias: Tensor | None) -> Tensor:
    assert scales_and_bias is not None
    steps = x.abs().amax(dim=-1, keepdim=True) / _INPUT_LIMIT + 1e-20
    return integer_product(x / steps, integers.T) * scales_and_bias[:, 0] * steps + scales_and_bias[:, 1]


@torch.library.custom_op("uniperceiver::integer_product", mutates_args=())
def integer_product(x: Tensor, integers: Tensor) -> Tensor:
    """Rounds x [..., in] and multiplies it by integers [in, out]."""
    return x.round() @ integers.float()


integer_product.register_fake(lambda x, integers: x.new_empty(*x.shape[:-1], integers.shape[1]))


def integer_product_in_onnx(x, integers):  # type: ignore[no-untyped-def]
    from onnx_ir import DataType, tensor
    from onnxscript import opset20 as op

    zero = op.Constant(value=tensor(_INPUT_ZERO, DataType.UINT8))
    sums = op.MatMulInteger(op.QuantizeLinear(x, op.Constant(value_float=1.0), zero), integers, zero)
    return op.Cast(sums, to=DataType.FLOAT)
