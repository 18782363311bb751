"""The keys and notices of a run that concern its data."""

import json
from collections import Counter

import projects
import pytest
from test_image_cache import tower

from uniperceiver.data.sampling import plans
from uniperceiver.errors import InputError
from uniperceiver.run.train import build


def jsonl(path, data, rows):
    path.write_text(
        "".join(
            json.dumps({"file": str(data / f"classes/red/{at % 8}.png")} | row) + "\n" for at, row in enumerate(rows)
        )
    )
    return path


def task_of(data, folder, name, path, overrides=""):
    overrides = " ".join(
        f"TASKS.{name}.{pair}" for pair in [f"DATA {path}", "VAL_FRACTION 0", *filter(None, overrides.split(","))]
    )
    return build(projects.configure(data, folder, [name], overrides))[2][0]


def test_a_tasks_encoding(data, tmp_path):
    (tmp_path / "d.csv").write_bytes(f"image,caption\n{data}/classes/red/0.png,Ωμέγα".encode("cp737"))
    assert task_of(data, tmp_path, "caption", tmp_path / "d.csv", "ENCODING cp737").train[0].captions == ("Ωμέγα",)


@pytest.mark.parametrize(
    ("words", "overrides", "expected"),
    [(5, "", 24), (50, "", 51), (50, "MAX_LENGTH 32", 32), (50, "MAX_LENGTH 100,DECODE.MAX_TOKENS 9", 9)],
)
def test_captions_may_be_as_long_as_those_of_training(data, tmp_path, words, overrides, expected):
    path = jsonl(tmp_path / "d.jsonl", data, [{"caption": "red"}, {"caption": " ".join(["red"] * words)}])
    card = task_of(data, tmp_path, "caption", path, f"DECODE.MAX_TOKENS null,{overrides}").task.card
    assert card.decoding.max_tokens == expected


def test_a_language_that_the_starting_tokenizer_spells_in_bytes(data, trained, tmp_path, caplog):
    path = jsonl(tmp_path / "d.jsonl", data, [{"caption": "一面红色的墙" * times} for times in (1, 1, 1, 2)])
    task_of(data, tmp_path, "caption", path)
    assert "in bytes" not in caplog.text
    build(
        projects.configure(
            data,
            tmp_path,
            ["caption"],
            f"MODEL.WEIGHTS {trained}/model TASKS.caption.DATA {path} TASKS.caption.VAL_FRACTION 0 "
            "TASKS.caption.MAX_LENGTH 32",
        )
    )
    assert "spells it in bytes: 3.1 tokens to a character" in caplog.text
    assert "cuts about 25% of its texts at 31 tokens" in caplog.text


def test_too_few_captions_to_learn_the_language_from(data, tmp_path, caplog):
    build(projects.configure(data, tmp_path, ["caption"]))
    assert "too few" not in caplog.text
    build(projects.configure(data, tmp_path, ["caption"], tower(tmp_path / "tower")))
    assert "36 captions are too few" in caplog.text and "adapt/captions" in caplog.text


def test_a_dominant_class_gets_a_notice_or_is_balanced(data, tmp_path, caplog):
    path = jsonl(tmp_path / "d.jsonl", data, [{"label": label} for label in ["ill"] * 4 + ["healthy"] * 36])

    def drawn(task, done, last):
        return [index for plan in plans([task.pool], 0, 0, done, last) for index in plan.samples["classification"]]

    balanced = task_of(data, tmp_path, "classification", path, "BALANCE true")
    assert Counter(balanced.train[index].label for index in drawn(balanced, 0, 5)) == {"ill": 20, "healthy": 20}
    assert set(drawn(balanced, 0, 100)) == set(range(40)) and drawn(balanced, 7, 12) == drawn(balanced, 0, 12)[56:]
    assert "BALANCE" not in caplog.text
    assert sorted(drawn(task_of(data, tmp_path, "classification", path), 0, 5)) == list(range(40))
    assert "'healthy' has 90% of the training records" in caplog.text and "BALANCE" in caplog.text


def test_a_run_balances_its_batches(data, tmp_path):
    path = jsonl(tmp_path / "d.jsonl", data, [{"label": label} for label in ["ill"] + ["healthy"] * 7])
    key = "TASKS.classification"
    for name in ("true", "false"):
        projects.run(
            data,
            tmp_path / name,
            ["classification"],
            f"SOLVER.MAX_ITER 1 {key}.DATA {path} {key}.VAL_FRACTION 0 {key}.BALANCE {name}",
        )
    assert projects.logged(tmp_path / "true")[0]["loss"] != pytest.approx(
        projects.logged(tmp_path / "false")[0]["loss"]
    )


def test_a_run_answers_a_test_set_that_has_no_answers(data, tmp_path):
    path = jsonl(tmp_path / "test.jsonl", data, [{"question_id": 7, "question": "what is it?"}])
    scores = projects.run(data, tmp_path, ["vqa"], f"SOLVER.MAX_ITER 1 EVAL.BEFORE true TASKS.vqa.TEST_DATA {path}")
    (entry,) = json.loads((tmp_path / "run/predictions/vqa.json").read_text())
    assert scores == {"vqa": {"n": 1}} and entry.keys() == {"question_id", "answer"} and entry["question_id"] == 7
    with pytest.raises(InputError, match="no answers, so they cannot validate"):
        build(projects.configure(data, tmp_path, ["vqa"], f"TASKS.vqa.VAL_DATA {path}"))
