"""A run replaces only what it wrote, and nothing that it or a stored model depends on."""

import errno
import json
import os
import random
import shutil
import signal
from multiprocessing import active_children

import pytest
import tiny
from projects import logged, run
from torch.testing import assert_close

from uniperceiver import InputError, UniPerceiver
from uniperceiver.files import atomic_file
from uniperceiver.training.guards import Interrupted
from uniperceiver.training.trainer import Trainer

TASKS = ["caption"]
BASE = "SOLVER.EVAL_PERIOD 2 SOLVER.CHECKPOINT_PERIOD 1 TASKS.caption.DECODE.BEAMS 1 TASKS.caption.DECODE.MAX_TOKENS 2"


def weights(folder):
    return UniPerceiver.from_pretrained(folder).state_dict()


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def stop(data, folder, monkeypatch, overrides=BASE, *, step=3, resume=False, send=signal.raise_signal):
    take_step = Trainer.take_step
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            Trainer, "take_step", lambda self, x: (take_step(self, x), self.step == step and send(signal.SIGTERM))
        )
        run(data, folder, TASKS, overrides, resume=resume)


@pytest.mark.parametrize(
    "name",
    [
        "best/notes.txt",
        "model/notes.txt",
        "eval.json",
        "metrics.jsonl",
        "predictions/caption.json",
        "checkpoints/step_9/a",
    ],
)
@pytest.mark.parametrize("resume", [False, True])
def test_a_users_file_in_the_way_is_named_before_any_work(data, tmp_path, name, resume):
    put(tmp_path / "run" / name)
    with pytest.raises(InputError, match=f"would replace {tmp_path}/run/{name.split('/')[0]}"):
        run(data, tmp_path, TASKS, BASE, resume=resume)
    assert (tmp_path / "run" / name).read_text() == "mine" and not (tmp_path / "run/config.yaml").exists()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_files_scattered_through_a_run_survive_it(data, tmp_path, monkeypatch, seed):
    draw, folder, mine = random.Random(seed), tmp_path / "run", {}
    places = [
        "",
        "model",
        "best",
        "model/extra",
        "checkpoints",
        "predictions",
        "before",
        "eval_only",
        "setup",
        "tensorboard",
    ]
    places += [f"checkpoints/step_{step:07d}" for step in range(1, 7)]
    names = [
        "LICENSE",
        "README.md",
        "notes.txt",
        "eval.json",
        "metrics.jsonl",
        "caption.json",
        "caption.png",
        ".hidden",
    ]
    other = f"MODEL.WEIGHTS {folder}/best"
    stages = [
        lambda: stop(data, tmp_path, monkeypatch),
        lambda: run(data, tmp_path, TASKS, f"{BASE} EVAL.BEFORE true", resume=True),
        lambda: run(data, tmp_path, TASKS, f"{BASE} SOLVER.MAX_ITER 6", resume=True),
        lambda: run(data, tmp_path, TASKS, BASE, eval_only=True),
        lambda: run(data, tmp_path, TASKS, f"{BASE} {other}", eval_only=True),
    ]
    for stage in stages:
        for _ in range(20):
            path = folder / draw.choice(places) / draw.choice(names)
            if not path.exists() or path.name == "README.md":
                mine[path] = str(draw.random())
                put(path, mine[path])
        while True:
            try:
                stage()
                break
            except InputError as error:  # The user moves what is in the way, and tries again.
                named = folder / str(error).removeprefix(f"This run would replace {folder}/").partition(",")[0]
                moved = [path for path in mine if path.is_relative_to(named)]
                assert moved and all(path.read_text() == mine.pop(path) for path in moved), error
                shutil.rmtree(named) if named.is_dir() else named.unlink()
        assert {path: path.read_text() for path in mine} == mine
    assert logged(tmp_path)[-1]["step"] == 6 and len(mine) > 30


@pytest.fixture(scope="module")
def _finished(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(data, folder, TASKS, BASE)
    return folder / "run"


@pytest.fixture
def finished(_finished, tmp_path):
    return shutil.copytree(_finished, tmp_path / "run")


@pytest.mark.parametrize("start", ["", "model", "best", "checkpoints/step_0000004"])
def test_a_run_does_not_start_from_what_it_would_replace(data, tmp_path, finished, start):
    with pytest.raises(InputError, match="MODEL.WEIGHTS is .* which this run would replace"):
        run(data, tmp_path, TASKS, f"{BASE} MODEL.WEIGHTS {finished / start} SOLVER.MAX_ITER 6", resume=True)


def test_extending_a_run_keeps_the_models_tuned_from_it(data, tmp_path, finished):
    tuned = {}
    for name, start in {"a": finished / "model", "b": finished / "best", "c": tmp_path / "a/run"}.items():
        run(data, tmp_path / name, TASKS, f"{BASE} MODEL.WEIGHTS {start} MODEL.TRAIN_ONLY norm SOLVER.MAX_ITER 1")
        tuned[name] = weights(tmp_path / name / "run")
        assert "base" in json.loads((tmp_path / name / "run/model/config.json").read_text())
    card = (finished / "model/README.md").read_text()
    run(data, tmp_path, TASKS, f"{BASE} SOLVER.MAX_ITER 8", resume=True)
    assert (finished / "model/README.md").read_text() != card, "a card that nobody edited is brought up to date"
    assert_close({name: weights(tmp_path / name / "run") for name in tuned}, tuned, atol=0, rtol=0)


def test_a_run_of_an_earlier_release_goes_on_after_being_scored(data, tmp_path, finished):
    (finished / ".written.json").unlink()
    shutil.rmtree(finished / "setup")
    put(finished / ".gathering/left")
    run(data, tmp_path, TASKS, BASE, eval_only=True)
    run(data, tmp_path, TASKS, f"{BASE} SOLVER.MAX_ITER 5", resume=True)
    assert logged(tmp_path)[-1]["step"] == 5 and not list(finished.glob(".gathering*"))


def test_overwriting_a_weights_file_leaves_a_loaded_model_alone(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    loaded, file = UniPerceiver.from_pretrained(tmp_path), tmp_path / "model.safetensors"
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert_close(loaded.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


def test_edited_data_resume_with_a_notice_and_the_same_held_out_files(data, tmp_path, monkeypatch, caplog):
    data = shutil.copytree(data, tmp_path / "data")
    files = sorted(path.relative_to(data).as_posix() for path in data.glob("classes/*/*.png"))
    overrides = f"{BASE} TASKS.caption.DATA own.csv TASKS.caption.VAL_FRACTION 0.25"

    def write(names, caption):
        (data / "own.csv").write_text("file,caption\n" + "".join(f"{name},{caption}\n" for name in names))

    def held_out(folder):
        return {each["image_id"] for each in json.loads((folder / "run/predictions/caption.json").read_text())}

    write(files[::2], "a wall")
    run(data, tmp_path / "first", TASKS, overrides)
    stop(data, tmp_path, monkeypatch, overrides)
    write(files, "zebras zigzag")
    run(data, tmp_path, TASKS, overrides, resume=True)
    assert "training data of caption have changed since the run was last started: 21 records are new" in caplog.text
    assert held_out(tmp_path) == held_out(tmp_path / "first") and logged(tmp_path)[-1]["step"] == 4
    run(data, tmp_path, TASKS, overrides, eval_only=True)
    assert held_out(tmp_path) == held_out(tmp_path / "first")


def test_a_trained_file_that_is_moved_into_the_test_split_is_not_scored(data, tmp_path, monkeypatch, caplog):
    data = shutil.copytree(data, tmp_path / "data")
    stop(data, tmp_path, monkeypatch)
    (data / "captions.jsonl").write_text((data / "captions.jsonl").read_text().replace('"train"', '"test"', 2))
    run(data, tmp_path, TASKS, BASE, resume=True)
    assert "2 of the scored records of caption are left out" in caplog.text
    assert json.loads((tmp_path / "run/eval.json").read_text())["caption"]["n"] == 3


def test_a_checkpoint_serves_as_a_starting_model(data, tmp_path):
    run(data, tmp_path, TASKS, f"{BASE} MODEL.FREEZE blocks.0 SOLVER.EMA_DECAY 0.5 SEED 3")
    run(
        data, tmp_path / "next", TASKS, f"{BASE} MODEL.WEIGHTS {tmp_path}/run/checkpoints/step_0000004 SOLVER.BASE_LR 0"
    )
    assert_close(weights(tmp_path / "next/run"), weights(tmp_path / "run"), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_a_signal_to_every_process_still_saves(data, tmp_path, monkeypatch):
    def as_slurm_does(number):
        workers = [each for each in active_children() if each not in others]
        assert len(workers) == 1
        if (sender := os.fork()) == 0:  # PyTorch's workers take a signal from their parent as a polite request.
            os.kill(workers[0].pid, number)
            os._exit(0)
        os.waitpid(sender, 0)
        workers[0].join(0.2)
        signal.raise_signal(number)

    others = active_children()
    stop(data, tmp_path, monkeypatch, "DATALOADER.NUM_WORKERS 1 SOLVER.MAX_ITER 50", send=as_slurm_does)
    assert (tmp_path / "run/checkpoints/step_0000003").exists()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks(data, tmp_path, monkeypatch, caplog, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "lockf", refuse)
    assert run(data, tmp_path, TASKS, f"{BASE} SOLVER.MAX_ITER 1") and "has no locks" in caplog.text


def test_a_full_disk_names_the_file(tmp_path):
    with pytest.raises(OSError, match="No space left on device: .*eval.json"), atomic_file(tmp_path / "eval.json"):
        raise OSError(errno.ENOSPC, "No space left on device")
