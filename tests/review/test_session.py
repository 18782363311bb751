"""The queue, the labels and the rounds of a review, without its page."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file

from uniperceiver import InputError, Predictor
from uniperceiver.data import Source, read_records
from uniperceiver.fields.blanks import blank_page
from uniperceiver.fields.confidence import Extraction
from uniperceiver.review.job import Job
from uniperceiver.review.labels import LabelFile, earlier_value
from uniperceiver.review.queue import Queue, sketch
from uniperceiver.review.session import Review
from uniperceiver.review.suggester import Suggestion

BENCHMARK = str(Path(__file__).parents[2] / "benchmarks/labelling.py")


def test_the_unfamiliar_come_first_then_the_unsure_and_near_copies_last(tmp_path):
    for number, name in enumerate(["seen", "sure", "unsure", "odd", "unread"]):
        (tmp_path / f"{name}.png").write_bytes(blank_page(1 + 3 * number))
    Image.open(tmp_path / "seen.png").reduce(2).point(lambda x: 0.9 * x).save(tmp_path / "copy.png", "JPEG")
    queue = Queue(file.stem for file in tmp_path.iterdir())
    for name, confidence in {"seen": 0.5, "sure": 0.9, "unsure": 0.4, "odd": 0.99, "copy": 0.1}.items():
        queue.add_sketch(name, sketch(tmp_path / f"{name}.png"))
        queue.suggestions[name] = Suggestion("", {"": confidence}, familiar=name != "odd")
    assert queue.order({"seen"}, {"seen"}) == ["odd", "unsure", "sure", "copy", "unread"]
    assert queue.order(set(), set()) == ["odd", "copy", "unsure", "seen", "sure", "unread"]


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
    review, predictor = Review(str(trained), files, out, task=task, ahead=1), Predictor.from_pretrained(trained)
    with review.opened(Job.typed("vqa", ["what colour is it?"]) if task == "vqa" else None):
        assert review.work() and not review.work()
        value = review.queue.suggestions[name := review.take("a")].value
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
        found = review.queue.suggestions[review.take("a")]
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
@pytest.mark.parametrize("order", ["ours", "random"])
def test_the_benchmark_labels_trains_and_encodes_each_picture_once(outside, data, tmp_path, monkeypatch, capsys, order):
    shutil.copytree(data / "classes", tmp_path / "classes")
    for split, numbers in {"pool": range(5), "test": [7]}.items():
        names = [(colour, f"classes/{colour}/{at}.png") for colour in ("red", "green", "blue") for at in numbers]
        rows = [json.dumps({"image": name, "fields": {"colour": colour}}) for colour, name in names]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(rows))
    paths = [str(tmp_path / name) for name in ("pool.jsonl", "test.jsonl", "out")]
    options = f"--order {order} --model {outside['idefics3']} --rounds 2 --size 6 --train SOLVER.EPOCHS 1"
    monkeypatch.setenv("UNIPERCEIVER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "argv", ["labelling.py", *paths, *options.split()])
    for _ in range(2):  # The second finds everything done.
        runpy.run_path(BENCHMARK, run_name="__main__")
    first, second, *again = map(json.loads, capsys.readouterr().out.splitlines())
    labels = LabelFile(tmp_path / f"out/{order}.jsonl").rows.values()
    assert [first, second] == again and [row["suggested_by"] for row in labels] == ["start"] * 6 + ["round_1"] * 6
    assert second["characters"] == sum(len(row["fields"]["colour"]) for row in labels) >= second["hinted"]
    scores = json.loads((tmp_path / f"out/{order}.review/round_2/eval.json").read_text())["fields"]
    assert (second["test_accuracy"], scores["n"]) == (scores["accuracy"], 3)
    entries = [load_file(each) for each in (tmp_path / "cache/frozen").glob("*.safetensors")]
    assert sum("places" in each for each in entries) == (15 if order == "ours" else 12) + 3 + 2  # Two blank pages.
