"""`--out`."""

import csv
import json
import shutil

import pytest

from uniperceiver import InputError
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
        classify("whole")
        assert read(tmp_path / "whole" / name) == expected

    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        classify("ranks")
    assert sorted(read(tmp_path / "ranks" / name), key=lambda row: row["file"]) == expected


def test_cells(tmp_path):
    fields = {"file": "=1+1", "sum": "-5.00", "@x": "-2+3", "lines": [{"n": 1}, {"n": 2}], "note": "two\nlines"}
    confidence = {"/file": 0.5, "/lines/0/n": 0.9, "/lines/1/n": 0.7}
    row = {"file": "=a.png", "fields": fields, "confidence": confidence, "finish_reason": "stop"}
    RowFile(tmp_path / "out.csv", "fields", list(fields)).add(row)
    (cells,) = read(tmp_path / "out.csv")
    assert [cells[name] for name in ("file", "fields/file", "sum", "'@x")] == ["'=a.png", "'=1+1", "-5.00", "'-2+3"]
    assert json.loads(cells["lines"]) == fields["lines"] and cells["confidence/lines"] == "0.7"
    assert RowFile(tmp_path / "out.csv", "fields", list(fields)).has(row)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "file,caption\na.png,mine"), ("a.jsonl", '{"file": "a.png", "answer": "b"}\n'), ("a.jsonl", "notes")],
)
def test_another_file_is_left_alone(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="Name another file"):
        RowFile(tmp_path / name, "caption")
    assert (tmp_path / name).read_text() == text
