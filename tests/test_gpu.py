"""A GPU against a CPU. `make gpu` runs these, and they are skipped where there is no CUDA device."""

import shutil
import warnings

import projects
import pytest
import tiny
import torch
import torch.nn.functional as F
from test_adapt import LABELS, NAMES, adapt
from test_device_path import stepped
from torch.testing import assert_close

from uniperceiver import Predictor, UniPerceiver
from uniperceiver.cli import main
from uniperceiver.layers.attention import attend
from uniperceiver.moe import TokenMoE, attach_experts, dispatch
from uniperceiver.training.trainer import Trainer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
EXACT = "SOLVER.EPS 0.01 SOLVER.TF32 false"


def needs_grouped_product():
    if not dispatch.has_grouped_kernel(torch.zeros(1, device="cuda").bfloat16()):
        pytest.skip("this GPU has no grouped product")


@pytest.mark.parametrize("name", tiny.VARIANTS)
def test_features_and_captions_equal_a_cpu_s(name):
    results = []
    for device in ("cpu", "cuda"):
        model, pixels = tiny.model(tiny.VARIANTS[name]).to(device), tiny.pixels(3).to(device)
        with torch.no_grad():
            features = model.get_image_features(pixels)
        results.append((features, model.generate(pixels, num_beams=2, max_new_tokens=6, return_dict_in_generate=True)))
    assert_close(*results, atol=1e-4, rtol=0, check_device=False)


@pytest.mark.parametrize(
    "keys", ["MOE.NUM_EXPERTS 8", "MOE.BASE false", "MOE.RANK 2", "MOE.ROUTER context", "SOLVER.OPTIMIZER lamb"]
)
def test_training_makes_the_updates_of_a_cpu(data, tmp_path, keys):
    expected, found = (stepped(data, tmp_path, f"{keys} {EXACT}", device, steps=4) for device in ("cpu", "cuda"))
    assert_close(found.model.state_dict(), expected.model.state_dict(), atol=1e-4, rtol=1e-4, check_device=False)


@pytest.mark.parametrize(("router", "waits"), [("none", 0), ("attribute", 3), ("context", 0)])
def test_a_step_waits_only_for_the_gates_of_each_task(data, tmp_path, monkeypatch, router, waits):
    if router == "context":
        needs_grouped_product()
    take_step, counts = Trainer.take_step, []

    def watched(self, loaded):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            take_step(self, loaded)
            torch.cuda.set_sync_debug_mode("default")
        counts.append([f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)])

    monkeypatch.setattr(Trainer, "take_step", watched)
    stepped(data, tmp_path, f"MOE.ROUTER {router} SOLVER.PRECISION bf16", "cuda", steps=4)
    assert [len(each) for each in counts[1:]] == [waits] * 3, counts


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_whole_run_starts_with_the_loss_of_a_cpu(data, tmp_path, precision):
    for device, kind in (("cpu", "fp32"), ("cuda", precision)):
        keys = f"MODEL.DEVICE {device} SOLVER.PRECISION {kind} SOLVER.TASKS_PER_STEP 0"
        projects.run(data, tmp_path / device, projects.TASKS, keys)
    found, expected = (projects.logged(tmp_path / device)[0]["loss"] for device in ("cuda", "cpu"))
    assert found == pytest.approx(expected, rel=1e-3 if precision == "fp32" else 0.03)


@pytest.mark.parametrize("recompute", ["BLOCKS 0", "BLOCKS -1", "ACTIVATIONS -1"])
def test_a_resumed_run_ends_as_the_uninterrupted_one(data, tmp_path, recompute):
    keys = f"MODEL.DEVICE cuda MODEL.DROPOUT 0.1 SOLVER.CHECKPOINT_PERIOD 2 RECOMPUTE.{recompute} {EXACT}"
    projects.run(data, tmp_path, ["caption", "retrieval"], keys)
    expected = UniPerceiver.from_pretrained(tmp_path / "run").state_dict()
    for part in ("model", "checkpoints/step_0000004"):
        shutil.rmtree(tmp_path / "run" / part)
    projects.run(data, tmp_path, ["caption", "retrieval"], keys, resume=True)
    assert_close(UniPerceiver.from_pretrained(tmp_path / "run").state_dict(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "family"), [("captions", "idefics3"), ("answers", "smolvlm"), ("search", "siglip"), ("classes", "clip")]
)
def test_a_recipe_learns_what_it_does_on_a_cpu(outside, data, tmp_path, recipe, family):
    results, file, task = [], data / "classes/red/7.png", NAMES[recipe]
    for device in ("cpu", "cuda"):
        model = adapt(recipe, outside[family], data, tmp_path / device, f"MODEL.DEVICE {device} {EXACT}")
        predictor = Predictor.from_pretrained(model, device=device)
        results.append(predictor.classify(file, LABELS, task=task))
    assert results[1][0] == pytest.approx(results[0][0], abs=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_commands_print_what_they_do_on_a_cpu(trained, data, capsys, dtype):
    model, file, printed = str(trained), str(data / "classes/red/7.png"), []
    for flags in (["--device", "cpu"], ["--device", "cuda", "--dtype", dtype]):
        assert main(["answer", model, file, "--question", "what colour is it?", *flags]) == 0
        assert main(["eval", model, "--task", "classification", "--data", str(data / "classes"), *flags]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]


def test_grouped_experts_equal_those_run_in_turn_and_an_idle_one_has_no_gradient():
    needs_grouped_product()
    layer, results = TokenMoE(64, 128, 4, seed=0).cuda(), []
    rows, counts = torch.randn(96, 64, device="cuda").bfloat16(), torch.tensor([40, 0, 23, 33], device="cuda")
    for run in (dispatch.run_grouped, dispatch.run_in_turn):
        with torch.autocast("cuda", torch.bfloat16):
            output = run(list(layer.experts.values()), rows, counts).float()
        results.append((output, torch.autograd.grad(output.sin().sum(), list(layer.experts.parameters()))))
    assert_close(*results, atol=0.1, rtol=0.03)
    assert not any(gradient.any() for gradient in results[0][1][4:8])


def test_masked_attention_is_fused_but_not_by_cudnn():
    queries = torch.randn(2, 6, 5, 64, device="cuda").bfloat16().requires_grad_()
    keys, values = torch.randn(2, 2, 2, 9, 64, device="cuda").bfloat16()
    mask = torch.ones(2, 1, 5, 9, dtype=torch.bool, device="cuda").tril(4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = attend(queries, (keys, values), mask)
    names = " ".join(event.name for event in profile.events())
    assert "efficient_attention" in names and "cudnn" not in names
    expected = F.scaled_dot_product_attention(queries.float(), keys.float(), values.float(), mask, enable_gqa=True)
    assert_close(found.float(), expected.transpose(1, 2).flatten(2), atol=0.03, rtol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_attached_experts_learn_and_fold(compiled):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)).cuda(), torch.randn(4, 8, device="cuda")
    before, experts = model(x), attach_experts(model, ["0"], tasks=["a"])
    optimizer, run = torch.optim.SGD(experts.parameters(), 0.1), torch.compile(model) if compiled else model
    with experts.use("a"):
        run(x).square().sum().backward()
        optimizer.step()
        after = run(x)
    assert_close(experts.fold("a")(x), after)
    assert model(x).equal(before) and not after.allclose(before)
