"""The queue, the labels and the rounds of a review, without its page."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from uniperceiver import InputError, Predictor
from uniperceiver.data import Source, read_records
from uniperceiver.fields.confidence import Extraction
from uniperceiver.review import session
from uniperceiver.review.job import Job
from uniperceiver.review.labels import LabelFile, earlier_value
from uniperceiver.review.session import Review

BENCHMARK = str(Path(__file__).parents[2] / "benchmarks/labelling.py")


def test_pictures_come_shuffled_and_are_read_ahead_and_a_damaged_one_is_set_aside(trained, data, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "_AHEAD", 4)
    folder = shutil.copytree(data / "classes", tmp_path / "classes")
    review = Review(str(trained), sorted(folder.glob("*/*.png")), tmp_path / "labels.jsonl", task="classification")
    damaged, *others = review.queue
    review.file(damaged).write_text("no picture")
    with review.opened():
        while review.work():
            pass
        assert [review.take(tab) for tab in "aba"] == [others[0], others[1], others[0]]
    assert list(review.suggestions) == others[:4] and list(review.unreadable) == [damaged]
    assert sorted(review.queue) == sorted(review.files) != review.queue


def test_rows_that_others_wrote_stay_as_they_are(tmp_path):
    labels, own = LabelFile(tmp_path / "labels.jsonl"), '{ "image":"./a.png", "label":"é\u2028", "split":"test" }'
    labels.put("b.png", {"label": "b"})
    labels.path.write_text(own, encoding="utf-8")  # Edited meanwhile, and left with no last line break.
    labels.put("c.png", {"label": "c"})
    assert labels.path.read_text(encoding="utf-8").split("\n")[0] == own
    assert {name: row["split"] for name, row in LabelFile(labels.path).rows.items()} == {
        "a.png": "test",
        "c.png": "train",
    }
    labels.path.write_text('{"image": "a.png", "format_version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        labels.put("c.png", None)


def test_names_are_offered_again_and_amounts_are_not():
    values = [{"lines": [{"item": item}], "total": "12.50"} for item in ("Bolts", "Brackets", "Brackets")]
    hints = {"b": "Brackets", "bo": "Bolts", "bracketz": "Brackets", "Bolts": None, "nuts": None, "": None}
    assert {text: earlier_value(values, "/lines/3/item", text) for text in hints} == hints
    assert earlier_value(values, "/total", "12") is earlier_value(values, "/total", "b") is None


@pytest.mark.parametrize("task", ["caption", "classification", "vqa"])
def test_a_taught_model_suggests_what_it_predicts_and_the_file_is_data(trained, data, tmp_path, task):
    files, out = sorted(data.glob("classes/*/7.png")), tmp_path / "labels.jsonl"
    review, predictor = Review(str(trained), files, out, task=task), Predictor.from_pretrained(trained)
    with review.opened(Job.typed("vqa", ["what colour is it?"]) if task == "vqa" else None):
        assert review.work()
        value = review.suggestions[name := review.take("a")].value
        review.accept(name, value, value, "start")
        with pytest.raises(InputError, match="Another review"), Review(str(trained), files, out).opened():
            pass
    (record,) = read_records(Source(out))
    assert record.file == Path(name) and review.labels.rows[name]["status"] == "accepted"
    if task == "caption":
        assert list(record.captions) == predictor.caption(name, task=task)
    else:
        assert (record.label or record.answers[0]) == record.file.parent.name


def test_a_field_that_a_cut_reply_lacks_is_doubtful(outside, data, tmp_path, monkeypatch):
    monkeypatch.setattr(Predictor, "extract", lambda *_, **__: [Extraction({"a": "1"}, {"/a": 0.95}, "length")])
    review = Review(str(outside["idefics3"]), [data / "classes/red/0.png"], tmp_path / "labels.jsonl")
    with review.opened(Job.typed("fields", ["a", "b/c"])):
        review.work()
        found = review.suggestions[review.take("a")]
    assert found.confidence == {"/a": 0.95, "/b~1c": 0} and "cut off" in found.notes[0]


def test_the_benchmark_counts_keys():
    keys = runpy.run_path(BENCHMARK)["keys"]
    cases = {"CORNER SHOP": 0, "CORNER SH0P": 1, "THE CORNER SHOP": 1, "": 11, "xyz": 11}
    assert {shown: keys(shown, "CORNER SHOP", lambda _: None) for shown in cases} == cases
    assert (
        keys("", "CORNER SHOP", {"CO": "CORNER SHOP"}.get)
        == 3
        == 2 + keys("corner", "CORNER SHOP", lambda _: "CORNER SHOP")
    )


@pytest.mark.slow
def test_a_failed_round_says_why_and_leaves_the_model(outside, data, tmp_path):
    files, keys = sorted(data.glob("classes/*/[01].png")), ["TASKS.caption.TEST_DATA", "gone.jsonl"]
    review = Review(str(outside["idefics3"]), files, tmp_path / "labels.jsonl", keys=keys)
    with review.opened(Job("caption")):
        for name in review.files:
            review.accept(name, "a wall", None, "start")
        review.train()
        review.training.process.wait(300)
        assert review.work() and "gone.jsonl does not exist" in review.problem
        assert (review.training, review.round, review.stored.rounds) == (None, None, ())


@pytest.mark.slow
def test_the_benchmark_labels_trains_and_encodes_each_picture_once(outside, data, tmp_path, monkeypatch, capsys):
    shutil.copytree(data / "classes", tmp_path / "classes")
    for split, numbers in {"pool": range(5), "test": [7]}.items():
        names = [(colour, f"classes/{colour}/{at}.png") for colour in ("red", "green", "blue") for at in numbers]
        rows = [json.dumps({"image": name, "fields": {"colour": colour}}) for colour, name in names]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(rows))
    paths = [str(tmp_path / name) for name in ("pool.jsonl", "test.jsonl", "out")]
    options = f"--model {outside['idefics3']} --rounds 2 --size 6 --train SOLVER.EPOCHS 1"
    monkeypatch.setenv("UNIPERCEIVER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "argv", ["labelling.py", *paths, *options.split()])
    for _ in range(2):  # The second finds everything done.
        runpy.run_path(BENCHMARK, run_name="__main__")
    first, second, *again = map(json.loads, capsys.readouterr().out.splitlines())
    labels = LabelFile(tmp_path / "out/labels.jsonl").rows.values()
    assert [first, second] == again and [row["suggested_by"] for row in labels] == ["start"] * 6 + ["round_1"] * 6
    assert second["characters"] == sum(len(row["fields"]["colour"]) for row in labels) >= second["hinted"]
    scores = json.loads((tmp_path / "out/labels.review/round_2/eval.json").read_text())["fields"]
    assert (second["test_accuracy"], scores["n"]) == (scores["accuracy"], 3)
    entries = [load_file(each) for each in (tmp_path / "cache/frozen").glob("*.safetensors")]
    assert sum("places" in each for each in entries) == 12 + 3 + 2  # Two blank pages.
