import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import projects
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from uniperceiver import InputError, Predictor, UniPerceiver, UniPerceiverProcessor
from uniperceiver.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model(trained, tmp_path_factory):
    """The model folder alone, away from its run."""
    return shutil.copytree(trained / "model", tmp_path_factory.mktemp("elsewhere") / "model")


@pytest.fixture
def call(capsys):
    def call(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return call


def test_caption_images_folders_and_clips(call, model, data):
    lines = call("caption", model, data / "classes/red", "--beams", 1, data / "blue_test.mp4")
    assert [Path(line["file"]).name for line in lines] == [*(f"{n}.png" for n in range(8)), "blue_test.mp4"]
    assert {line["caption"] for line in lines[:8]} <= {"a red wall", "a wall painted red"}
    assert lines[8]["caption"] == "a blue wall"


def test_decoding_flags(call, model, data):
    file = data / "classes/red/0.png"
    assert call("caption", model, file, "--max-tokens", 1)[0]["caption"] == "a"
    short, long = (call("caption", model, file, "--beams", 8, "--length-penalty", x)[0]["caption"] for x in (-9, 9))
    assert len(short) < len(long)
    first, again, other = (call("caption", model, file, "--temperature", 5, "--seed", seed) for seed in (0, 0, 1))
    assert first == again != other


def test_classify_match_and_answer(call, model, data):
    for file in (data / "classes/green/7.png", data / "green_test.mp4"):
        scores = call("classify", model, file)[0]["scores"]
        assert set(scores) == set(projects.COLOURS) and scores["green"] > 0.9
    scores = call("classify", model, file, "--labels", "green", "café <b>")[0]["scores"]
    assert list(scores) == ["green", "café <b>"] and sum(scores.values()) == pytest.approx(1)
    file = data / "classes/green/7.png"
    scores = call("match", model, file, "--texts", "a red wall", "a green wall", "--dtype", "bfloat16")[0]["scores"]
    assert -1 <= scores["a red wall"] < scores["a green wall"] <= 1.01
    assert call("answer", model, file, "--question", "what colour is it?") == [{"file": str(file), "answer": "green"}]
    assert call("answer", model, file, "--question", "what is it?")[0]["answer"] == "wall"


def test_text_commands(call, model):
    good, bad = call("classify-text", model, "a u was fun", "a u was dull")
    assert good["scores"]["1"] > 0.9 and bad["scores"]["0"] > 0.9
    (masks,) = call("fill", model, "the sky is [MASK] and the grass is green")[0]["masks"]
    assert "blue" in masks


@pytest.mark.parametrize(
    ("kind", "file"), [("caption", "captions.jsonl"), ("retrieval", "captions.jsonl"), ("vqa", "questions.jsonl")]
)
def test_eval_repeats_the_runs_scores(call, model, data, trained, kind, file):
    expected = json.loads((trained / "eval.json").read_text())[kind]
    assert call("eval", model, "--task", kind, "--data", data / file) == [pytest.approx(expected)]


def test_saved_predictions_score_the_same(call, model, data, tmp_path):
    arguments = ["--data", data / "captions.jsonl", "--split", "val", "--predictions", tmp_path / "p.json"]
    expected = call("eval", model, "--task", "caption", *arguments)
    assert call("score", "--references", data / "captions.jsonl", "--predictions", tmp_path / "p.json") == expected


def test_score_on_cocos_own_example(call, shared):
    folder = shared / "data/coco_caption_metrics"
    files = ["--references", folder / "captions_val2014_subset_tokenized.json"]
    files += ["--predictions", folder / "captions_val2014_fakecap_results.json"]
    stored = json.loads((folder / "expected_scores.json").read_text())
    names = {"ROUGE-L": "ROUGE_L", "CIDEr": "CIDEr", **{f"BLEU-{n}": f"Bleu_{n}" for n in (1, 2, 3, 4)}}
    expected = {"n": 1000, **{ours: 100 * stored[theirs] for ours, theirs in names.items()}}
    assert call("score", *files, "--tokenized") == [pytest.approx(expected, abs=1e-6)]
    assert call("score", *files) == [pytest.approx(expected, abs=0.02)]


def test_eval_on_new_labels_is_zero_shot(call, model, data, tmp_path):
    for colour in ("red", "blue"):
        shutil.copytree(data / "classes" / colour, tmp_path / f"a {colour} wall")
    (metrics,) = call("eval", model, "--task", "classification", "--data", tmp_path, "--as", "retrieval")
    assert metrics == dict.fromkeys(
        ["top1", "top5", "balanced_accuracy", "recall/a blue wall", "recall/a red wall"], 100
    ) | {"n": 16}


def test_a_bad_file_is_reported_and_the_rest_are_done(model, data, tmp_path, capsys):
    shutil.copytree(data / "classes/red", tmp_path / "photos")
    (tmp_path / "photos/3.png").write_bytes(b"")
    assert main(["caption", str(model), str(tmp_path / "photos"), str(tmp_path / "gone.jpg"), "--json"]) == 1
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 7 and "3.png" in err and "gone.jpg" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("caption nowhere a.png", "nowhere does not exist"),
        ("caption {data} a.png", "not a model folder"),
        ("caption {model} {data}/classes --beams 0", "(--beams) is 0"),
        ("caption {model} {data}/classes --device tpu", "tpu"),
        ("caption {model} {data}/classes --as captoin", "Did you mean caption"),
        ("fill {model} nothing", "[MASK]"),
        ("eval {model} --task captions --data x", "Did you mean caption"),
        ("eval {model} --task caption --data {data}/captions.jsonl --split tset", "test"),
        ("train --config-file demmo", "Did you mean demo"),
    ],
)
def test_a_mistake_gets_one_message(model, data, capsys, arguments, message):
    assert main(arguments.format(model=model, data=data).split()) == 1
    out, err = capsys.readouterr()
    assert not out and message in err and len(err.splitlines()) == 1


def test_python_inputs_and_the_models_own_methods_agree(model, data):
    predictor, file = Predictor.from_pretrained(model, device="cpu"), data / "classes/blue/7.png"
    array = np.array(Image.open(file))
    features = predictor.embed([file, str(file), Image.open(file), array, torch.from_numpy(array)])
    assert_close(features, features[:1].expand(5, -1))
    loaded, processor = UniPerceiver.from_pretrained(model), UniPerceiverProcessor.from_pretrained(model)
    images, texts = processor(images=file), processor(text=["a blue wall", "red"])
    assert_close(loaded.get_image_features(**images), features[:1])
    assert_close(loaded.get_text_features(**texts), predictor.embed(texts=["a blue wall", "red"]))
    assert processor.batch_decode(loaded.generate(**images)) == predictor.caption(file)
    with pytest.raises(InputError, match="gone.png"):
        predictor.caption([file, "gone.png"])


def test_a_model_with_no_video_or_question_task_takes_both(data, tmp_path):
    projects.run(data, tmp_path, ["caption"])
    predictor = Predictor.from_pretrained(tmp_path / "run/model")
    assert len(predictor.caption([data / "red_test.mp4", data / "classes/red/0.png"])) == 2
    assert predictor.answer(data / "red_test.mp4", "what?", ["x", "y"])[0] in ("x", "y")
    assert isinstance(predictor.answer(data / "red_test.mp4", "what?")[0], str)
    with pytest.raises(InputError, match="--labels"):
        predictor.classify(data / "red_test.mp4")


def test_the_task_in_the_docs_trains_and_evaluates(call, data, tmp_path):
    (tmp_path / "verify.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/own-task.md").read_text(), re.S)[1]
    )
    plugin = ["--plugin", str(tmp_path / "verify.py")]
    overrides = ["TASKS.caption.TYPE=verify", "TASKS.caption.BATCH_SIZE=32"]
    overrides += ["SOLVER.MAX_ITER=250", "SOLVER.BASE_LR=2e-3"]
    assert (
        main(["train", "--config-file", str(projects.write_config(data, tmp_path, ["caption"])), *plugin, *overrides])
        == 0
    )
    (metrics,) = call(
        "eval", tmp_path / "run", *plugin, "--task", "verify", "--data", data / "captions.jsonl", "--split", "train"
    )
    assert metrics["accuracy"] > 90


def test_help_imports_no_torch():
    script = "import sys, uniperceiver.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("train_net --help", "--config-file"),
        ("eval_caption {model} --data {data}/captions.jsonl", "CIDEr"),
        ("eval_retrieval {model} --data {data}/captions.jsonl", "t2i_R@1"),
        ("inference {model} {data}/blue_test.mp4", "a blue wall"),
        ("inference fill {model} [MASK]", "mask 1"),
    ],
)
def test_tools_wrap_the_commands(model, data, capsys, monkeypatch, command, shown):
    monkeypatch.setattr(sys, "argv", command.format(model=model, data=data).split())
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(ROOT / f"tools/{sys.argv[0]}.py"), run_name="__main__")
    assert ending.value.code == 0 and shown in capsys.readouterr().out


def test_the_demo_runs_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--config-file", "demo", "SOLVER.MAX_ITER", "2", "TASKS.caption.DECODE.MAX_TOKENS", "2"]) == 0
    assert set(json.loads(Path("runs/demo/eval.json").read_text())) == {"caption", "retrieval", "classification"}
    assert Path("runs/demo/predictions/caption.png").exists()
