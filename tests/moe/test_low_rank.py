"""Experts as differences from a base weight, alone and attached to other people's models."""

import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import timm
import tiny
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from uniperceiver import InputError, UniPerceiver
from uniperceiver.model.folding import fold_routes
from uniperceiver.moe import Decision, FusedExperts, attach_experts, load_experts
from uniperceiver.segments import Route, Segment

X = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def shake(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2 * parameter.requires_grad)
    return module


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("settings", [{"rank": 2}, {"rank": 3, "bias": False}, {"base": True}])
@pytest.mark.parametrize("rows", [None, slice(4, None)])
def test_outputs_and_gradients_equal_the_sum_over_experts(settings, rows):
    layer, x, shares = FusedExperts(5, 12, 4, **settings), torch.randn(3, 5), torch.tensor([0.7, 0.3]).requires_grad_()
    decision = Decision((3, 1), shares)
    assert layer(x, decision).equal(F.linear(x, layer.weight, layer.bias))  # Step 0.
    shake(layer)
    experts = [layer.experts[str(index)] for index in decision.experts]
    updates = [x @ each.a.T @ each.b.T if layer.rank else each(x) for each in experts]
    naive = (F.linear(x, layer.weight, layer.bias) + shares[0] * updates[0] + shares[1] * updates[1])[
        :, rows or slice(None)
    ]
    results = [
        (y, torch.autograd.grad(y.sin().sum(), [shares, *layer.parameters()], allow_unused=True))
        for y in (naive, layer(x, decision, rows), layer(x, layer.merge(decision), rows))
    ]
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


def test_half_precision_adding_rounds_merged_and_unmerged_alike():
    exact, x, decision = shake(FusedExperts(8, 8, 2, rank=2)), torch.randn(3, 8), Decision((0, 1), torch.ones(2) / 3)
    half = copy.deepcopy(exact)
    half.merge_dtype = torch.float16
    assert_close(half(x, decision), half(x, half.merge(decision)))
    assert 1e-6 < (half(x, decision) - exact(x, decision)).abs().max() < 1e-2


def test_training_makes_no_tensor_of_the_size_of_a_frozen_weight():
    layer, sizes = shake(FusedExperts(50, 70, 2, rank=2)), []
    layer.weight.requires_grad_(False)

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) and not function.is_view else 0)
            return result

    with Sizes():
        layer(
            torch.randn(3, 50, requires_grad=True), Decision((0, 1), torch.ones(2, requires_grad=True))
        ).sum().backward()
    assert 0 < max(sizes) < 50 * 70


def vit():
    torch.manual_seed(0)
    settings = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 3}
    return timm.create_model("vit_tiny_patch16_224", **settings)


def train(model, experts, task, label, steps=8):
    optimizer = torch.optim.AdamW(experts.parameters(), lr=0.05)
    with experts.use(task):
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(X), torch.tensor([label] * 2)).backward()
            optimizer.step()


@pytest.mark.parametrize("top_k", [1, 2])
def test_attached_experts_learn_fold_and_forget_nothing(top_k, tmp_path):
    model, before = vit(), vit()(X)
    experts = attach_experts(model, ["qkv", "fc2"], tasks=["a", "b"], rank=2, top_k=top_k)
    with experts.use("a"):
        assert model(X).equal(before)
    train(model, experts, "a", 2)
    assert all(each.grad.any() for name, each in model.named_parameters() if ".score." in name)  # The gates live.
    with experts.use("a"):
        learned = model(X)
    assert learned.argmax(1).tolist() == [2, 2] and model(X).equal(before)

    experts.add_tasks(["c"])
    with experts.use("c"):
        assert model(X).equal(before)
    train(model, experts, "c", 0)
    assert any(each.any() for name, each in model.named_parameters() if ".reuse." in name)
    experts.save(tmp_path / "experts.safetensors")
    fresh = vit()
    loaded, plain = load_experts(fresh, tmp_path / "experts.safetensors"), experts.fold("c")
    with experts.use("a"), loaded.use("a"):
        assert model(X).equal(learned) and fresh(X).equal(learned)
    with experts.use("c"):
        assert model(X).argmax(1).tolist() == [0, 0]
        assert_close(plain(X), model(X))
    assert [type(each) for each in plain.modules()] == [type(each) for each in vit().modules()]


def gradients(model, experts, run):
    experts.zero_grad()
    with experts.use("b"):
        loss = run(X.clone().requires_grad_()).sum()
    loss.backward()
    return [torch.zeros_like(each) if each.grad is None else each.grad for each in experts.parameters()]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_as_the_task_that_ran(reentrant):
    model = vit()
    experts = shake(attach_experts(model, ["qkv"], tasks=["a", "b"]))

    def recomputed(x):
        return checkpoint(model, x, use_reentrant=reentrant)

    assert_close(gradients(model, experts, recomputed), gradients(model, experts, model))
    with experts.use("a"):
        model(X)
    with pytest.raises(InputError, match="gradient checkpointing"):
        gradients(model, experts, recomputed)


def test_a_compiled_model_follows_the_task():
    model = nn.Sequential(nn.Linear(16, 8), nn.Tanh())
    experts = shake(attach_experts(model, ["0"], tasks=["a", "b"]))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(gradients(model, experts, compiled), gradients(model, experts, model))
    with experts.use("a"):
        assert_close(compiled(X), model(X))


class ReadsTheWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 8)

    def forward(self, x):
        return F.linear(x, self.fc.weight, self.fc.bias).tanh()


def test_code_that_reads_the_weight_gets_the_experts_and_trains_them():
    model = ReadsTheWeight()
    weight, before = model.fc.weight, model(X)
    experts = shake(attach_experts(model, ["fc"], tasks=["a", "b"]))
    expected = gradients(model, experts, lambda x: model.fc(x).tanh())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for run in (model, compiled, lambda x: checkpoint(model, x, use_reentrant=False)):
        assert model.fc.weight is weight and model(X.detach()).shape == before.shape
        assert_close(gradients(model, experts, run), expected, atol=1e-4, rtol=1e-4)
    with experts.use("a"):
        assert model.state_dict()["fc.weight"].equal(weight) and not model(X).allclose(before)
    assert model(X).equal(before) and copy.deepcopy(model)(X).equal(before)


@pytest.mark.parametrize("target", ["linear1", "out_proj"])
def test_pytorchs_own_layers_use_the_experts_on_their_fast_path(target):
    model = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True).eval()
    with pytest.raises(InputError, match="Did you mean linear"):
        attach_experts(model, ["linear"], tasks=["a"])
    experts = shake(attach_experts(model, [target], tasks=["a"]))
    with torch.no_grad():
        before = model(X[0])
        with experts.use("a"):
            assert_close(model(X[0]), experts.fold("a")(X[0]))
            assert not model(X[0]).allclose(before)


@pytest.mark.parametrize("how", ["plain", "compiled", "checkpointed"])
def test_each_thread_runs_its_own_task(how):
    model, together, lock = nn.Sequential(nn.Linear(16, 8), nn.Tanh()), threading.Barrier(2), threading.Lock()
    experts = shake(attach_experts(model, ["0"], tasks=["a", "b"]))
    run = {
        "plain": model,
        "compiled": torch.compile(model, backend="eager", fullgraph=True),
        "checkpointed": lambda x: checkpoint(model, x, use_reentrant=False),
    }[how]

    def gradient(task, network=run, meet=lambda: together.wait(30)):
        x = X.clone().requires_grad_()
        with experts.use(task):
            meet()
            with lock:
                loss = network(x).sum()
            meet()
        return torch.autograd.grad(loss, x)[0]

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(gradient, "ab"))
    assert_close(found, [gradient(task, experts.fold(task), lambda: None) for task in "ab"])


@pytest.mark.parametrize("folded", [False, True])
def test_bfloat16_keeps_an_update_that_is_below_the_rounding_of_the_weights(folded):
    experts = replace(tiny.CONFIG.experts, layers=(0,), rank=2)
    model = UniPerceiver(replace(tiny.CONFIG, depth=1, experts=experts)).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith(".b"):
            parameter.normal_(0, 2e-4)
        elif name.endswith("qkv.weight"):  # As a hub model's, which bf16 holds exactly.
            parameter.copy_(torch.randn_like(parameter).sign() / 8)
    route, base = Route.of("retrieval", "image", reads=("image",)), model.encoder.blocks[0].branch("image").qkv.weight
    x, base = torch.randn(4000, base.shape[1]).bfloat16(), base.clone()

    def update(model):
        with torch.no_grad():
            layer, choices = model.encoder.blocks[0].branch("image").qkv, model.encoder.routing([route]).choices
            return layer(x.to(model.dtype), choices[route][0].qkv).float() - x.float() @ base.T

    exact = update(model)
    half = (fold_routes(model, [route], []) if folded else model).bfloat16()
    assert (update(half) * exact).sum() / exact.square().sum() == pytest.approx(1, abs=0.15)
    assert half.encode([Segment(tiny.pixels(2), route)]).isfinite().all()


def test_hooks_on_a_replaced_layer_stay():
    model = nn.Sequential(nn.Linear(16, 4))
    plain, handle = model(X), model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    attach_experts(model, ["0"], tasks=["a"])
    assert model(X).equal(2 * plain)
    handle.remove()
    assert model(X).equal(plain)


def test_saved_experts_may_be_read_by_others(tmp_path):
    umask = os.umask(0o022)
    try:
        attach_experts(nn.Sequential(nn.Linear(2, 2)), ["0"], tasks=["a"]).save(tmp_path / "experts.safetensors")
    finally:
        os.umask(umask)
    assert (tmp_path / "experts.safetensors").stat().st_mode & 0o777 == 0o644


def test_saved_experts_return_to_layers_whose_names_end_alike(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 16)))

    model, fresh = build(), build()
    experts = shake(attach_experts(model, ["1", "0"], tasks=["a"]))
    experts.save(tmp_path / "experts.safetensors")
    with experts.use("a"), load_experts(fresh, tmp_path / "experts.safetensors").use("a"):
        assert fresh(X).equal(model(X))


def test_a_half_precision_model_trains_and_folds():
    model = nn.Sequential(nn.Linear(16, 4)).half()
    experts = attach_experts(model, ["0"], tasks=["a"])
    with experts.use("a"):
        model(X.half()).float().mean().backward()
        torch.optim.AdamW(experts.parameters()).step()
        assert_close(experts.fold("a")(X.half()), model(X.half()), atol=5e-3, rtol=0)


def test_a_linear_layer_with_its_own_forward_is_refused():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(InputError, match="forward of its own"):
        attach_experts(nn.Sequential(Doubled(2, 2)), ["0"], tasks=["a"])
