"""`train` from Python: data in memory, and what it shows."""

import logging

import projects
import pytest
from PIL import Image
from projects import logged, run

from uniperceiver import InputError
from uniperceiver.config import load_config, train
from uniperceiver.data import Record, Source, read_records


def losses(folder):
    return [line["loss"] for line in logged(folder)]


@pytest.fixture(scope="module")
def records(data):
    return read_records(Source(data / "captions.jsonl"), "captions")


@pytest.fixture(scope="module")
def from_file(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("from_file")
    run(data, folder, ["retrieval"])
    return losses(folder)


@pytest.mark.parametrize("form", ["records", "relative names", "pictures", "dataset"])
def test_data_in_memory_train_as_their_file_does(data, tmp_path, records, from_file, form):
    def rows(split, picture):
        return [{"image": picture(each.file), "captions": each.captions} for each in records if each.split == split]

    if form == "records":
        given = iter(records)
    elif form == "dataset":
        datasets = pytest.importorskip("datasets")
        splits = {"train": "train", "validation": "val", "test": "test"}
        given = datasets.DatasetDict(
            {
                name: datasets.Dataset.from_list(rows(each, lambda file: Image.open(file).copy()))
                for name, each in splits.items()
            }
        )
    else:
        picture = Image.open if form == "pictures" else lambda file: str(file.relative_to(data))
        given = {split: rows(split, picture) for split in ("train", "val", "test")}
    scores = train(projects.configure(data, tmp_path, ["retrieval"], "TASKS.retrieval.DATA null"), data=given)
    assert losses(tmp_path) == from_file
    assert train(load_config(tmp_path / "run/config.yaml"), eval_only=True) == scores


def test_data_that_are_refused_leave_the_runs_own(data, tmp_path, records):
    config = projects.configure(data, tmp_path, ["retrieval"], "TASKS.retrieval.DATA null SOLVER.MAX_ITER 1")
    train(config, data=records[:8])
    stored = (tmp_path / "run/given_data/DATA.jsonl").read_text()
    with pytest.raises(InputError, match="other data"):
        train(config, data=records[8:], resume=True)
    assert [path.read_text() for path in (tmp_path / "run/given_data").iterdir()] == [stored]


def test_a_datasets_class_names_are_kept(data, tmp_path):
    datasets = pytest.importorskip("datasets")
    files = sorted(data.glob("classes/*/*.png"))
    given = datasets.Dataset.from_dict({"image": list(map(str, files)), "label": [file.parent.name for file in files]})
    given = given.cast_column("image", datasets.Image()).class_encode_column("label").shuffle(seed=0)
    train(projects.configure(data, tmp_path, ["classification"]), data={"classification": given})
    assert '"green"' in (tmp_path / "run/model/config.json").read_text()


def test_text_records_and_mistakes(data, tmp_path):
    config = projects.configure(data, tmp_path, ["text_classification"])
    pairs = [Record("", texts=(f"a {n}", "b"), label=str(n % 2)) for n in range(20)]
    for wrong, message in [(pairs, "names its own DATA"), ("a.csv", "a path"), ({"text_classification": [3]}, "int")]:
        with pytest.raises(InputError, match=message):
            train(config, data=wrong)
    assert train(config, data={"text_classification": pairs})["text_classification"]["n"] == 2


def test_validation_scores_are_shown_unless_the_logger_has_a_level(data, tmp_path, capsys, monkeypatch):
    logger = logging.getLogger("uniperceiver")
    monkeypatch.setattr(logger, "hasHandlers", lambda: False)  # As in a plain script, without pytest's.
    run(data, tmp_path / "a", ["classification"], "SOLVER.EVAL_PERIOD 2")
    shown = capsys.readouterr().err
    assert "Validation at step 2\n  classification  top1" in shown and not logger.handlers
    assert "step 4/4  epoch 1.45  lr 2.50e-03  loss: classification" in shown
    logger.setLevel(logging.WARNING)
    run(data, tmp_path / "b", ["classification"], "SOLVER.EVAL_PERIOD 2")
    logger.setLevel(logging.NOTSET)
    assert "Validation" not in capsys.readouterr().err
