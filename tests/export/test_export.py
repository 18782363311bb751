import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from outside_models import SPECIAL, chat, shaken
from tiny import log_likelihoods
from torch.testing import assert_close

from uniperceiver import InputError, Predictor, fold
from uniperceiver.cli import main
from uniperceiver.config import load_config, train
from uniperceiver.export import ExportedModel, export, writing
from uniperceiver.model import PromptConfig, TaskCard, TokenConfig, TowerConfig
from uniperceiver.model.folding import fold_routes
from uniperceiver.search import Searcher
from uniperceiver.segments import Route, Segment

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

ROOT = Path(__file__).parents[2]
VARIANTS = tiny.VARIANTS | {
    "shared_experts": replace(
        tiny.CONFIG,
        shared=TowerConfig(sub_norm=True),
        experts=replace(tiny.CONFIG.experts, router="context", token=TokenConfig(shared_experts=1, shared_gate=True)),
    ),
    "towers": replace(
        tiny.CONFIG,
        feature_width=8,
        lead="token",
        image=replace(tiny.CONFIG.image, tower=TowerConfig(activation="quick_gelu"), pool="attention", lead_tokens=0),
        text=replace(
            tiny.CONFIG.text,
            tower=TowerConfig(activation="gelu_new", gated_mlp=True, sub_norm=True),
            causal=True,
            pool="last",
        ),
    ),
    "pooled_targets": replace(
        tiny.VARIANTS["late_text"],
        vocabulary="encoded",
        text=replace(tiny.CONFIG.text, first_layer=2, target_first_layer=3, pool="mean"),
    ),
}
# Tracing takes over a second for each layer of each graph, so the quick tests have few of both.
SHALLOW = replace(tiny.CONFIG, depth=1, experts=replace(tiny.CONFIG.experts, layers=(0,)))
RETRIEVAL = [Route.of("retrieval", side, reads=("image",), target=side == "text") for side in ("image", "text")]


def exported_copy(model, folder, **options):
    writing.write_graphs(model, folder, **options)
    return ExportedModel(folder)


def for_retrieval(config=SHALLOW):
    """A model with two graphs, which is quick to export."""
    return fold_routes(tiny.model(config), RETRIEVAL, ())


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    """For captions and matching, which between them need every kind of pass."""
    folder = tmp_path_factory.mktemp("exported")
    fold(trained, folder / "folded", ["caption", "retrieval"])
    export(folder / "folded", folder / "model")
    return folder / "model"


@pytest.fixture(scope="module")
def shallow_chat(tmp_path_factory):
    folder, (model, processor) = tmp_path_factory.mktemp("chat"), chat("Idefics3", 3, False, num_hidden_layers=1)
    shaken(model).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def assert_same(predict, source, exported):
    expected, found = (predict(Predictor.from_pretrained(each, device="cpu")) for each in (source, exported))
    assert found == [each if isinstance(each, str) else pytest.approx(each, abs=1e-4) for each in expected]


def test_captions_and_matches_are_as_before(trained, exported, data):
    files = [data / "classes/red/7.png", data / "classes/green/7.png"]
    assert_same(lambda each: [*each.caption(files), *each.match(files, ["a red wall", "blue"])], trained, exported)


def test_a_chat_model_reads_tiles_and_turns_as_before(shallow_chat, data, tmp_path):
    files = [data / "classes/red/7.png", data / "blue_test.mp4", data / "classes/green/7.png"]
    shown = [{"type": "image", "image": files[0]}, {"type": "text", "text": "or"}, {"type": "image", "image": files[2]}]
    turns = [("user", "a wall"), ("assistant", "red"), ("user", shown)]
    messages = [{"role": role, "content": content} for role, content in turns]

    def predict(each):
        replies = each.answer(files, ["why?", "what colour is the wall here?", "what?"], resolution=48, max_tokens=6)
        replies += [each.chat(messages[:1], max_tokens=5), each.chat(messages, max_tokens=5)]
        return [*replies, *(reply.logprobs for reply in replies)]

    export(shallow_chat, tmp_path / "out")
    assert_same(predict, shallow_chat, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "chat"])
@torch.no_grad()
def test_exported_equals_source_at_any_size(name, tmp_path):
    model = tiny.model(VARIANTS[name])
    copy = exported_copy(model, tmp_path)
    clips, ids = tiny.pixels(16).unflatten(0, (2, 8)), tiny.words(4, 24)
    mask = torch.arange(24) < torch.tensor([24, 1, 9, 17])[:, None]
    for run in (
        lambda each: each.get_image_features(tiny.pixels(5)),
        lambda each: each.get_image_features(clips),
        lambda each: each.get_text_features(ids, mask),
        lambda each: each.get_text_features(ids[:1, :1]),
        lambda each: each.generate(tiny.pixels(5), num_beams=4, return_dict_in_generate=True),
        lambda each: each.generate(clips, min_new_tokens=24, max_new_tokens=24, return_dict_in_generate=True),
        lambda each: each.generate(tiny.pixels(6), do_sample=True, generator=torch.Generator().manual_seed(0)),
    ):
        assert_close(run(copy), run(model), atol=1e-4, rtol=0)


def adapted(recipe, start, data, folder):
    """A model with low-rank experts, after two large steps."""
    task = {"captions": "caption", "search": "retrieval"}[recipe]
    keys = f"TASKS.{task}.MAX_LENGTH 20 SOLVER.PATIENCE 0 SOLVER.MAX_ITER 2 SOLVER.WARMUP_ITERS 0 SOLVER.BASE_LR 0.05"
    keys += f" TASKS.{task}.DTYPE float32"
    keys += " DATALOADER.CACHE_IMAGES False" + " TASKS.caption.DECODE.MAX_TOKENS 6" * (task == "caption")
    paths = ["DATA", data / "captions.jsonl", "MODEL.WEIGHTS", start, "OUTPUT_DIR", folder]
    train(load_config(f"adapt/{recipe}", [*map(str, paths), *keys.split()]))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_an_adapted_chat_model_captions_answers_and_classifies_as_before(family, outside, data, tmp_path):
    source, results = adapted("captions", outside[family], data, tmp_path / "run"), []
    written = export(source, tmp_path / "out")
    assert written.tasks == ["caption", "base"] and len(written.graphs) == 5  # Two for each, and the words.
    files = [data / "classes/red/7.png", data / "blue_test.mp4", data / "classes/green/7.png"]
    for each in map(Predictor.from_pretrained, (source, tmp_path / "out")):
        results.append(
            [
                *each.caption(files, beams=3, max_tokens=20),
                *each.caption(files, beams=3, max_tokens=6, task="base"),
                *each.caption(files[:1], prompt="", max_tokens=12),
                *each.answer(files, ["why?", "what colour is the wall here?", "what?"], resolution=48, max_tokens=9),
                each.chat([{"role": "user", "content": "a wall"}], max_tokens=5),
                *each.classify(files, ["red", "a blue wall"]),
            ]
        )
    assert results[1] == [each if isinstance(each, str) else pytest.approx(each, abs=1e-4) for each in results[0]]
    assert results[0][:3] != results[0][3:6]


@pytest.mark.slow
def test_a_chat_model_in_int8_stays_close(outside, tmp_path):
    export(outside["smolvlm"], tmp_path / "out", int8=True)
    models = [Predictor.from_pretrained(each).model for each in (outside["smolvlm"], tmp_path / "out")]
    pixels, texts = tiny.pixels(3, size=24), [[20, 31, 6], [270, 6]]
    expected, found = (log_likelihoods(each, pixels, texts, each.config.card("caption")) for each in models)
    assert_close(found, expected, atol=0, rtol=0.03)
    assert not found.equal(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "int8"), [("siglip", False), ("clip", False), ("siglip", True), ("clip", True)])
def test_an_adapted_contrastive_model_matches_and_classifies_as_before(family, int8, outside, data, tmp_path):
    source, files = adapted("search", outside[family], data, tmp_path / "run"), sorted(data.glob("classes/*/7.png"))
    assert export(source, tmp_path / "out", int8=int8).tasks == ["retrieval", "base"]
    expected, found = (
        [each.match(files, ["red", "a blue wall"], task=task) for task in ("retrieval", "base")]
        for each in map(Predictor.from_pretrained, (source, tmp_path / "out"))
    )
    assert_close(found, expected, atol=5e-2 if int8 else 1e-4, rtol=0)
    assert expected[0] != expected[1]


@pytest.mark.slow
@torch.no_grad()
def test_label_and_fc_prompts_are_kept(tmp_path):
    card = TaskCard("pets", "classification", labels=("a", "b", "c"), class_prompts=True)
    prompts = PromptConfig(target_tokens=2, classes=3, label=True, fc=True)
    model = fold_routes(tiny.model(replace(tiny.CONFIG, prompts=prompts, tasks=(card,))), RETRIEVAL, ["pets"])
    copy, classes = exported_copy(model, tmp_path), torch.tensor([2, 0])
    image, names = Segment(tiny.pixels(3), RETRIEVAL[0]), Segment(tiny.words(2, 4), RETRIEVAL[1], classes=classes)
    found, expected = (
        each.similarity(each.encode([image]), each.encode([names]), "classification", classes) for each in (copy, model)
    )
    assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_every_task_predicts_and_scores_as_before(trained, data, tmp_path):
    files = [data / "classes/red/7.png", data / "blue_test.mp4", data / "classes/green/7.png"]

    def predict(each):
        return [
            *each.caption(files),
            *each.answer(files, "what is it?"),
            *each.classify(files),
            *each.match(files, ["a red wall", "blue"]),
            *each.embed(files).tolist(),
            *each.fill("the [MASK] is [MASK]"),
            *each.classify_text("a u was fun"),
            each.evaluate("caption", data / "captions.jsonl").metrics,
            each.evaluate("vqa", data / "questions.jsonl").metrics,
        ]

    export(trained, tmp_path / "out")
    assert_same(predict, trained, tmp_path / "out")


def test_an_exported_model_indexes_and_searches(exported, data, tmp_path):
    photos = shutil.copytree(data / "classes", tmp_path / "photos")
    assert main(["index", str(exported), str(photos)]) == 0
    assert Searcher.open(photos).by_text("a green wall", 1)[0].file.parent.name == "green"


def test_graphs_are_plain_onnx_and_share_their_weights(trained, exported):
    assert not list(exported.glob("*.safetensors")) and "ONNX export in fp32" in (exported / "README.md").read_text()
    for graph in exported.glob("*.onnx"):
        onnx.checker.check_model(graph)
        assert {node.domain for node in onnx.load(graph).graph.node} == {""} and b".py" not in graph.read_bytes()
    places = [
        {tensor.external_data[1].value for tensor in graph.initializer if tensor.external_data}
        for path in exported.glob("*_encoder*.onnx")
        for graph in [onnx.load(path, load_external_data=False).graph]
    ]
    assert len(places) == 2 and set.intersection(*places)
    graph = json.loads((exported / "export.json").read_text())["tasks"]["retrieval"][0]
    session = onnxruntime.InferenceSession(exported / f"{graph}.onnx")
    (features,) = session.run(["features"], {"pixels": tiny.pixels(4)[:, None].numpy()})
    expected = Predictor.from_pretrained(trained, device="cpu").model.get_image_features(tiny.pixels(4))
    assert_close(torch.nn.functional.normalize(torch.from_numpy(features)), expected, atol=1e-4, rtol=0)


def test_int8_is_close_ignores_the_rest_of_the_batch_and_cannot_saturate(tmp_path):
    model, pixels = for_retrieval(), tiny.pixels(4)
    copy = exported_copy(model, tmp_path, int8=True)
    found, expected = copy.get_image_features(pixels), model.get_image_features(pixels)
    assert (found * expected).sum(dim=1).min() > 0.995 and (found - expected).abs().max() > 1e-4
    assert_close(copy.get_image_features(pixels[:1]), found[:1])
    graph = onnx.load(tmp_path / "image_encoder-0.onnx").graph
    stored = [onnx.numpy_helper.to_array(each) for each in graph.initializer if each.data_type == each.INT8]
    assert sum(node.op_type == "MatMulInteger" for node in graph.node) >= len(stored) == 4
    assert all(2 * 255 * int(abs(each).max()) < 2**15 for each in stored)


@pytest.mark.slow
def test_the_command_exports_a_folded_model(trained, data, tmp_path, capsys):
    fold(trained, tmp_path / "folded", ["caption"])
    out, picture = str(tmp_path / "out"), str(data / "classes/red/7.png")
    assert main(["export", str(tmp_path / "folded"), "--out", out, "--int8", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["tasks"] == ["caption"] and printed["cosine"] > 0.99
    assert main(["caption", out, picture]) == 0 and "red" in capsys.readouterr().out.split("png")[1]
    assert main(["match", out, picture, "--texts", "a"]) == 1 and "without the weights" in capsys.readouterr().err


def test_mistakes_in_a_command_are_named(trained, exported, data, tmp_path, capsys):
    for arguments, problem in [
        (["caption", exported, data / "red_test.mp4", "--dtype", "bfloat16"], "Leave out the device and dtype"),
        (["export", trained, "--out", exported], "already exists"),
        (["export", exported, "--out", tmp_path / "again"], "already exported"),
    ]:
        assert main(list(map(str, arguments))) == 1 and problem in capsys.readouterr().err


def test_what_no_graph_can_do_is_refused(exported, tmp_path):
    model = ExportedModel(exported)
    for run, problem in [
        (lambda: model.get_image_features(tiny.pixels(9)[None]), "at most 8 such frames"),
        (lambda: model.get_image_features(tiny.pixels(1, size=24)), "Pixels have shape"),
        (lambda: model.get_text_features(tiny.words(1, 600)), "has 600 tokens"),
        (lambda: model.generate(tiny.pixels(1), use_cache=False), "cannot run this pass"),
        (lambda: model([Segment(tiny.pixels(1), RETRIEVAL[0])], None), "only predicts"),
        (lambda: model.save_pretrained(tmp_path), "no PyTorch weights"),
    ]:
        with pytest.raises(InputError, match=problem):
            run()


def test_commands_that_need_the_weights_refuse_it(exported, trained, tmp_path, capsys):
    start = ["MODEL.WEIGHTS", exported, "OUTPUT_DIR", tmp_path / "run"]
    for arguments in (
        ["fold", exported, "--out", tmp_path / "folded"],
        ["inspect", exported, "--out", tmp_path / "report.html"],
        ["train", "--config-file", trained / "config.yaml", *start],
    ):
        assert main(list(map(str, arguments))) == 1 and "is an exported model" in capsys.readouterr().err


def test_damaged_files_and_a_missing_runtime_are_named(exported, tmp_path, monkeypatch):
    folder = shutil.copytree(exported, tmp_path / "copy")
    with (folder / "weights.data").open("r+b") as stream:
        stream.write(b"damage")
    with pytest.raises(InputError, match="weights.data is missing or damaged"):
        Predictor.from_pretrained(folder)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match="`onnx` extra"):
        Predictor.from_pretrained(exported)


@pytest.mark.slow
@pytest.mark.parametrize(("int8", "problem"), [(False, "differs from its source"), (True, "changes this model")])
def test_a_result_that_differs_is_not_kept(trained, tmp_path, monkeypatch, int8, problem):
    def spoiled(*arguments):
        model = fold_routes(*arguments)
        model.get_parameter("encoder.heads.shared.projection.weight").data.neg_()
        return model

    fold(trained, tmp_path / "folded", ["retrieval"])
    monkeypatch.setattr(writing, "fold_routes", spoiled)
    with pytest.raises(InputError, match=problem):
        export(tmp_path / "folded", tmp_path / "out", int8=int8)
    assert [each.name for each in tmp_path.iterdir()] == ["folded"]


_EARLIER = """
import json, sys
from uniperceiver import Predictor
from uniperceiver.export import export

source, out, *files = sys.argv[1:]
export(source, out)
old = Predictor.from_pretrained(out)
print(json.dumps([*old.caption(files, max_tokens=8), *old.answer(files, ["why?", "what is it?", ""])]))
"""


@pytest.mark.slow
def test_a_chat_model_that_44fd481_exported_captions_and_answers_as_it_did(shallow_chat, data, tmp_path):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    archive = subprocess.run(["git", "archive", "44fd481", "uniperceiver"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone whose history holds 44fd481")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as stream:
        stream.extractall(tmp_path, filter="data")
    files = [data / "classes/red/7.png", data / "classes/green/7.png", data / "blue_test.mp4"]
    command = [sys.executable, "-c", _EARLIER, shallow_chat, tmp_path / "out", *files]
    own = os.environ | {"PYTHONPATH": str(tmp_path), "HF_ASSETS_CACHE": str(tmp_path / "cache")}
    expected = json.loads(subprocess.run(command, cwd=tmp_path, env=own, stdout=subprocess.PIPE, check=True).stdout)
    assert "tokens" not in [each.name for each in onnx.load(tmp_path / "out/prompt_prefill.onnx").graph.input]

    new, questions = Predictor.from_pretrained(tmp_path / "out"), ["why?", "what is it?", ""]
    found = [*new.caption(files, max_tokens=8), *new.answer(files, questions)]
    # A random model also writes special tokens, which that release left out of the text.
    assert [re.sub("|".join(map(re.escape, SPECIAL)), "", each).strip() for each in found] == expected
    assert len(set(expected)) > 2
    shown = [{"type": "image", "image": file} for file in files[:2]]
    for content in ("a wall", [shown[0], {"type": "text", "text": "or"}, shown[1]]):
        with pytest.raises(InputError, match="earlier release"):
            new.chat([{"role": "user", "content": content}])
