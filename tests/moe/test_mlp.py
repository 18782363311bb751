import math
from dataclasses import replace

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from uniperceiver import InputError, UniPerceiver
from uniperceiver.model import TowerConfig
from uniperceiver.model.config import TokenConfig
from uniperceiver.moe import MLP, Decision, Dense, FusedExperts, TokenMoE
from uniperceiver.moe.dispatch import run_grouped

FORMULAS = {
    "relu": lambda u: u.clamp(min=0),
    "gelu": lambda u: u / 2 * (1 + torch.erf(u / math.sqrt(2))),
    "gelu_new": lambda u: u / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (u + 0.044715 * u**3))),
    "quick_gelu": lambda u: u / (1 + torch.exp(-1.702 * u)),
    "silu": lambda u: u / (1 + torch.exp(-u)),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("activation", "expected"), [("gelu", 1.6827), ("gelu_new", 1.6824)])
def test_worked_example(activation, expected):
    mlp = MLP(Dense(1, 2, bias=False), Dense(1, 1, bias=False), activation, gated=True)
    mlp.load_state_dict({"up.weight": torch.tensor([[1.0], [2.0]]), "down.weight": torch.ones(1, 1)})
    assert mlp(torch.ones(1)).item() == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", FORMULAS)
def test_every_step_in_its_order(activation, gated):
    up, norm, down, x = Dense(3, 6 * (1 + gated)), nn.LayerNorm(6), Dense(6, 5), 3 * torch.randn(2, 4, 3)
    mlp = MLP(up, down, activation, gated=gated, norm=norm, activation_dropout=0.25, dropout=0.5)
    inner = FORMULAS[activation](up(x)[..., :6]) * (up(x)[..., 6:] if gated else 1)
    assert_close(mlp.eval()(x), down(norm(inner)), atol=1e-4, rtol=0)
    torch.manual_seed(1)
    expected = F.dropout(down(norm(F.dropout(inner, 0.25))), 0.5)
    torch.manual_seed(1)
    assert_close(mlp.train()(x), expected, atol=1e-4, rtol=0)


def test_an_unknown_activation_is_refused():
    with pytest.raises(InputError, match="Did you mean gelu"):
        MLP(Dense(1, 1), Dense(1, 1), "geglu")


def build(kind):
    """A module, and how to call it."""
    if kind in ("experts", "grouped"):
        layer = TokenMoE(8, 16, 3, seed=0, gated=True, sub_norm=True, activation_dropout=0.2, shared_experts=1)
        if kind == "grouped":
            layer.experts.forward = lambda rows, counts: run_grouped(list(layer.experts.values()), rows, counts)
        return layer, lambda x: layer(x)[0]
    if kind == "merged":
        mlp = MLP(FusedExperts(8, 12, 2), FusedExperts(12, 8, 2))
        decision = Decision((1, 0), torch.tensor([0.75, 0.25]))
        return mlp, lambda x: mlp(x, decision, decision)
    gated, inner = kind == "gated", 1 << 14 if kind == "wide" else 12
    options = {"norm": nn.LayerNorm(inner), "activation_dropout": 0.2, "dropout": 0.2} if gated else {}
    mlp = MLP(
        Dense(8, inner * (1 + gated)), Dense(inner, 8), "relu" if kind == "relu" else "gelu", gated=gated, **options
    )
    return mlp, mlp


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("kind", ["gelu", "relu", "wide", "gated", "merged", "experts", "grouped"])
def test_activation_recompute_changes_nothing(kind, half):
    (module, call), x, found = build(kind), torch.randn(2, 5, 8, requires_grad=True), []
    for recompute in (False, True):
        for each in module.modules():
            if isinstance(each, MLP):
                each.recompute_activation = recompute
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=half):
            y = call(x)
        found.append((y, torch.autograd.grad(y.square().sum(), [x, *module.parameters()]), torch.rand(1)))
    assert_close(found[1], found[0], atol=0, rtol=0)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", ["gelu", "wide", "gated", "merged"])
def test_activation_recompute_frees_the_activation_and_repeats_no_product(kind, recompute):
    (mlp, call), seen = build(kind), []
    mlp.recompute_activation = recompute
    for projection in (mlp.up, mlp.down):
        projection.register_forward_pre_hook(lambda _, given: seen.append(StorageWeakRef(given[0].untyped_storage())))
    y = call(torch.randn(2, 5, 8))
    assert seen[1].expired() == recompute
    y.sum().backward()
    assert len(seen) == 2


@pytest.mark.parametrize("router", ["none", "attribute", "token"])
def test_sub_ln_scales_the_mlp_the_values_and_the_attention_output(router):
    experts = replace(tiny.CONFIG.experts, router=router, token=TokenConfig(shared_experts=1, shared_gate=True))
    config = replace(tiny.CONFIG, experts=experts)
    plain = UniPerceiver(config).state_dict()
    scaled = UniPerceiver(replace(config, shared=TowerConfig(sub_norm=True))).state_dict()
    gain = math.sqrt(math.log(2 * config.depth))
    for name, value in scaled.items():
        parts = set(name.split("."))
        if name not in plain:
            assert ".mlp." in name and (value == name.endswith("weight")).all()
        elif {"weight", "qkv"} <= parts:
            queries_keys, values = plain[name].split(2 * config.width)
            assert_close(value, torch.cat([queries_keys, gain * values]))
        elif {"weight", "towers"} <= parts and parts & {"up", "down", "out"}:
            # The gain takes the place of the usual shrinking of what joins the residual stream.
            assert_close(value, gain * plain[name] * (1 if "up" in parts else math.sqrt(2 * config.depth)))
        else:
            assert value.equal(plain[name]), name


def test_a_models_experts_all_differ_and_do_not_depend_on_their_number():
    config, state = tiny.VARIANTS["token"], torch.get_rng_state()
    four = UniPerceiver(config).state_dict()
    two = UniPerceiver(replace(config, experts=replace(config.experts, num_experts=2))).state_dict()
    assert torch.get_rng_state().equal(state)
    assert all(value.equal(four[name]) for name, value in two.items() if ".router." not in name)
    ups = torch.stack([value for name, value in four.items() if ".experts." in name and name.endswith("up.weight")])
    assert len(ups.unique(dim=0)) == 8


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "quick_gelu", "relu", "silu"])
def test_working_in_place_without_gradients_changes_nothing(activation):
    mlp, x = MLP(Dense(8, 16), Dense(16, 8), activation), torch.randn(5, 8, generator=torch.Generator().manual_seed(0))
    given, expected = x.clone(), mlp(x)
    with torch.no_grad():
        assert torch.equal(mlp(given), expected) and torch.equal(given, x)
