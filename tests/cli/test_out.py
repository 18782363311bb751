"""`--out`."""

import csv
import json
import shutil

import pytest

from uniperceiver import InputError, UniPerceiver
from uniperceiver.cli import main
from uniperceiver.cli.rows import RowFile


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_killed_call_and_two_ranks_give_the_rows_of_one_call(trained, data, tmp_path, monkeypatch, name):
    photos = shutil.copytree(data / "classes/red", tmp_path / "photos")
    (photos / "0 bad.png").write_bytes(b"not a picture")

    def classify(out):
        return main(["classify", str(trained), str(photos), "--batch-size=1", "--out", str(tmp_path / out / name)])

    assert classify("whole") == 1
    expected = read(tmp_path / "whole" / name)
    assert len(expected) == len(list(photos.iterdir())) and "not an image" in expected[0]["error"]
    assert "red" in expected[1].get("scores", expected[1])

    text = (tmp_path / "whole" / name).read_bytes()
    for kept in (text.index(b"bad"), len(text) // 2, len(text) - 1, len(text)):
        (tmp_path / "whole" / name).write_bytes(text[:kept])
        assert classify("whole") == 1 and read(tmp_path / "whole" / name) == expected

    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        classify("ranks")
    assert sorted(read(tmp_path / "ranks" / name), key=lambda row: row["file"]) == expected


def test_a_model_that_was_trained_again_adds_nothing_to_the_rows_of_the_old_one(trained, data, tmp_path, capsys):
    def classify(model):
        return main(["classify", str(model), str(data / "classes/red/0.png"), "--out", str(tmp_path / "out.csv")])

    copy = shutil.copytree(trained / "model", tmp_path / "model")
    assert classify(copy) == classify(trained) == 0  # The second has nothing to add.
    model = UniPerceiver.from_pretrained(copy)
    next(model.parameters()).data.add_(1)
    model.save_pretrained(copy)
    assert classify(copy) == 1 and "another model" in capsys.readouterr().err


def test_edited_results_lose_nothing_and_answer_no_other_question(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "out.csv"
    for name in "abc":
        RowFile(path, "answer", "why").add({"file": name, "answer": "so"})
    with pytest.raises(InputError, match="another model, question or option"):
        RowFile(path, "answer", "who")
    path.write_bytes(path.read_bytes().rstrip())
    rows = RowFile(path, "answer", "why")
    rows.add({"file": "d", "answer": "so"})
    assert rows.has({"file": str(tmp_path / "c")}) and [row["file"] for row in read(path)] == list("abcd")
    path.write_bytes(edited := path.read_bytes().replace(b"b,,so", b'b,,"so'))
    with pytest.raises(InputError, match="Mend it"):
        RowFile(path, "answer", "why")
    assert path.read_bytes() == edited


def test_cells(tmp_path):
    fields = {"file": "=1+1", "sum": "-5.00", "@x": "-2+3", "lines": [{"n": 1}, {"n": 2}], "note": "two\nlines"}
    confidence = {"/file": 0.5, "/lines/0/n": 0.9, "/lines/1/n": 0.7}
    row = {"file": "=a.png", "fields": fields, "confidence": confidence, "finish_reason": "stop"}
    RowFile(tmp_path / "out.csv", "fields", None, {"fields": list(fields)}).add(row)
    (cells,) = read(tmp_path / "out.csv")
    assert [cells[name] for name in ("file", "fields/file", "sum", "'@x")] == ["'=a.png", "'=1+1", "-5.00", "'-2+3"]
    assert json.loads(cells["lines"]) == fields["lines"] and cells["confidence/lines"] == "0.7"
    assert RowFile(tmp_path / "out.csv", "fields", None, {"fields": list(fields)}).has(row)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "file,caption\na.png,mine"), ("a.jsonl", '{"file": "a.png", "answer": "b"}\n'), ("a.jsonl", "notes")],
)
def test_another_file_is_left_alone(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="ame another file"):
        RowFile(tmp_path / name, "caption", None)
    assert (tmp_path / name).read_text() == text
