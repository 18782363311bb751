"""What a GPU run relies on, checked without one. The meta device has no values, so reading one on the host fails."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import projects
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from uniperceiver import UniPerceiver
from uniperceiver.data.sampling import Pool, plans
from uniperceiver.model import TaskCard, captions
from uniperceiver.model.folding import fold_routes
from uniperceiver.moe import TokenMoE, dispatch, matmul
from uniperceiver.run.build_solver import build_solver_config
from uniperceiver.run.train import build
from uniperceiver.segments import Segment
from uniperceiver.training.loader import load_steps
from uniperceiver.training.trainer import Trainer

TASKS = ["caption", "retrieval", "classification", "vqa", "masked_words"]


def stepped(data, folder, overrides, device, steps=2):
    config = projects.configure(data, folder, TASKS, f"SOLVER.TASKS_PER_STEP 3 SOLVER.EMA_DECAY 0.9 {overrides}")
    sharded, processor, tasks = build(config, device=torch.device(device))
    model = sharded.model
    trainer = Trainer(sharded, tasks, build_solver_config(config, model.config, tasks), folder, processor)
    model.train()
    pools = [Pool(entry.name, len(entry.train), entry.batch_size, 1) for entry in tasks]
    for loaded in load_steps(tasks, plans(pools, 3, 0, 0, steps), 0, 0):
        trainer.take_step(loaded)
    return trainer


@pytest.mark.parametrize(
    "overrides",
    [
        "MOE.BALANCE_LOSS 0.1 MODEL.LEAD marker MODEL.VOCABULARY encoded SOLVER.ACCUMULATE 2",
        "MOE.ROUTER context MOE.TOKEN.CAPACITY factor SOLVER.NORMALIZE_TASK_GRADIENTS true MODEL.DROP_PATH 0.1",
    ],
)
def test_a_training_step_reads_back_only_the_gates_choices(data, tmp_path, monkeypatch, overrides):
    # Two kernels have no meta version for fp32. Their stand-ins give the right shapes.
    grouped = []
    monkeypatch.setattr(dispatch, "has_grouped_kernel", lambda _: True)
    monkeypatch.setattr(F, "grouped_mm", lambda x, weights, offs: grouped.append(1) or x @ weights.sum(dim=0))
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)
    reads, tolist = [], torch.Tensor.tolist

    def chosen(experts):
        reads.append(1)
        return [[0, 1]] * len(experts)

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "tolist", lambda x: chosen(x) if x.is_meta else tolist(x))
        trainer = stepped(data, tmp_path, overrides, "meta")
    assert len(reads) == (0 if "context" in overrides else 2 * (3 * 2 + 2))  # One in each forward pass.
    assert trainer.step == 2 and bool(grouped) == ("context" in overrides)
    with pytest.raises(NotImplementedError, match="meta"):
        trainer.tally.read()


def operations(step):
    """How many a call issues, views included."""
    calls = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            calls.append(function)
            return function(*arguments, **(options or {}))

    with Counting():
        step()
    return len(calls)


@pytest.mark.parametrize("keys", ["", "MOE.BASE false", "MOE.RANK 2"])
def test_merged_experts_issue_at_most_twice_a_dense_model_s_operations(data, tmp_path, keys):
    counts, optimizer_calls = [], []
    for overrides in ("MOE.ROUTER none", f"MOE.NUM_EXPERTS 8 {keys}"):
        trainer = stepped(data, tmp_path, f"MODEL.DEPTH 4 SOLVER.EMA_DECAY 0 {overrides}", "cpu")
        tasks = list(trainer.tasks.values())
        (loaded,) = load_steps(tasks, plans([entry.pool for entry in tasks], 0, 0, 2, 3), 0, 0)
        with register_optimizer_step_pre_hook(lambda *_: optimizer_calls.append(1)):
            counts.append(operations(partial(trainer.take_step, loaded)))
    assert counts[1] <= 2 * counts[0] and len(optimizer_calls) == 2


def test_an_idle_expert_s_gradient_is_zero_whatever_the_grouped_product_leaves_there(monkeypatch):
    grouped_mm, experts = F.grouped_mm, list(TokenMoE(8, 16, 3, seed=0).experts.values())

    def careless(x, weights, offs):
        weights.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(1), torch.nan))
        return grouped_mm(x, weights, offs=offs)

    monkeypatch.setattr(F, "grouped_mm", careless)
    dispatch.run_grouped(experts, torch.randn(8, 8), torch.tensor([4, 0, 4])).square().sum().backward()
    assert [each.grad.count_nonzero() for each in experts[1].parameters()] == [0] * 4
    assert all(each.grad.isfinite().all() and each.grad.any() for each in experts[0].parameters())


@pytest.mark.parametrize("name", ["dense", "prompts"])
def test_blocks_compile_without_graph_breaks(name):
    torch.compiler.reset()
    words, _ = captions.teacher_forced(tiny.VARIANTS[name], "caption", [[[3, 4, 1]], [[6, 1]]])
    segments, results = [Segment(tiny.pixels(2), captions.image_route("caption")), *words], []
    for compiled in (False, True):
        model = tiny.model(tiny.VARIANTS[name]).train()
        if compiled:
            model.encoder.blocks[0].compile(fullgraph=True, backend="eager")
        features = model(segments, None, noise_seed=0).inputs
        results.append((features, torch.autograd.grad(features.sum(), list(model.parameters()), allow_unused=True)))
    assert_close(*results)


@pytest.mark.parametrize("rows", [(), (1,), (2, 7), (300,)])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("outputs", [600, 8200])
def test_the_fast_product_equals_the_plain_one(rows, bias, outputs):
    draw = torch.Generator().manual_seed(0)
    x, weight, b = (torch.randn(shape, generator=draw) for shape in [(*rows, 600), (outputs, 400), (outputs,)])
    arguments = x[..., 100:500], weight[100:] / 20, b[100:] if bias else None
    with torch.no_grad():
        assert_close(matmul.linear(*arguments), F.linear(*arguments), atol=1e-4, rtol=1e-4)


def test_a_wide_model_gives_the_plain_path_s_results(monkeypatch):
    config = replace(
        tiny.VARIANTS["probe_encoded"], width=384, depth=2, experts=replace(tiny.CONFIG.experts, layers=(0,))
    )
    results = []
    for fast in (True, False):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", fast)
        model = UniPerceiver(config).eval()
        with torch.set_grad_enabled(not fast):
            features = model.get_image_features(tiny.pixels(3))
        results.append(
            (features, model.generate(tiny.pixels(3), num_beams=2, use_cache=fast, return_dict_in_generate=True))
        )
    assert_close(*results, atol=1e-4, rtol=0)


@pytest.mark.skipif(not matmul.uses_onednn(torch.zeros(1)), reason="needs oneDNN")
@pytest.mark.parametrize("router", ["attribute", "task"])
def test_the_experts_that_write_are_held_once_and_packed(router):
    experts = replace(tiny.CONFIG.experts, layers=(0, 1), router=router, tasks=("caption",))
    config = replace(tiny.CONFIG, width=384, depth=2, experts=experts, tasks=(TaskCard("caption", "caption"),))
    model = UniPerceiver(config).eval()
    routes, pixels = [captions.image_route("caption"), captions.word_route("caption")], tiny.pixels(2)
    with torch.no_grad():
        image, words = (model.encoder.routing(routes).choices[route][0] for route in routes)
    assert all(isinstance(each, matmul.Packed) for each in words)
    assert image is words if router == "task" else not any(isinstance(each, matmul.Packed) for each in image)
    found = deepcopy(model).generate(pixels, num_beams=2, return_dict_in_generate=True)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_close(found, model.generate(pixels, num_beams=2, return_dict_in_generate=True))
    with torch.no_grad():
        folded = fold_routes(model, routes, ["caption"]).eval().encoder.routing(routes).choices[routes[1]][0]
    assert not any(isinstance(each, matmul.Packed) for each in folded)


@pytest.mark.parametrize("change", ["in place", "fused optimizer", "load", "dtype"])
def test_merged_weights_expire_when_a_weight_changes(change):
    model, other, pixels = tiny.model(), tiny.model(seed=1), tiny.pixels(2)
    with torch.no_grad():
        before = model.get_image_features(pixels)
    experts = [each for name, each in model.named_parameters() if ".experts." in name]
    if change == "fused optimizer":
        for each in experts:
            each.grad = torch.ones_like(each)
        torch.optim.AdamW(experts, 0.1, fused=True).step()
    elif change == "load":
        model.load_state_dict(other.state_dict())
    elif change == "dtype":
        model.double()
    with torch.no_grad():
        for each in experts if change == "in place" else ():
            each.view(-1)[1] += 1
        kept = model.get_image_features(pixels)
    assert kept.equal(model.get_image_features(pixels)) and (change == "dtype" or not kept.allclose(before))
