"""Whatever stops a run, resuming it gives the weights of one that never stopped."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time

import projects
import pytest
import torch
from projects import logged, run
from torch.testing import assert_close

from uniperceiver import InputError, UniPerceiver
from uniperceiver.tasks import Caption
from uniperceiver.training import resume
from uniperceiver.training.guards import Interrupted
from uniperceiver.training.trainer import Trainer

TASKS = ["caption", "retrieval"]
NOISY = (
    "SOLVER.MAX_ITER 10 SOLVER.CHECKPOINT_PERIOD 5 MODEL.DROPOUT 0.1 MODEL.DROP_PATH 0.1 SOLVER.EMA_DECAY 0.9 "
    "TASKS.caption.AUGMENT.MIN_SCALE 0.5 TASKS.retrieval.AUGMENT.AUTO_AUGMENT rand-m9 TASKS.retrieval.VAL_SPLIT val "
    "TASKS.caption.DECODE.MAX_TOKENS 2"
)
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


def assert_same_run(folder, reference):
    found, expected = (UniPerceiver.from_pretrained(each / "run").state_dict() for each in (folder, reference))
    assert_close(found, expected, atol=0, rtol=0)
    found, expected = ([(line["step"], line["loss"]) for line in logged(each)] for each in (folder, reference))
    assert found == expected


@pytest.fixture(scope="module")
def reference(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    run(data, folder, TASKS, NOISY)
    return folder


def at_step(monkeypatch, step, action):
    take_step = Trainer.take_step
    monkeypatch.setattr(
        Trainer, "take_step", lambda self, loaded: (loaded.plan.step == step and action(self), take_step(self, loaded))
    )


def crash(_):
    raise RuntimeError("crash")


def run_until_crash(data, folder, monkeypatch, step, overrides=NOISY):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="crash"):
        at_step(patch, step, crash)
        run(data, folder, TASKS, overrides)


@pytest.mark.parametrize("extra", ["", "DATALOADER.NUM_WORKERS 2"])
def test_ten_steps_equal_five_and_five(data, tmp_path, reference, monkeypatch, extra):
    run_until_crash(data, tmp_path, monkeypatch, 8, f"{NOISY} {extra}")
    first_lines = logged(tmp_path)[:5]
    run(data, tmp_path, TASKS, f"{NOISY} {extra}", resume=True)
    assert_same_run(tmp_path, reference)
    assert logged(tmp_path)[:5] == first_lines


@pytest.mark.parametrize(
    "extra", ["SOLVER.OPTIMIZER lamb", "SOLVER.PRECISION fp16", "MODEL.FREEZE blocks.0 SOLVER.EVAL_PERIOD 3"]
)
def test_other_solvers_resume_exactly(data, tmp_path, monkeypatch, extra):
    run(data, tmp_path / "whole", TASKS, f"{NOISY} {extra}")
    run_until_crash(data, tmp_path, monkeypatch, 8, f"{NOISY} {extra}")
    run(data, tmp_path, TASKS, f"{NOISY} {extra}", resume=True)
    assert_same_run(tmp_path, tmp_path / "whole")


def test_validation_changes_no_step(data, tmp_path, reference):
    run(data, tmp_path, TASKS, f"{NOISY} SOLVER.EVAL_PERIOD 3")
    assert [line["loss"] for line in logged(tmp_path)] == [line["loss"] for line in logged(reference)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(data, tmp_path, reference, monkeypatch, number):
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="step 3"):
        at_step(patch, 3, lambda _: signal.raise_signal(number))
        run(data, tmp_path, TASKS, NOISY)
    assert resume.load_checkpoint(tmp_path / "run/checkpoints").step == 3
    run(data, tmp_path, TASKS, NOISY, resume=True)
    assert_same_run(tmp_path, reference)


@pytest.mark.parametrize("name", ["optimizer.safetensors", "weights.safetensors", "state.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(data, tmp_path, reference, monkeypatch, caplog, name):
    overrides = f"{NOISY} SOLVER.CHECKPOINT_PERIOD 3"
    run_until_crash(data, tmp_path, monkeypatch, 8, overrides)
    path = tmp_path / "run/checkpoints/step_0000006" / name
    path.write_bytes(path.read_bytes()[:-8] + b"\x01" * 8)
    run(data, tmp_path, TASKS, overrides, resume=True)
    assert f"step_0000006/{name}" in caplog.text
    assert_same_run(tmp_path, reference)


def test_a_checkpoint_from_a_later_release_is_not_passed_over(data, tmp_path, monkeypatch):
    run_until_crash(data, tmp_path, monkeypatch, 8)
    (tmp_path / "run/checkpoints/step_0000005/state.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        run(data, tmp_path, TASKS, NOISY, resume=True)


def test_a_full_disk_leaves_the_last_checkpoint_whole(data, tmp_path, reference, monkeypatch):
    def full(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        at_step(patch, 7, lambda _: patch.setattr(resume, "write_tensors", full))
        run(data, tmp_path, TASKS, NOISY)
    assert os.listdir(tmp_path / "run/checkpoints") == ["step_0000005"]
    run(data, tmp_path, TASKS, NOISY, resume=True)
    assert_same_run(tmp_path, reference)


def test_resuming_with_a_changed_config_says_what_changed(data, tmp_path, monkeypatch, caplog):
    run_until_crash(data, tmp_path, monkeypatch, 8)
    with pytest.raises(InputError, match="MOE.TOP_K: 2 -> 1"):
        run(data, tmp_path, TASKS, f"{NOISY} MOE.TOP_K 1", resume=True)
    run(data, tmp_path, TASKS, f"{NOISY} SOLVER.MAX_ITER 12", resume=True)
    assert "SOLVER.MAX_ITER: 10 -> 12" in caplog.text and logged(tmp_path)[-1]["step"] == 12


def test_an_infinite_gradient_skips_the_step(data, tmp_path, monkeypatch):
    seen = {}

    def poison(trainer):
        seen.update({name: value.clone() for name, value in trainer.solver.parameters.items()})
        trainer.model.encoder.embeddings.image.patches.weight.register_hook(lambda gradient: gradient + torch.inf)

    at_step(monkeypatch, 4, poison)
    run(data, tmp_path, TASKS)
    assert_close(UniPerceiver.from_pretrained(tmp_path / "run").state_dict(), seen, atol=0, rtol=0)
    assert (logged(tmp_path)[-1]["skipped_steps"], logged(tmp_path)[-1]["grad_norm"]) == (1, None)


def test_a_task_that_stays_non_finite_stops_the_run(data, tmp_path, monkeypatch):
    loss = Caption.loss
    monkeypatch.setattr(Caption, "loss", lambda *arguments: loss(*arguments) * torch.nan)
    with pytest.raises(InputError, match="task caption gave no finite gradient in 10 steps"):
        run(data, tmp_path, TASKS, "SOLVER.MAX_ITER 100")


def test_a_dead_loader_worker_is_an_error(data, tmp_path, monkeypatch):
    monkeypatch.setattr(Caption, "batch", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(ChildProcessError, match="loader process"):
        run(data, tmp_path, ["caption"], "DATALOADER.NUM_WORKERS 1")


def start(data, folder, overrides):
    command = [sys.executable, "-m", "uniperceiver", "train", "--resume", "--config-file"]
    threads = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    return subprocess.Popen([*command, projects.write_config(data, folder, TASKS), *overrides.split()], env=threads)


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.001)


def newest_step(folder):
    stored = resume.list_checkpoints(folder / "run/checkpoints")
    return int(stored[-1].name.removeprefix("step_")) if stored else 0


def test_a_second_run_is_locked_out_until_the_first_is_killed(data, tmp_path):
    overrides = f"{NOISY} SOLVER.MAX_ITER 30"
    run(data, tmp_path / "whole", TASKS, overrides)
    with start(data, tmp_path, overrides) as process:
        try:
            wait_for(lambda: newest_step(tmp_path), process)
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(InputError, match="Another run"):
                run(data, tmp_path, TASKS, overrides, resume=True)
        finally:
            process.kill()
    assert newest_step(tmp_path) < 30
    run(data, tmp_path, TASKS, overrides, resume=True)
    assert_same_run(tmp_path, tmp_path / "whole")


@pytest.mark.slow
def test_twenty_kills_at_random_moments(data, tmp_path):
    overrides, draw, during_saves = (
        f"{NOISY} SOLVER.MAX_ITER 500 SOLVER.CHECKPOINT_PERIOD 3 SOLVER.EVAL_PERIOD 7",
        random.Random(0),
        0,
    )
    run(data, tmp_path / "whole", TASKS, overrides)

    def saving():
        return any((tmp_path / "run/checkpoints").glob(".step_*.partial"))

    for kill in range(20):
        before = newest_step(tmp_path)
        with start(data, tmp_path, overrides) as process:
            try:
                wait_for(lambda before=before: newest_step(tmp_path) > before, process)
                time.sleep(draw.uniform(0, 0.2))
                if kill % 2:
                    wait_for(saving, process)
            finally:
                process.kill()
        during_saves += saving()
    assert during_saves >= 5
    run(data, tmp_path, TASKS, overrides, resume=True)
    assert_same_run(tmp_path, tmp_path / "whole")
    assert json.loads((tmp_path / "run/eval.json").read_text()) == json.loads(
        (tmp_path / "whole/run/eval.json").read_text()
    )
