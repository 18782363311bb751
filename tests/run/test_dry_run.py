"""The dry run against real runs and measurements, and the manual page's example."""

import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import projects
import pytest
import tiny
import torch
from ranks import on_ranks

from uniperceiver import InputError, UniPerceiver
from uniperceiver.cli.main import main
from uniperceiver.config import load_config, train
from uniperceiver.model import ExpertConfig, TowerConfig
from uniperceiver.run.dry_run import dry_run

ROOT = Path(__file__).parents[2]
TASKS = ["caption", "retrieval"]
MEMORY, TRAFFIC = "estimated_memory_bytes", "estimated_traffic_bytes"
MODEL = "MODEL.HEADS 4 MOE.NUM_EXPERTS 4 MOE.LAYERS all SOLVER.TASKS_PER_STEP 0"


@pytest.fixture
def plan(data, tmp_path):
    def run(overrides="", world=None, tasks=TASKS):
        return dry_run(projects.configure(data, tmp_path, tasks, f"{MODEL} {overrides}"), world)

    return run


def test_counts_are_those_of_a_real_run(data, trained, tmp_path):
    found = dry_run(projects.configure(data, tmp_path, projects.TASKS))
    model = UniPerceiver.from_pretrained(trained)
    total = sum(each.numel() for each in model.parameters())
    assert found["shapes_from"] == "data" and found["vocabulary"] == model.config.text.vocab_size
    assert found["parameters"] == found["trainable_parameters"] == total
    assert found["ranks"][0]["stored_parameters"] == projects.logged(trained.parent)[-1]["local_parameters"]
    # One layer has three experts in each of its four projections, and two of them are chosen.
    assert total - found["active_parameters"] == 33 * (96 + 32 + 64) + 65 * 32
    assert not any(found["ranks"][0][TRAFFIC].values()) and not (tmp_path / "run").exists()


LAYOUTS = [
    "PARALLEL.EXPERT 2",
    "PARALLEL.EXPERT 2 MOE.ROUTER token",
    "PARALLEL.SHARD 2 MOE.ROUTER none",
    "PARALLEL.TENSOR [1,2] MOE.ROUTER none MODEL.GATED_MLP true",
    "PARALLEL.PIPELINE 2 MODEL.DEPTH 3 MOE.ROUTER none",
]


def train_each(files):
    for file, layout in zip(files, LAYOUTS, strict=True):
        train(load_config(file, f"{MODEL} SOLVER.MAX_ITER 1 {layout}".split()))


def test_rank_0_stores_what_a_real_run_logs(data, tmp_path, plan):
    files = [projects.write_config(data, tmp_path / str(index), ["retrieval"]) for index in range(len(LAYOUTS))]
    on_ranks(2, train_each, files)
    for file, layout in zip(files, LAYOUTS, strict=True):
        found = plan(layout, tasks=["retrieval"])
        assert found["ranks"][0]["stored_parameters"] == projects.logged(file.parent)[0]["local_parameters"], layout
        assert found["ranks"][0]["stored_parameters"] < found["parameters"]


def measure_each(configs):
    return list(map(runpy.run_path(str(ROOT / "benchmarks/layouts.py"))["measure"], configs))


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of the bytes written")
def test_traffic_is_near_what_is_measured(data, tmp_path):
    layouts = [layout for layout in LAYOUTS if "SHARD" not in layout and "TENSOR" not in layout]
    configs = [projects.configure(data, tmp_path, TASKS, f"{MODEL} MODEL.WIDTH 128 {each}") for each in layouts]
    for config, measured in zip(configs, on_ranks(2, measure_each, configs)[0], strict=True):
        first = dry_run(config)["ranks"][0]
        assert first[MEMORY]["weights"] == measured["weights"]
        assert first[MEMORY]["optimizer"] == pytest.approx(measured["optimizer"], rel=1e-3)
        assert first[TRAFFIC]["total"] == pytest.approx(measured["sent"], rel=0.15)


@pytest.mark.parametrize(
    ("router", "tower"),
    [("none", TowerConfig()), ("attribute", TowerConfig(layer_scale=0.1)), ("token", TowerConfig(gated_mlp=True))],
)
def test_activations_are_near_what_is_measured(router, tower):
    benchmark = runpy.run_path(str(ROOT / "benchmarks/recompute.py"))
    experts, image = ExpertConfig(router, num_experts=4, layers=(0, 2)), replace(tiny.CONFIG.image, size=32, patch=4)
    config = replace(tiny.CONFIG, width=64, depth=4, shared=tower, experts=experts, image=image)
    batch, kept = benchmark["caption_batch"](config, 4, 8), {}
    for mode, recompute in benchmark["MODES"].items():
        found = benchmark["measure"](config, batch, recompute, torch.device("cpu"), torch.float32, 0)
        assert found["estimated_kept_bytes"] == pytest.approx(found["kept_bytes"], rel=0.15), mode
        kept[mode] = found["kept_bytes"]
    assert kept["block"] < 0.4 * kept["none"] and kept["block"] < kept["activation"] < kept["none"]


def test_only_token_traffic_grows_with_the_batch(plan):
    def sent(router, rows):
        overrides = f"PARALLEL.EXPERT 4 MOE.ROUTER {router} TASKS.classification.BATCH_SIZE {rows}"
        return plan(overrides, tasks=["classification"])["ranks"][0][TRAFFIC]

    assert sent("attribute", 8) == sent("attribute", 800)
    assert sent("token", 800)["tokens"] > 10 * sent("token", 8)["tokens"] > 0


def test_state_follows_what_is_trained(plan):
    found = plan("MODEL.FREEZE [embeddings] SOLVER.EMA_DECAY 0.9", 3)
    memory, learning = found["ranks"][0][MEMORY], 4 * found["trainable_parameters"]
    assert learning < memory["weights"] == 4 * found["parameters"]
    assert (memory["gradients"], memory["optimizer"], memory["ema"]) == (learning, 2 * learning, learning)
    assert found["ranks"][0][TRAFFIC]["gradients"] == round(learning * 2 * 2 / 3)


def test_early_stages_hold_more_microbatches(plan):
    base = "MOE.ROUTER task MODEL.DEPTH 8 PARALLEL.PIPELINE 4 SOLVER.ACCUMULATE 8"
    ranks = plan(base, 8, ["caption"])["ranks"]
    assert [each["rank"] for each in ranks] == [0, 2, 4, 6]
    merged = [each[MEMORY]["merged_weights"] for each in ranks]
    assert merged[:3] == [count * merged[2] // 2 for count in (4, 3, 2)] and merged[2] > 0


@pytest.mark.parametrize(
    "overrides",
    [
        "PARALLEL.TENSOR [2]",
        "PARALLEL.OVERLAP true",
        "MODEL.WIDTH 30",
        "MODEL.FREEZE [nothing]",
        "MODEL.FREEZE [encoder,logit]",
        "SOLVER.LR_FACTORS.nothing 2",
        "SOLVER.BETAS [0.9]",
        "TASKS.caption.WEIGHT 0 TASKS.retrieval.WEIGHT 0",
        "TASKS.caption.MAX_LENGTH 600",
    ],
)
def test_it_refuses_in_the_words_of_a_real_start(data, tmp_path, plan, overrides):
    with pytest.raises(InputError) as real:
        projects.run(data, tmp_path, TASKS, f"{MODEL} {overrides}")
    for root in (data, tmp_path / "nowhere"):
        with pytest.raises(InputError, match=re.escape(str(real.value))):
            plan(f"{overrides} DATA_ROOT {root} TOKENIZER.VOCAB_SIZE 300" if root != data else overrides)


@pytest.mark.parametrize(
    ("overrides", "world", "message"),
    [
        ("PARALLEL.EXPERT 2", 3, "multiple of 2"),
        ("PARALLEL.EXPERT 3", None, "one must divide"),
        ("PARALLEL.PIPELINE 4", None, "only 2 layers"),
        ("PARALLEL.SHARD 2 SOLVER.OPTIMIZER lamb", None, "Use adamw"),
        ("", 0, "at least 1"),
    ],
)
def test_it_refuses_impossible_layouts(plan, overrides, world, message):
    with pytest.raises(InputError, match=message):
        plan(overrides, world)


def test_a_folder_with_a_run_needs_resume(trained):
    config = load_config(trained / "config.yaml")
    before = sorted(trained.rglob("*"))
    with pytest.raises(InputError, match="already holds a run"):
        dry_run(config)
    assert dry_run(config, resume=True)["shapes_from"] == "data" and sorted(trained.rglob("*")) == before


def test_without_data_it_plans_from_the_keys(plan, tmp_path, caplog):
    # With four bytes for each of its parameters, this model would fit in no machine that runs tests.
    huge = "MODEL.WIDTH 16384 MODEL.DEPTH 12 TOKENIZER.VOCAB_SIZE 1000"
    found = plan(f"{huge} DATA_ROOT {tmp_path / 'nowhere'}", tasks=projects.TASKS)
    assert found["shapes_from"] == "keys" and found["vocabulary"] == 1000 and found["parameters"] > 1e11
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "captions.jsonl" in warning and "Planning from the keys" in warning


def test_the_command(data, tmp_path, capsys, monkeypatch):
    file = str(projects.write_config(data, tmp_path, TASKS))
    command = ["train", "--config-file", file, "PARALLEL.EXPERT", "3"]

    def printed(*options):
        assert main([*command, "--dry-run", *options]) == 0
        return capsys.readouterr().out

    monkeypatch.delenv("WORLD_SIZE", raising=False)
    result, text = json.loads(printed("--json")), printed()
    assert result["world_size"] == 3 and f"{result['ranks'][0]['stored_parameters']:,}" in text
    assert "Estimated memory" in text and "merged experts" in text and "pipeline" not in text
    monkeypatch.setenv("WORLD_SIZE", "6")
    assert [json.loads(printed("--json", *each))["world_size"] for each in ([], ["--world-size", "9"])] == [6, 9]
    monkeypatch.setenv("WORLD_SIZE", "many")
    assert main([*command, "--dry-run"]) == main([*command, "--world-size", "3"]) == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_built_in_data_leaves_nothing(tmp_path):
    pytest.importorskip("sklearn")
    assert dry_run(load_config("demo", ["OUTPUT_DIR", str(tmp_path / "run")]))["shapes_from"] == "data"
    assert not any(tmp_path.iterdir())


def run_example():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.S)[1], names)
    return names["weights"], sum(part.value.numel() for part in names["sharded"].parts.values())


def test_the_manuals_example_gives_one_processs_weights():
    (expected, whole), ((found, stored), _) = run_example(), on_ranks(2, run_example)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    assert stored < 0.6 * whole
