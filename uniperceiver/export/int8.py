"""Integer products for the blocks' projections and the word table, with no calibration data.

Weights have a scale per output, and activations one per token, found at run time. So a token with huge activations
costs the others no precision, and no result depends on the rest of its batch.
"""

import torch
from torch import Tensor, nn

from uniperceiver.moe import Dense, FusedExperts

WEIGHT_LIMIT = 64
"""Without VNNI, x86 adds pairs of products in 16 bits, which hold 2 * 255 * 64 but would saturate at 127."""
_INPUT_LIMIT = 127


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


def int8_scorer(table: Tensor) -> Dense:
    """From features [n, D] to their products with a word table [V, D]. A small model reads half its bytes there."""
    scorer = Dense(table.shape[1], len(table), bias=False)
    scorer.weight = nn.Parameter(table.detach())
    use_int8(scorer)
    return scorer


def _product(x: Tensor, integers: Tensor, scales_and_bias: Tensor | None) -> Tensor:
    assert scales_and_bias is not None
    steps = x.abs().amax(dim=-1, keepdim=True) / _INPUT_LIMIT + 1e-20
    return integer_product(x / steps, integers.T) * scales_and_bias[:, 0] * steps + scales_and_bias[:, 1]


@torch.library.custom_op("uniperceiver::integer_product", mutates_args=())
def integer_product(x: Tensor, integers: Tensor) -> Tensor:
    """Rounds x [..., in] and multiplies it by integers [in, out]."""
    return x.round() @ integers.float()


integer_product.register_fake(lambda x, integers: x.new_empty(*x.shape[:-1], integers.shape[1]))
