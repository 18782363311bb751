"""A second run in the same folder, or from the same model, loses and falsifies nothing."""

import json
import shutil

import pytest
from PIL import Image
from projects import logged, run
from test_image_cache import tower

from uniperceiver import InputError, Predictor
from uniperceiver.config import load_config, train
from uniperceiver.model.encoder import Encoder
from uniperceiver.training.trainer import Trainer

TASKS = ["classification"]


def mirrored(data, folder, names=None):
    """Other pictures, in classes of the same or of other `names`."""
    for file in data.glob("classes/*/*.png"):
        place = folder / "classes" / (names or {}).get(file.parent.name, file.parent.name)
        place.mkdir(parents=True, exist_ok=True)
        Image.open(file).transpose(Image.FLIP_LEFT_RIGHT).save(place / file.name)
    return folder


@pytest.fixture(scope="module")
def _finished(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(data, folder, TASKS)
    return folder / "run"


@pytest.fixture
def finished(_finished, tmp_path):
    return shutil.copytree(_finished, tmp_path / "run")


def stored(folder):
    return {path: path.read_bytes() for path in [folder / "config.yaml", *folder.glob("model/*")]}


@pytest.mark.parametrize("resume", [True, False])
@pytest.mark.parametrize(("change", "reason"), [("class", "labels .* have changed .'grey'"), ("data", "other data")])
def test_other_classes_or_data_are_refused(data, tmp_path, finished, resume, change, reason):
    other, before = mirrored(data, tmp_path / "other"), stored(finished)
    if change == "class":
        shutil.copytree(data / "classes", tmp_path / "more/classes")
        shutil.copytree(other / "classes/red", tmp_path / "more/classes/grey")
        other = tmp_path / "more"
    with pytest.raises(InputError, match=f"{reason}.*MODEL.WEIGHTS {finished}/model") as refusal:
        run(other, tmp_path, TASKS, "SOLVER.MAX_ITER 8", resume=resume)
    assert "--resume" not in str(refusal.value) and stored(finished) == before


def test_moved_data_resume_and_new_records_need_steps(data, tmp_path, finished):
    moved = shutil.copytree(data / "classes", tmp_path / "moved/classes").parent
    run(moved, tmp_path, TASKS, resume=True)
    shutil.copy(mirrored(data, tmp_path / "other") / "classes/red/0.png", moved / "classes/red/new.png")
    with pytest.raises(InputError, match="no steps left"):
        run(moved, tmp_path, TASKS, resume=True)
    run(moved, tmp_path, TASKS, "SOLVER.MAX_ITER 5", resume=True)
    assert logged(tmp_path)[-1]["step"] == 5


def fail(*_):
    raise InputError("a bad row")


def test_a_run_that_failed_before_its_first_step_can_be_started_again(data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="a bad row"):
        patch.setattr(Trainer, "take_step", fail)
        run(data, tmp_path, TASKS, "SOLVER.EPOCHS 1 EVAL.BEFORE true")
    run(data, tmp_path, TASKS, "SOLVER.EPOCHS 1 EVAL.BEFORE true TASKS.classification.VAL_FRACTION 0.25")
    assert json.loads((tmp_path / "run/before/eval.json").read_text())["classification"]["n"] == 6


def test_the_config_is_written_before_caching(data, tmp_path, store, monkeypatch):
    monkeypatch.setattr(Encoder, "encode_image", fail)
    with pytest.raises(InputError, match="a bad row"):
        run(data, tmp_path, TASKS, tower(tmp_path / "tower"))
    assert load_config(tmp_path / "run/config.yaml").MODEL.FREEZE == ["image"]


def teach(start, data, folder, overrides="", **options):
    keys = f"MODEL.WEIGHTS {start} DATA {data}/classes OUTPUT_DIR {folder} TASKS.classification.MAX_LENGTH 20"
    keys += " SOLVER.PATIENCE 0 SOLVER.MAX_ITER 2 SOLVER.WARMUP_ITERS 0 SOLVER.BASE_LR 0.03 EVAL.BEFORE false"
    return train(load_config("adapt/classes", f"{keys} SOLVER.PRECISION fp32 {overrides}".split()), **options)


@pytest.fixture(scope="module")
def two(outside, data, tmp_path_factory):
    """A folder with two stages that each taught a classifier, and the second one's data."""
    root = mirrored(data, tmp_path_factory.mktemp("two"), {"red": "a", "green": "b", "blue": "c"})
    teach(outside["siglip"], data, root / "first")
    teach(root / "first", root, root / "second")
    return root


def test_a_second_classifier_leaves_the_first_and_the_labels_choose(two, data):
    first, both = (Predictor.from_pretrained(two / name) for name in ("first", "second"))
    file, colours = data / "classes/red/0.png", ["blue", "green", "red"]
    assert both.classify(file, colours) == both.classify(file, task="classification") == first.classify(file)
    assert both.classify(file, ["a", "b"]) == both.classify(file, ["a", "b"], task="classification_2")
    for name, source, task in [("first", data, "classification"), ("second", two, "classification_2")]:
        expected = json.loads((two / name / "eval.json").read_text())[task]
        assert both.evaluate("classification", source / "classes").metrics == expected
    for labels in (None, ["a", "red"]):
        with pytest.raises(InputError, match="classification_2, classification. Choose one with --as"):
            both.classify(file, labels)


def test_the_same_command_resumes_and_scores_the_second_task(two):
    expected = json.loads((two / "second/eval.json").read_text())
    for options in ({"resume": True}, {"eval_only": True}):
        assert teach(two / "first", two, two / "second", **options) == expected
    assert list(expected) == ["classification_2"]


def test_name_names_a_task_or_continues_one(two, data, tmp_path):
    teach(two / "second", data, tmp_path / "new", "NAME colours SOLVER.MAX_ITER 0")
    teach(two / "second", data, tmp_path / "same", "NAME classification SOLVER.MAX_ITER 0")
    new, same, first = map(Predictor.from_pretrained, (tmp_path / "new", tmp_path / "same", two / "first"))
    assert {card.name for card in new.model.config.tasks} - {card.name for card in same.model.config.tasks} == {
        "colours"
    }
    file = data / "classes/red/0.png"
    assert same.embed(file, task="classification").allclose(first.embed(file, task="classification"), atol=1e-5)
    with pytest.raises(InputError, match="NAME is for a config that trains one task"):
        run(data, tmp_path, ["caption", "vqa"], "NAME x")


def test_a_recipe_does_not_overwrite_experts_that_were_trained_from_scratch(data, tmp_path):
    run(data, tmp_path, TASKS, "MOE.RANK 2 SOLVER.MAX_ITER 0")
    with pytest.raises(InputError, match="no stage can be added.*MOE.RANK null"):
        teach(tmp_path / "run", data, tmp_path / "next")
