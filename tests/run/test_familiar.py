"""Whether a picture is like those that a task was taught on."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from test_adapt import adapt

from uniperceiver import Predictor
from uniperceiver.cli import main
from uniperceiver.config import load_config, train
from uniperceiver.model.encoder import Encoder
from uniperceiver.tasks.familiarity import _means, compare, fit_familiarity


def cloud(count, seed, centres=slice(4)):
    middles = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))[centres]
    noise = torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))
    return F.normalize(middles[torch.arange(count) % len(middles)] + 0.3 * noise, dim=1)


@pytest.mark.parametrize("count", [40, 400])
def test_new_points_of_the_same_clusters_are_familiar_and_those_of_another_are_not(count):
    known = [fit_familiarity(cloud(count, 1), 3)]
    assert sum(compare(known, each)[0] for each in cloud(200, 2)) >= 190
    assert not any(compare(known, each)[0] for each in cloud(50, 3, slice(4, 5)))


@pytest.mark.parametrize("count", [4, 7, 30])
def test_each_stored_mean_is_that_of_at_least_three_pictures_even_of_outliers(count):
    points = F.normalize(torch.randn(count, 64, generator=torch.Generator().manual_seed(0)), dim=1)
    shares = torch.linalg.lstsq(points.T, _means(fit_familiarity(points, None), 64).T).solution
    assert shares.max() < 1 / 3 + 0.01


@pytest.fixture(scope="module")
def walls(tmp_path_factory):
    """Three data sets, each of walls of one colour, with labels, captions and questions."""
    root, noise = tmp_path_factory.mktemp("walls"), np.random.default_rng(0)
    for name, colour in {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}.items():
        rows = []
        for index in range(14):
            file = root / name / "classes" / "ab"[index % 2] / f"{index}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(np.clip(colour + noise.normal(0, 15, (16, 24, 3)), 0, 255))).save(file)
            rows.append({"file": str(file), "caption": name, "question": "what?", "answer": name})
        for kind in ("captions", "questions"):
            (root / name / f"{kind}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return root


@pytest.fixture(scope="module")
def chat(outside, walls, tmp_path_factory):
    root = tmp_path_factory.mktemp("chat")
    first = adapt("captions", outside["idefics3"], walls / "red", root / "first", "SOLVER.MAX_ITER 1")
    keys = "SOLVER.MAX_ITER 1 TASKS.vqa.RESOLUTION 64"
    return adapt("answers", first, walls / "green", root / "second", keys)


@pytest.fixture(scope="module")
def classifier(outside, walls, tmp_path_factory):
    return adapt("classes", outside["siglip"], walls / "red", tmp_path_factory.mktemp("classifier"))


def one_of_each(walls):
    return [walls / name / "classes/a/2.png" for name in ("red", "green", "blue")]


def test_each_task_of_a_chat_model_knows_its_own_pictures(chat, walls):
    predictor, files = Predictor.from_pretrained(chat), one_of_each(walls)
    assert [each.familiar for each in predictor.caption(files)] == [True, False, False]
    assert [each.familiar for each in predictor.answer(files, "what?")] == [False, True, False]
    assert [each.familiar for each in predictor.answer(files, "what?", ["a", "b"])] == [False, True, False]
    assert predictor.caption(files[0], task="base", max_tokens=2)[0].familiar is None
    text = {"type": "text", "text": "what?"}
    for parts, expected in [([{"type": "image", "image": files[1]}, text], True), ([text], None)]:
        assert predictor.chat([{"role": "user", "content": parts}]).familiar is expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_changes_no_score_and_costs_no_second_pass(classifier, walls, monkeypatch, dtype):
    predictor, files, rows = Predictor.from_pretrained(classifier, dtype=dtype), one_of_each(walls), []
    begin = Encoder.begin

    def counting(self, segments, cache=None):
        rows.extend(len(x) for x in segments if x.modality == "image" and isinstance(x.data, torch.Tensor))
        return begin(self, segments, cache)

    monkeypatch.setattr(Encoder, "begin", counting)
    found = predictor.classify(files)
    assert [each.familiar for each in found] == [True, False, False] and sum(rows) == 3
    config = predictor.model.config
    predictor.model.config = replace(config, tasks=tuple(replace(card, familiarity=()) for card in config.tasks))
    assert found == [pytest.approx(each, abs=1e-5) for each in predictor.classify(files)]


def test_a_continued_task_knows_both_data_sets(classifier, walls, tmp_path):
    model = adapt("classes", classifier, walls / "blue", tmp_path, "NAME classification SOLVER.MAX_ITER 0")
    assert [each.familiar for each in Predictor.from_pretrained(model).classify(one_of_each(walls))] == [
        True,
        False,
        True,
    ]


def test_the_commands_say_so(classifier, walls, tmp_path, capsys):
    command = ["classify", str(classifier), *map(str, one_of_each(walls)[:2])]
    assert main(command) == 0
    headings = [line for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    assert headings == [command[2], f"{command[3]} (unlike the training pictures)"]
    assert main([*command, "--json"]) == 0
    assert [json.loads(line)["familiar"] for line in capsys.readouterr().out.splitlines()] == [True, False]
    (tmp_path / "bad.png").write_text("no picture")
    assert main([*command[:2], str(tmp_path / "bad.png"), *command[2:], "--out", str(tmp_path / "out.csv")]) == 1
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert [row["familiar"] for row in csv.DictReader(file)] == ["", "true", "false"]


def rows_of(capsys, *command):
    assert main([*map(str, command), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_auto_gives_each_file_what_its_own_task_gives(chat, walls, capsys):
    red, green, blue = files = one_of_each(walls)
    rows = rows_of(capsys, "answer", chat, *files, "--question", "what?", "--as", "auto")
    assert rows[0] == {"task": "caption"} | rows_of(capsys, "caption", chat, red)[0]
    assert rows[1] == {"task": "vqa"} | rows_of(capsys, "answer", chat, green, "--question", "what?")[0]
    assert [row["familiar"] for row in rows] == [True, True, False]
    assert main(["caption", str(chat), str(green), str(blue), "--as", "auto"]) == 0
    sorted_only, strange, *_ = capsys.readouterr().out.splitlines()
    assert sorted_only == f"{green} [vqa]"
    assert strange.startswith(f"{blue} (unlike the training pictures of every task) [")


def test_auto_writes_the_columns_of_all_tasks_and_goes_on(chat, walls, tmp_path):
    rows = [{"image": str(file), "fields": {"colour": "blue"}} for file in walls.glob("blue/classes/*/*")]
    (tmp_path / "fields.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = f"DATA {tmp_path}/fields.jsonl MODEL.WEIGHTS {chat} OUTPUT_DIR {tmp_path}/run SOLVER.MAX_ITER 1"
    train(load_config("adapt/fields", f"{keys} SOLVER.PRECISION fp32 TASKS.fields.DECODE.MAX_TOKENS 24".split()))
    (tmp_path / "bad.png").write_text("no picture")
    files, out = [str(each) for each in (tmp_path / "bad.png", *one_of_each(walls))], tmp_path / "out.csv"
    for some in (files[:2], files):
        assert main(["extract", str(tmp_path / "run"), *some, "--as", "auto", "--out", str(out)]) == 1
    with out.open(encoding="utf-8-sig") as file:
        found = list(csv.DictReader(file))
    assert [row["task"] for row in found] == ["", "caption", "vqa", "fields"] and found[0]["error"]
    assert {"caption", "colour", "confidence/colour"} <= found[0].keys()
    assert [bool(row["finish_reason"]) for row in found] == [False, True, False, True]


def test_of_tasks_taught_on_the_same_pictures_the_kind_asked_for_is_picked(classifier, walls, tmp_path):
    predictor = Predictor.from_pretrained(adapt("search", classifier, walls / "red", tmp_path, "SOLVER.MAX_ITER 0"))
    for kind in ("retrieval", "classification"):
        assert predictor.pick_tasks(one_of_each(walls)[0], kind) == [(kind, kind, True)]


def test_auto_is_refused_where_no_task_remembers_pictures(outside, walls, capsys):
    assert main(["caption", str(outside["idefics3"]), str(one_of_each(walls)[0]), "--as", "auto"]) == 1
    assert "No task of this model remembers" in capsys.readouterr().err
