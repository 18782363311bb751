"""A model with a connector, and low-rank experts, give one process's raw gradients under every layout."""

import projects
import pytest
from parallel.test_layouts import compare
from ranks import on_ranks

from uniperceiver import InputError
from uniperceiver.run.dry_run import dry_run

SIZES = ("WIDTH", "DEPTH", "HEADS", "MLP_RATIO", "IMAGE.SIZE", "IMAGE.PATCH", "TEXT.MAX_LENGTH")
INHERITED = " ".join(f"MODEL.{key} null" for key in SIZES)
LOW_RANK = "MOE.ROUTER task MOE.RANK 2 MOE.NUM_EXPERTS 2 MOE.LAYERS all"


def test_low_rank_experts_in_a_second_stage(outside, data, tmp_path):
    """One rank of the expert group then holds frozen experts only."""
    projects.run(data, tmp_path, ["caption"], f"MODEL.WEIGHTS {outside['idefics3']} {INHERITED} {LOW_RANK}")
    model = f"MODEL.WEIGHTS {tmp_path / 'run/model'} {INHERITED} {LOW_RANK} SOLVER.BASE_LR 1"
    layouts = ["PARALLEL.EXPERT 2", "PARALLEL.SHARD 2 RECOMPUTE.BLOCKS -1", "PARALLEL.SHARD 2 PARALLEL.EXPERT 2"]
    compare(data, tmp_path / "next", 2, model, [*layouts, "PARALLEL.PIPELINE 2"], ["vqa", "classification"])


def test_whole_weights_of_a_chat_model(outside, data, tmp_path):
    model = f"MODEL.WEIGHTS {outside['smolvlm']} {INHERITED} MOE.ROUTER none"
    layouts = [f"PARALLEL.PIPELINE 2 PARALLEL.STAGE_LAYERS {sizes}" for sizes in ("[1,4]", "[2,3]", "[3,2]")]
    compare(
        data, tmp_path, 2, model, [*layouts, "PARALLEL.SHARD 2 RECOMPUTE.ACTIVATIONS -1"], ["caption", "video_caption"]
    )


def test_a_tensor_grid_splits_grouped_keys_and_values(outside, data, tmp_path):
    model = f"MODEL.INIT.TEXT {outside['llama']} {INHERITED} MODEL.IMAGE.SIZE 16 MODEL.IMAGE.PATCH 8 MOE.ROUTER none"
    compare(data, tmp_path, 2, model, ["PARALLEL.TENSOR [2,1]", "PARALLEL.TENSOR [1,2]"], ["caption"])


def scores(data, folder, overrides):
    return projects.run(data, folder, ["caption", "classification"], overrides)


@pytest.mark.slow
def test_whole_runs_give_the_same_scores(outside, data, tmp_path):
    model = f"MODEL.WEIGHTS {outside['idefics3']} {INHERITED} {LOW_RANK} SOLVER.TASKS_PER_STEP 0"
    expected = scores(data, tmp_path / "alone", model)
    for layout in ("PIPELINE", "SHARD", "EXPERT"):
        assert on_ranks(2, scores, data, tmp_path / layout, f"{model} PARALLEL.{layout} 2")[0] == expected


def test_a_grid_that_does_not_divide_the_heads_is_refused(outside, data, tmp_path):
    overrides = f"MODEL.WEIGHTS {outside['idefics3']} {INHERITED} {LOW_RANK}"
    assert dry_run(projects.configure(data, tmp_path, ["caption"], overrides), world_size=2)
    with pytest.raises(InputError, match="3 heads"):
        dry_run(projects.configure(data, tmp_path, ["caption"], f"{overrides} PARALLEL.TENSOR [2,1]"), world_size=2)
