"""Nothing that a model was trained on is scored, and nothing that is scored gives its answer away."""

import json
import shutil

import projects
import pytest
from projects import run

from uniperceiver import InputError, Predictor
from uniperceiver.data import Source
from uniperceiver.run.splits import read_splits
from uniperceiver.run.train import build
from uniperceiver.tasks import TASK_TYPES


def shown(records):
    return {file.read_bytes() for record in records for file in record.files}


def task_of(data, folder, name, overrides=""):
    return build(projects.configure(data, folder, [name], overrides))[2][0]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_copies_of_a_picture_stay_on_one_side(data, tmp_path):
    for file in list(shutil.copytree(data / "classes", tmp_path / "classes").glob("*/*.png")):
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    task = task_of(tmp_path, tmp_path, "classification", "TASKS.classification.VAL_FRACTION 0.25")
    assert (len(task.train), len(task.test)) == (36, 12) and not shown(task.train) & shown(task.test)


def test_what_the_users_splits_share_is_left_out_of_training(data, tmp_path, caplog):
    for index in range(4):
        shutil.copy(data / f"classes/red/{index}.png", tmp_path / f"copy{index}.png")
    path = write_rows(tmp_path / "test.jsonl", [{"file": f"copy{n}.png", "caption": "red"} for n in range(4)])
    task = task_of(data, tmp_path, "caption", f"TASKS.caption.TEST_DATA {path}")
    assert (len(task.train), len(task.test)) == (14, 4) and not shown(task.train) & shown(task.test)
    assert "4 of the 18 training records of caption are left out" in caplog.text
    with pytest.raises(InputError, match="no records to train on. All of them .* are scored too"):
        task_of(data, tmp_path, "caption", f"TASKS.caption.DATA {path} TASKS.caption.TEST_DATA {path}")


def test_chats_with_several_pictures_or_none(data, tmp_path):
    def chat(question, answer, files=()):
        turns = [{"role": "user", "content": "<image>" * len(files) + question}]
        return {"images": list(map(str, files)), "messages": [*turns, {"role": "assistant", "content": answer}]}

    files = sorted(data.glob("classes/*/*.png"))
    rows = [chat("same?", ["yes", "no"][at % 2], files[at : at + 2]) for at in range(23)]
    path = write_rows(tmp_path / "d.jsonl", rows + [chat(f"{n} + 1?", str(n + 1)) for n in range(20)] * 2)
    config = projects.configure(data, tmp_path, ["vqa"], f"TASKS.vqa.DATA {path} TASKS.vqa.VAL_FRACTION 0.2")

    splits = read_splits(config, TASK_TYPES, training=True)["vqa"]
    assert shown(splits.val) and shown(splits.train) and not shown(splits.val) & shown(splits.train)
    trained, scored = ({each.question for each in part if not each.files} for part in (splits.train, splits.val))
    assert trained and scored and not trained & scored and len(trained | scored) == 20


@pytest.fixture(scope="module")
def classifier(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return folder / "run", run(data, folder, ["classification"], "TASKS.classification.VAL_FRACTION 0.25")


def test_eval_leaves_out_what_was_trained_on(data, classifier, tmp_path, caplog):
    folder, scores = classifier
    predictor, renamed = Predictor.from_pretrained(folder), shutil.copytree(data / "classes", tmp_path / "classes")
    for file in list(renamed.glob("*/*.png")):
        file.rename(file.with_stem(f"new {file.stem}"))
    result = predictor.evaluate("classification", renamed)
    assert result.metrics == scores["classification"] and "18 of the 24 records are left out" in caplog.text

    for entry in result.predictions:
        (renamed / entry["file"]).unlink()
    with pytest.raises(InputError, match="was trained on these data"):
        predictor.evaluate("classification", renamed)


def test_a_training_split_is_scored_where_it_is_named(data, trained, caplog):
    source = Source(data / "questions.jsonl", split="train")
    assert Predictor.from_pretrained(trained).evaluate("vqa", source).metrics["n"] == 36
    assert "This is the training split" in caplog.text


def test_a_published_model_knows_its_data_set_and_no_single_picture(data, classifier, tmp_path):
    predictor = Predictor.from_pretrained(shutil.copytree(classifier[0] / "model", tmp_path / "published"))
    with pytest.raises(InputError, match="was trained on these data"):
        predictor.evaluate("classification", data / "classes")
    (shutil.copytree(data / "classes", tmp_path / "classes") / "red/0.png").unlink()
    assert predictor.evaluate("classification", tmp_path / "classes").metrics["n"] == 23


def test_a_later_run_does_not_score_what_its_start_was_trained_on(data, classifier, tmp_path):
    first = {each["file"] for each in json.loads((classifier[0] / "predictions/classification.json").read_text())}
    overrides = f"MODEL.WEIGHTS {classifier[0]} TASKS.classification.VAL_FRACTION 0.5"
    assert {str(each.file) for each in task_of(data, tmp_path, "classification", overrides).test} == first


def test_candidates_never_come_from_the_answers_being_scored(data, tmp_path):
    """With one candidate, any model would be right."""
    run(data, tmp_path, ["caption"], "SOLVER.MAX_ITER 1")
    row = {"file": str(data / "classes/red/7.png"), "question": "what is it?", "answer": "a zebra crossing"}
    path = write_rows(tmp_path / "q.jsonl", [row])
    assert Predictor.from_pretrained(tmp_path / "run").evaluate("vqa", path).metrics["accuracy"] == 0
    overrides = f"MODEL.WEIGHTS {tmp_path}/run TASKS.vqa.TEST_DATA {path}"
    assert run(data, tmp_path / "b", ["vqa"], overrides, eval_only=True)["vqa"]["accuracy"] == 0


def test_one_label_is_no_zero_shot_score(data, trained, tmp_path):
    path = write_rows(tmp_path / "d.jsonl", [{"file": str(data / "classes/red/7.png"), "label": "zebra"}])
    with pytest.raises(InputError, match="only one label"):
        Predictor.from_pretrained(trained).evaluate("classification", path)
