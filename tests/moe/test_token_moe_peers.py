"""`TokenMoE` against other libraries' layers, with copied weights."""

import pytest
import torch
from test_token_moe import INNER, WIDTH, tokens
from torch import nn
from torch.testing import assert_close

from uniperceiver.moe import Capacity, TokenMoE


def compare(ours, theirs, x, weights):
    """`weights` pairs each of their parameters with the ones of ours that it is joined from."""
    for parameter, parts in weights:
        parameter.data = torch.cat([part.detach() for part in parts]).view(parameter.shape)
    found = []
    for call in (ours, theirs):
        given = x.clone().requires_grad_()
        y, loss = call(given)
        (y.square().sum() + loss).backward()
        found.append((y, loss, given.grad))
    assert_close(*found)
    for parameter, parts in weights:
        assert_close(torch.cat([part.grad for part in parts]).view(parameter.shape), parameter.grad)


def stacked_experts(layer, block):
    experts = layer.experts.values()
    return [
        (block.gate.weight, [layer.router.weight]),
        (block.experts.gate_up_proj, [expert.up.weight for expert in experts]),
        (block.experts.down_proj, [expert.down.weight for expert in experts]),
    ]


@pytest.mark.parametrize("top_k", [2, 3])
def test_mixtral(top_k):
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralSparseMoeBlock

    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_local_experts": 4, "num_experts_per_tok": top_k}
    block = MixtralSparseMoeBlock(MixtralConfig(**sizes, num_attention_heads=1, experts_implementation="eager"))
    layer = TokenMoE(WIDTH, INNER, 4, top_k, seed=0, activation="silu", gated=True, bias=False)
    compare(lambda x: (layer(x)[0], 0), lambda x: (block(x), 0), tokens(3, 10), stacked_experts(layer, block))


def test_qwen2_with_its_gated_shared_expert():
    from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeConfig, Qwen2MoeSparseMoeBlock

    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": INNER, "shared_expert_intermediate_size": 2 * INNER}
    choices = {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True, "experts_implementation": "eager"}
    block = Qwen2MoeSparseMoeBlock(Qwen2MoeConfig(**sizes, **choices))
    layer = TokenMoE(
        WIDTH, INNER, 4, seed=0, activation="silu", gated=True, bias=False, shared_experts=2, shared_gate=True
    )
    shared = block.shared_expert
    shared.gate_proj.weight.data, shared.up_proj.weight.data = layer.shared.up.weight.detach().chunk(2)
    weights = [
        *stacked_experts(layer, block),
        (shared.down_proj.weight, [layer.shared.down.weight]),
        (block.shared_expert_gate.weight, [layer.shared_gate.weight]),
    ]
    compare(lambda x: (layer(x)[0], 0), lambda x: (block(x), 0), tokens(3, 10), weights)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("factor", [0.25, 0.75, 1.0])
def test_deepspeed_top2_with_drops(factor, monkeypatch):
    """Install it with: DS_ACCELERATOR=cpu DS_BUILD_OPS=0 pip install --no-build-isolation deepspeed"""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    peer = pytest.importorskip("deepspeed.moe.layer")
    expert = nn.Sequential(nn.Linear(WIDTH, INNER), nn.GELU(), nn.Linear(INNER, WIDTH))
    block = peer.MoE(WIDTH, expert, num_experts=4, k=2, capacity_factor=factor, top2_2nd_expert_sampling=False)
    layer, x = TokenMoE(WIDTH, INNER, 4, seed=0, capacity=Capacity(factor)), tokens(3, 13)
    inside = block.deepspeed_moe
    theirs = [inside.gate.wg.weight, *inside.experts.parameters()]

    def ours(x):
        y, load = layer(x)
        assert load.dropped > 0 and load.chosen.tolist() == block(x)[2].tolist()
        return y, load.balance_loss()

    compare(ours, lambda x: block(x)[:2], x, [(a, [b]) for a, b in zip(theirs, layer.parameters(), strict=True)])
