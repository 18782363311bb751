"""Data in Parquet gives what the same data gives as plain files."""

import json
import pickle
import sys

import projects
import pytest
from test_faults import assert_same_run, at_step, crash
from test_shards import content, picture

from uniperceiver.data import Source, read_records
from uniperceiver.errors import InputError
from uniperceiver.inputs.images import load_image
from uniperceiver.inputs.video import scan_video

arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


def write(path, rows, classes=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    features = {"label": {"_type": "ClassLabel", "names": classes}} if classes else {}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(arrow.Table.from_pylist(rows, metadata=about), path, row_group_size=2, **options)
    return path


def image(seed, name=None):
    return {"bytes": picture(seed), "path": name}


def test_a_hugging_face_data_set(tmp_path, monkeypatch, caplog):
    for name, labels in {"train-0-of-2": [1, 0, 0], "train-1-of-2": [1], "validation-0": [0], "test-0": [-1]}.items():
        rows = [
            {"image": image(at, "same.jpg"), "label": label, "clip_vector": [0.5]} for at, label in enumerate(labels)
        ]
        write(tmp_path / f"data/{name}.parquet", rows, ["oak", "elm"])
    (tmp_path / "README.md").write_text("Trees")
    (tmp_path / "dataset_infos.json").write_text("{}")
    asked, read = [], parquet.ParquetFile.read_row_group
    monkeypatch.setattr(
        parquet.ParquetFile, "read_row_group", lambda *given, **rest: asked.append(given[1:]) or read(*given, **rest)
    )
    records = pickle.loads(pickle.dumps(read_records(Source(tmp_path))))
    assert [each.label for each in records] == ["elm", "oak", "oak", "elm", "oak"]
    assert [each.split for each in records] == ["train"] * 4 + ["val"] and "test split is unlabelled" in caplog.text
    assert {name for _, columns in asked for name in columns} == {"image.path", "label"}
    asked.clear()
    assert content(records[2].file) == picture(2) and asked == [(1, ["image"])]
    assert [content(each.file) for each in records] == [picture(seed) for seed in (0, 1, 2, 0, 0)]
    assert len({each.file for each in records}) == 5
    assert len(read_records(Source(tmp_path / "data/train-*.parquet"))) == 4


@pytest.mark.parametrize("statistics", [True, False])
def test_pictures_that_are_bytes_elsewhere_or_absent(tmp_path, statistics):
    (tmp_path / "b.jpg").write_bytes(picture(1))
    rows = [
        {"jpg": cell, "caption": "A.", "url": "https://example.com/a.jpg", "md5": b"1"} for cell in (picture(0), None)
    ]
    there, absent = read_records(Source(write(tmp_path / "raw.parquet", rows, write_statistics=statistics)))
    assert content(there.file) == picture(0) and not absent.file.is_file()
    with pytest.raises(InputError, match="raw.parquet/1.jpg is not in its shard"):
        load_image(absent.file)
    rows = [
        {"image": cell, "file_name": "x.jpg", "text": "A."} for cell in (image(0), {"bytes": None, "path": "b.jpg"})
    ]
    records = read_records(Source(write(tmp_path / "mixed.parquet", rows, write_statistics=statistics)))
    assert [content(each.file) for each in records] == [picture(0), picture(1)]


def test_metadata_chats_and_clips(data, tmp_path):
    write(tmp_path / "set/one/metadata.parquet", [{"file_name": "a.jpg", "text": ["A.", "B."]}])
    (record,) = read_records(Source(tmp_path / "set"))
    assert (record.file, record.captions) == (tmp_path / "set/one/a.jpg", ("A.", "B."))
    asked = [{"type": "image", "text": None}, {"type": "text", "text": "Who?"}]
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": [{"type": "text", "text": "me"}]}]
    (record,) = read_records(Source(write(tmp_path / "c.parquet", [{"images": [image(3)], "messages": messages}])))
    assert (content(record.file), record.question, record.answers) == (picture(3), "Who?", ("me",))
    rows = [{"video": {"bytes": (data / "red_test.mp4").read_bytes(), "path": None}, "label": "red"}]
    assert len(scan_video(read_records(Source(write(tmp_path / "v.parquet", rows)))[0].file)) == 4


def test_a_dot_in_a_name_and_a_time_out_of_range(tmp_path):
    table = {"image.png": [image(0)], "text": ["A."], "taken": arrow.array([2**60], arrow.timestamp("us"))}
    parquet.write_table(arrow.table(table), tmp_path / "a.parquet")
    (record,) = read_records(Source(tmp_path / "a.parquet"))
    assert (content(record.file), record.captions) == (picture(0), ("A.",))


def test_mistakes_are_named(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", [{"image": image(0), "label": [1]}, {"image": image(1), "label": [0, 1]}])
    with pytest.raises(InputError, match="a.parquet, row 2: the label is a list of 2"):
        read_records(Source(path))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="a.parquet is cut off or not Parquet"):
        read_records(Source(path))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match="needs pyarrow, from the `parquet` extra"):
        read_records(Source(path))


def test_parquet_trains_and_resumes_as_plain_files_do(data, tmp_path):
    rows = [json.loads(line) for line in (data / "captions.jsonl").read_text().splitlines()]
    path = write(
        tmp_path / "a.parquet", [row | {"file": None, "image": (data / row["file"]).read_bytes()} for row in rows]
    )
    plain = "SOLVER.CHECKPOINT_PERIOD 2"
    scores = projects.run(data, tmp_path / "plain", ["retrieval"], plain)
    stored = f"{plain} TASKS.retrieval.DATA {path} DATALOADER.NUM_WORKERS 1"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="crash"):
        at_step(patch, 3, crash)
        projects.run(data, tmp_path, ["retrieval"], stored)
    assert projects.run(data, tmp_path, ["retrieval"], stored, resume=True) == scores
    assert_same_run(tmp_path, tmp_path / "plain")
