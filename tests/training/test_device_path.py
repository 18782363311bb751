"""What a GPU run relies on, checked without one. The meta device has no values, so reading one on the host fails."""

from dataclasses import replace

import projects
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

from uniperceiver import UniPerceiver
from uniperceiver.data.sampling import Pool, plans
from uniperceiver.model import captions
from uniperceiver.moe import dispatch, gates, matmul
from uniperceiver.run.build import build
from uniperceiver.run.build_solver import build_solver_config
from uniperceiver.segments import Segment
from uniperceiver.training.loader import load_steps
from uniperceiver.training.saving import ModelSaver
from uniperceiver.training.solver import Solver
from uniperceiver.training.trainer import Trainer

TASKS = ["caption", "retrieval", "classification", "vqa", "masked_words"]


def stepped(data, folder, overrides, device, steps=2):
    config = projects.configure(data, folder, TASKS, f"SOLVER.TASKS_PER_STEP 3 SOLVER.EMA_DECAY 0.9 {overrides}")
    sharded, processor, tasks = build(config, device=torch.device(device))
    model = sharded.model
    trainer = Trainer(
        sharded, tasks, build_solver_config(config, model.config, tasks), folder, ModelSaver(sharded, processor)
    )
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
def test_a_training_step_reads_back_only_which_experts_were_idle(data, tmp_path, monkeypatch, overrides):
    # Two kernels have no meta version for fp32. Their stand-ins give the right shapes.
    grouped = []
    monkeypatch.setattr(dispatch, "has_grouped_kernel", lambda _: True)
    monkeypatch.setattr(F, "grouped_mm", lambda x, weights, offs: grouped.append(1) or x @ weights.sum(dim=0))
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)
    reads, tolist = [], torch.Tensor.tolist
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "tolist", lambda x: (reads.append(1) or [1] * len(x)) if x.is_meta else tolist(x))
        trainer = stepped(data, tmp_path, overrides, "meta")
    assert len(reads) == (0 if "context" in overrides else 2)
    assert trainer.step == 2 and bool(grouped) == ("context" in overrides)
    with pytest.raises(NotImplementedError, match="meta"):
        trainer.tally.read()


def test_deciding_on_the_device_makes_the_same_updates(data, tmp_path, monkeypatch):
    overrides = "MOE.NUM_EXPERTS 8 MOE.BALANCE_LOSS 0.1 SOLVER.EPS 0.01"
    expected = stepped(data, tmp_path, overrides, "cpu", steps=4)
    monkeypatch.setattr(gates, "decides_on_host", lambda _: False)
    calls = []
    with register_optimizer_step_pre_hook(lambda *_: calls.append(1)):
        found = stepped(data, tmp_path, overrides, "cpu", steps=4)
    assert len(calls) == 4
    assert_close(found.model.state_dict(), expected.model.state_dict(), atol=1e-5, rtol=1e-5)
    counts = {value.item() for key, (value, _) in found.solver.state()[0]["optimizer"].items() if key.endswith(":step")}
    assert {4} < counts  # Some experts were idle in some steps, and others throughout.
    assert len(found.solver.optimizer.state) == len(expected.solver.optimizer.state) < len(found.solver.parameters)


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("name", ["dense", "prompts"])
def test_blocks_compile_without_graph_breaks(monkeypatch, name, on_host):
    monkeypatch.setattr(gates, "decides_on_host", lambda _: on_host)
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


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("rows", [(1,), (2, 7), (300,)])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("most_swapped", [100, 1000])
def test_the_fast_product_equals_the_plain_one(monkeypatch, rows, bias, most_swapped):
    monkeypatch.setattr(matmul, "_MOST_SWAPPED", most_swapped)
    monkeypatch.setattr(matmul, "_INSTRUCTIONS", "AVX512")
    draw = torch.Generator().manual_seed(0)
    x, weight, b = (torch.randn(shape, generator=draw).requires_grad_() for shape in [(*rows, 600), (700, 400), (700,)])
    results = []
    for product in (matmul.linear, F.linear):
        output = product(x[..., 100:500], weight[100:] / 20, b[100:] if bias else None)
        results.append((output, torch.autograd.grad(output.sin().sum(), [x, weight, b], allow_unused=True)))
        with torch.no_grad():
            assert_close(product(x[..., 100:500], weight[100:] / 20, b[100:] if bias else None), output)
    assert_close(*results, atol=1e-4, rtol=1e-4)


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


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("router", ["attribute", "context"])
def test_a_gpu_makes_the_updates_of_a_cpu_without_waiting(data, tmp_path, monkeypatch, router):
    expected = stepped(data, tmp_path, f"MOE.ROUTER {router} SOLVER.EPS 0.01", "cpu").model.state_dict()
    found = stepped(data, tmp_path, f"MOE.ROUTER {router} SOLVER.EPS 0.01 SOLVER.TF32 false", "cuda").model.state_dict()
    assert_close(found, expected, atol=1e-3, rtol=1e-3, check_device=False)
    if router == "context" and not dispatch.has_grouped_kernel(torch.zeros(1, device="cuda").bfloat16()):
        pytest.skip("this GPU has no grouped product")
    monkeypatch.setattr(Solver, "_drop_idle_experts", lambda *_: None)  # The one read that is meant.
    take_step = Trainer.take_step

    def watched(self, loaded):
        torch.cuda.set_sync_debug_mode("error" if loaded.plan.step > 1 else "default")
        try:
            take_step(self, loaded)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "take_step", watched)
    assert stepped(data, tmp_path, f"MOE.ROUTER {router} SOLVER.PRECISION bf16", "cuda", steps=4).step == 4
