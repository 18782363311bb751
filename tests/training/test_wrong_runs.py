"""A run that is wrong, or cannot work, says so."""

import json
import math
import shutil

import projects
import pytest
from projects import run
from test_image_cache import tower

from uniperceiver import InputError, UniPerceiver
from uniperceiver.cli.output import emit
from uniperceiver.files import write_json
from uniperceiver.run.train import build


def test_a_number_in_a_pattern_is_whole(data, tmp_path):
    config = projects.configure(data, tmp_path, ["retrieval"], "MODEL.DEPTH 12 MODEL.FREEZE blocks.1")
    model = build(config)[0].model
    assert {name.split(".")[2] for name, each in model.named_parameters() if not each.requires_grad} == {"1"}


def test_a_tower_that_is_not_frozen_trains_slowly_unless_its_rate_is_given(data, tmp_path):
    def first_move(name, overrides, **options):
        """Adam's first step moves a weight by its rate."""
        overrides = f"MODEL.WEIGHTS {tmp_path}/run MOE.LAYERS all SOLVER.MAX_ITER 1 SOLVER.WARMUP_ITERS 0 {overrides}"
        run(data, tmp_path / name, ["caption"], f"{overrides} SOLVER.WEIGHT_DECAY 0", **options)
        old, new = (UniPerceiver.from_pretrained(each / "run").encoder for each in (tmp_path, tmp_path / name))
        return (new.embeddings.image.patches.weight - old.embeddings.image.patches.weight).abs().max().item()

    run(data, tmp_path, ["caption"], f"{tower(tmp_path / 'tower')} SOLVER.MAX_ITER 1")
    assert first_move("a", "") == pytest.approx(1e-5, rel=0.05)
    assert first_move("a", "SOLVER.MAX_ITER 2", resume=True) < 2e-5
    assert first_move("b", "SOLVER.LR_FACTORS.image 1") == pytest.approx(5e-3, rel=0.05)
    assert first_move("c", "SOLVER.BASE_LR 5e-5") == pytest.approx(5e-5, rel=0.05)


def test_weights_that_no_task_reaches_are_mentioned(data, tmp_path, caplog):
    frozen = f"{tower(tmp_path / 'tower')} SOLVER.MAX_ITER 1 MOE.NUM_EXPERTS 8"
    run(data, tmp_path / "a", ["classification"], frozen)
    assert "No task uses" not in caplog.text
    run(data, tmp_path / "b", ["classification"], f"{frozen} MODEL.TEXT.TARGET_FIRST_LAYER 2 MODEL.TEXT.POOL mean")
    assert "No task uses" in caplog.text and "MOE.ROUTER" in caplog.text


@pytest.mark.parametrize("steps", [1, 6])
def test_a_short_run_that_diverges_fails(data, tmp_path, steps):
    with pytest.raises(InputError, match="diverged.*SOLVER.BASE_LR"):
        run(data, tmp_path, ["classification"], f"SOLVER.BASE_LR 1e30 SOLVER.MAX_ITER {steps}")
    assert not (tmp_path / "run/model").exists()


def test_json_never_holds_a_bare_nan(tmp_path, capsys):
    result = {"scores": {"a": math.nan, "NaN": math.inf}}
    emit(True, result, "")
    write_json(tmp_path / "a.json", result)
    for text in (capsys.readouterr().out, (tmp_path / "a.json").read_text()):
        assert json.loads(text) == {"scores": {"a": None, "NaN": None}}


def test_one_class_is_refused(data, tmp_path):
    shutil.copytree(data / "classes/red", tmp_path / "data/classes/red")
    with pytest.raises(InputError, match="only one label to choose, 'red'"):
        build(projects.configure(tmp_path / "data", tmp_path, ["classification"]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("MODEL.WIDTH 100000", "MODEL.WIDTH is 100000, but must be at most 65,536"),
        ("TASKS.caption.BATCH_SIZE 100000000", "BATCH_SIZE is 100000000, but must be at most"),
        ("SOLVER.ACCUMULATE 100000", "ACCUMULATE is 100000, but must be at most"),
        ("MODEL.WIDTH 65536 MODEL.DEPTH 20", "needs at least .* GB where cpu has"),
    ],
)
def test_limits(data, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run(data, tmp_path, ["caption"], overrides)


def test_batches_that_do_not_suit_the_data_are_mentioned(data, tmp_path, caplog):
    overrides = "SOLVER.MAX_ITER 0 TASKS.retrieval.BATCH_SIZE 1000 SOLVER.ACCUMULATE 2000"
    run(data, tmp_path, ["retrieval"], overrides)
    assert "BATCH_SIZE is 1000, but it has only 18" in caplog.text and "None has more than 1000 rows" in caplog.text
