"""One token-routed layer, forward and backward, against a dense MLP of equal FLOPs and against other libraries."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch
from timing import Contenders
from torch import Tensor, nn

from uniperceiver.moe import MLP, Dense, TokenMoE

TOKENS, WIDTH, INNER, TOP_K = 4096, 384, 1536, 2


def contenders(experts: int, device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    def step(layer: nn.Module, rows: int) -> Callable[[], None]:
        layer.to(device, dtype).train()
        gradient = torch.randn(1, rows, WIDTH, device=device, dtype=dtype)
        # New tokens in every call, since a layer that sees the same loads again could reuse their kernels.
        pool, starts = torch.randn(1, 2 * rows, WIDTH, device=device, dtype=dtype), iter(range(0, 10**9, 211))

        def run() -> None:
            start = next(starts) % rows
            output = layer(pool[:, start : start + rows].clone().requires_grad_())
            (output if isinstance(output, Tensor) else output[0]).backward(gradient)
            layer.zero_grad()

        return run

    layers: Contenders = {
        "ours": step(TokenMoE(WIDTH, INNER, experts, TOP_K), TOKENS),
        "peer": step(_plain_mlp(), TOKENS * TOP_K),
        "our_dense_mlp": step(MLP(Dense(WIDTH, INNER), Dense(INNER, WIDTH)), TOKENS * TOP_K),
        "mixtral": step(_mixtral(experts), TOKENS),
    }
    if find_spec("deepspeed") is None:
        print("DeepSpeed is not installed, so it is left out.", file=sys.stderr)
        return layers
    return layers | {"deepspeed": step(_deepspeed(experts), TOKENS)}


def _plain_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, INNER), nn.GELU(), nn.Linear(INNER, WIDTH))


def _mixtral(experts: int) -> nn.Module:
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    # Its experts are gated, so two thirds of the inner width are the same FLOPs.
    config = MixtralConfig(
        hidden_size=WIDTH,
        intermediate_size=INNER * 2 // 3,
        num_local_experts=experts,
        num_experts_per_tok=TOP_K,
        experts_implementation="grouped_mm",
    )
    block = MixtralSparseMoeBlock(config)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.02)
    return block


def _deepspeed(experts: int) -> nn.Module:
    from deepspeed.moe.layer import MoE

    return MoE(WIDTH, _plain_mlp(), experts, k=TOP_K, drop_tokens=False, top2_2nd_expert_sampling=False)
