"""Runs whose length follows the data: `EPOCHS`, `PATIENCE` and `EVAL.BEFORE`."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import projects
import pytest
from projects import logged, run
from safetensors.torch import load_file
from torch.testing import assert_close

from uniperceiver import InputError, UniPerceiver
from uniperceiver.model import ModelConfig
from uniperceiver.run.build_solver import build_solver_config
from uniperceiver.run.train import build
from uniperceiver.tasks import Classification, Evaluation
from uniperceiver.training.trainer import Trainer


def weights(folder):
    return UniPerceiver.from_pretrained(folder).state_dict()


@pytest.fixture
def scripted(monkeypatch):
    """Makes the score at each step `scores[step]`, and counts the evaluations of each step."""

    def script(scores):
        calls, now, take_step = Counter(), [0], Trainer.take_step

        def evaluate(self, model, records):
            calls[now[0]] += 1
            return Evaluation({"top1": scores.get(now[0], 0.0), "n": len(records)})

        monkeypatch.setattr(Trainer, "take_step", lambda self, x: (take_step(self, x), now.__setitem__(0, self.step)))
        monkeypatch.setattr(Classification, "evaluate", evaluate)
        monkeypatch.setattr(Classification, "main_metric", "top1")
        return calls

    return script


@pytest.mark.parametrize(
    ("train", "val", "expected"),
    [(45, 5, (17, 1, 6)), (100, 100, (38, 3, 50)), (49_000, 1000, (18_375, 100, 500))],
)
def test_periods_follow_the_amount_of_data(data, tmp_path, train, val, expected):
    config = projects.configure(data, tmp_path, ["caption"], "SOLVER.EPOCHS 3 SOLVER.WARMUP_ITERS null")
    tasks = [SimpleNamespace(name="caption", train=range(train), val=range(val), batch_size=8, by_folds=False)]
    solver = build_solver_config(config, ModelConfig(), tasks)
    assert (solver.max_iter, solver.warmup_iters, solver.eval_period) == expected


def test_the_later_of_epochs_and_steps_counts(data, tmp_path):
    def length(overrides):
        solver = projects.configure(data, tmp_path, ["caption"], overrides).SOLVER
        return solver.EPOCHS or solver.MAX_ITER

    assert (length("SOLVER.EPOCHS 2"), length("SOLVER.EPOCHS 2 SOLVER.MAX_ITER 7")) == (2, 7)


def test_patience_stops_keeps_the_best_and_scores_nothing_twice(data, tmp_path, scripted, caplog):
    calls = scripted({0: 10.0, 3: 40.0, 6: 60.0, 9: 60.0, 12: 50.0})
    overrides = "SOLVER.EPOCHS 10 SOLVER.PATIENCE 2 EVAL.BEFORE true SOLVER.EMA_DECAY 0.5"
    assert run(data, tmp_path, ["classification"], overrides)["classification"]["top1"] == 60
    assert calls == dict.fromkeys([0, 3, 6, 9, 12], 1)
    assert logged(tmp_path)[-1]["epoch"] == pytest.approx(12 * 8 / 22)
    assert_close(weights(tmp_path / "run/model"), best := weights(tmp_path / "run/best"), atol=0, rtol=0)
    assert "top1 went from 10.0 to 60.0 (+50.0)" in caplog.text and "did not help" not in caplog.text
    assert "the model of step 6" in caplog.text

    run(data, tmp_path, ["classification"], overrides, resume=True)
    assert logged(tmp_path)[-1]["step"] == 12
    assert_close(weights(tmp_path / "run/model"), best, atol=0, rtol=0)


@pytest.mark.parametrize(("last", "kept"), [(70.0, 70), (59.0, 59), (5.0, 65)])
def test_best_by_last_keeps_the_latest_model_that_the_start_does_not_clearly_beat(last, kept, data, tmp_path, scripted):
    scripted({0: 60.0, 3: 90.0, 6: 65.0, 9: last})
    overrides = "SOLVER.EPOCHS 3 SOLVER.PATIENCE 2 SOLVER.BEST_BY last"
    assert run(data, tmp_path, ["classification"], overrides)["classification"]["top1"] == kept


def test_a_result_is_never_worse_than_its_start(data, tmp_path, scripted, caplog):
    scripted({0: 50.0, 3: 40.0})
    overrides = "SOLVER.EPOCHS 1 SOLVER.PATIENCE 3 EVAL.BEFORE true"
    run(data, tmp_path, ["classification"], overrides)
    start = build(projects.configure(data, tmp_path, ["classification"], overrides))[0].model.state_dict()
    assert_close(weights(tmp_path / "run/model"), start, atol=0, rtol=0)
    assert "Saved the starting model" in caplog.text and "Training did not help classification" in caplog.text
    assert json.loads((tmp_path / "run/before/eval.json").read_text())["classification"]["top1"] == 50


def test_a_run_without_validation_keeps_its_last_step(data, tmp_path):
    overrides = "SOLVER.EPOCHS 1 SOLVER.EVAL_PERIOD 0"
    run(data, tmp_path, ["classification"], overrides)
    start = build(projects.configure(data, tmp_path, ["classification"], overrides))[0].model.state_dict()
    assert not all(value.equal(start[name]) for name, value in weights(tmp_path / "run/model").items())
    assert not (tmp_path / "run/best").exists()


@pytest.mark.parametrize(("scores", "kept"), [({2: 50.0, 4: 24.0}, 2), ({2: 50.0, 4: 50.0}, 4)])
def test_without_patience_the_best_model_is_used_too(data, tmp_path, scripted, scores, kept):
    scripted(scores)
    overrides = "SOLVER.EVAL_PERIOD 2 SOLVER.CHECKPOINT_PERIOD 2"
    for resume in (False, True):
        if resume:  # As if it had been killed after step 2.
            for name in ("model", "checkpoints/step_0000004"):
                shutil.rmtree(tmp_path / "run" / name)
        run(data, tmp_path, ["classification"], overrides, resume=resume)
        expected = load_file(tmp_path / f"run/checkpoints/step_000000{kept}/weights.safetensors")
        assert_close(weights(tmp_path / "run"), expected, atol=0, rtol=0)


def test_patience_needs_validation(data, tmp_path):
    with pytest.raises(InputError, match="SOLVER.PATIENCE needs validation"):
        run(data, tmp_path, ["classification"], "SOLVER.PATIENCE 2 SOLVER.EVAL_PERIOD 0")
