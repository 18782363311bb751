"""The adapt/ recipes, on small random models of each family."""

import json
import shutil

import projects
import pytest
import torch
import transformers as hf
from outside_models import chat_inputs, cosines, written
from PIL import Image
from safetensors.torch import load_file
from tiny import log_likelihoods
from torch.testing import assert_close

from uniperceiver import InputError, Predictor, UniPerceiver, export_task, fold
from uniperceiver.cli import main
from uniperceiver.config import load_config, train
from uniperceiver.loading.locating import find_folder
from uniperceiver.model import Clips
from uniperceiver.model.captions import image_route, word_route
from uniperceiver.moe import matmul
from uniperceiver.run.build_solver import build_solver_config
from uniperceiver.run.train import build
from uniperceiver.segments import Route, Segment
from uniperceiver.store import DiskStore
from uniperceiver.tasks.frozen import Frozen

DATA = {"captions": "captions.jsonl", "answers": "questions.jsonl", "classes": "classes", "search": "captions.jsonl"}
NAMES = {"captions": "caption", "answers": "vqa", "classes": "classification", "search": "retrieval"}
LABELS = ["red", "green", "a blue wall"]


def adapt(recipe, start, data, folder, overrides="", dtype="float32", **options):
    """In floating point, in which results can equal those of a reference. With None, in the recipe's own dtype."""
    task = f"TASKS.{NAMES[recipe]}"
    short = f"{task}.DECODE.MAX_TOKENS 6" if recipe in ("captions", "answers") else ""
    keys = f"{task}.MAX_LENGTH 20 {short} SOLVER.PATIENCE 0 SOLVER.MAX_ITER 6 SOLVER.WARMUP_ITERS 0 SOLVER.BASE_LR 0.03"
    keys += " SOLVER.PRECISION fp32" + f" {task}.DTYPE {dtype}" * bool(dtype)
    paths = ["DATA", str(data / DATA[recipe]), "MODEL.WEIGHTS", str(start), "OUTPUT_DIR", str(folder)]
    train(load_config(f"adapt/{recipe}", [*paths, *keys.split(), *overrides.split()]), **options)
    return folder / "model"


def outputs(model, data, task):
    """Numbers that depend on every weight of a task."""
    predictor, files = Predictor.from_pretrained(model), [data / "classes/red/7.png", data / "classes/blue/7.png"]
    if task == "retrieval" or not predictor.model.config.chat:
        return torch.cat([predictor.embed(files, task=task), predictor.embed(texts=LABELS, task=task)])
    card = predictor.model.config.card("caption" if task == "base" else task, name=task)
    pixels = predictor.processor(images=files)["pixel_values"]
    return log_likelihoods(predictor.model, pixels, [[20, 31, 6], [270, 6]], card)


@pytest.fixture(scope="module")
def stages(outside, data, tmp_path_factory):
    """One chat model after each of the four recipes, and the model that it started from."""
    root, models = tmp_path_factory.mktemp("stages"), {"base": outside["idefics3"]}
    for recipe, name in NAMES.items():
        models[name] = adapt(recipe, [*models.values()][-1], data, root / recipe)
    return models


@pytest.fixture(scope="module")
def contrastive(outside, data, tmp_path_factory):
    root = tmp_path_factory.mktemp("contrastive")
    return {
        "siglip": adapt("classes", adapt("search", outside["siglip"], data, root / "first"), data, root / "siglip"),
        "clip": adapt("search", outside["clip"], data, root / "clip", "MOE.LAYERS all MOE.TOP_K 1"),
    }


def test_adding_a_task_changes_no_earlier_one_by_a_bit(stages, data):
    for task, model in stages.items():
        assert outputs(stages["retrieval"], data, task).equal(outputs(model, data, task)), task
    assert not outputs(stages["caption"], data, "caption").allclose(outputs(stages["base"], data, "base"))


@pytest.mark.skipif(not matmul.uses_onednn(torch.zeros(1)), reason="needs oneDNN")
def test_a_chat_model_packs_its_base_weights_once_and_writes_the_same(stages, data, monkeypatch):
    expected = outputs(stages["caption"], data, "caption")
    monkeypatch.setattr(matmul, "_LEAST_WEIGHTS", 1)
    assert_close(outputs(stages["caption"], data, "caption"), expected, atol=1e-4, rtol=0)
    encoder, routes = (
        UniPerceiver.from_pretrained(stages["caption"]).encoder,
        [image_route("caption"), word_route("caption")],
    )
    with torch.no_grad():
        image, words = (each[-1] for each in encoder.routing(routes).choices.values())
    assert image is words and all(isinstance(each.base, matmul.Packed) for each in words)


def test_a_pretrained_model_scores_words_as_its_source_does(stages, monkeypatch):
    monkeypatch.setattr(matmul, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(matmul, "onednn_linear", None)
    model = UniPerceiver.from_pretrained(stages["base"]).requires_grad_(False)
    table = model.encoder.word_table
    with torch.no_grad():
        assert model.similarity(table[:4], None, "caption").equal(torch.nn.functional.linear(table[:4], table))


def test_a_contrastive_model_keeps_its_start_and_earlier_tasks(contrastive, outside, data):
    last, first = contrastive["siglip"], contrastive["siglip"].parents[1] / "first"
    assert outputs(last, data, "base").equal(outputs(outside["siglip"], data, "base"))
    assert outputs(last, data, "retrieval").equal(outputs(first, data, "retrieval"))
    assert not outputs(last, data, "retrieval").allclose(outputs(last, data, "base"))


@pytest.mark.parametrize(
    "keys", ["", "MOE.ROUTER attribute MOE.TOP_K 1", "MOE.ROUTER modality MOE.TOWERS [image,text]"]
)
def test_step_zero_is_the_starting_model(outside, data, tmp_path, keys):
    model = adapt("captions", outside["idefics3"], data, tmp_path, f"SOLVER.MAX_ITER 0 {keys}")
    assert outputs(model, data, "caption").equal(outputs(outside["idefics3"], data, "base"))


@pytest.mark.parametrize(("recipe", "family"), [("captions", "idefics3"), ("search", "siglip")])
def test_step_zero_reads_clips_as_the_starting_model_does(outside, data, tmp_path, recipe, family):
    ours = Predictor.from_pretrained(adapt(recipe, outside[family], data, tmp_path, "SOLVER.MAX_ITER 0")).model.config
    assert ours.card(NAMES[recipe], "video").clips == ours.card(NAMES[recipe], "video", "base").clips != Clips()


def test_cached_texts_give_the_plain_features_and_a_damaged_one_is_encoded_again(contrastive, tmp_path):
    predictor = Predictor.from_pretrained(contrastive["siglip"].parents[1] / "first")
    model, route = predictor.model, Route.of("retrieval", "text", reads=("image",), target=True)
    cache, texts = (
        Frozen(model, store := DiskStore(tmp_path), ["texts"]).texts,
        predictor.processor(text=LABELS)["input_ids"],
    )
    with torch.no_grad():
        expected = model.encode([Segment(texts, route)])
        for rows in ([0, 1], [2, 1, 0], [0, 1, 2]):
            assert_close(model.encode([cache(Segment(texts[rows], route))]), expected[rows])
            files = sorted(store.files())
            assert len(files) == len(rows) and all(load_file(file) for file in files)
            files[0].write_bytes(b"cut")


def test_only_an_untouched_start_is_called_base(outside, data, tmp_path):
    model = adapt(
        "search", outside["siglip"], data, tmp_path, "MOE.RANK 0 MOE.TOWERS [] MOE.ROUTER none SOLVER.MAX_ITER 1"
    )
    assert [card.name for card in Predictor.from_pretrained(model).model.config.tasks] == [
        "retrieval",
        "classification",
    ]


def test_class_prompts_stay_with_the_earlier_task(data, tmp_path):
    projects.run(data, tmp_path, ["classification"], "MOE.ROUTER none PROMPT.FC true PROMPT.LABEL true")
    model, file = adapt("search", tmp_path / "run", data, tmp_path / "adapted"), data / "classes/red/7.png"
    before, after = (Predictor.from_pretrained(each) for each in (tmp_path / "run", model))
    assert after.classify(file) == after.classify(file, task="base") == before.classify(file)


def test_a_finished_recipe_scores_its_own_model_again(stages, data, caplog):
    folder = stages["caption"].parent
    adapt("captions", stages["base"], data, folder, eval_only=True)
    assert f"Starting from {folder / 'model'}" in caplog.text and not (folder / "eval_only").exists()


def test_a_task_that_is_taught_again_goes_on_from_where_it_was(stages, data, tmp_path):
    again = adapt("captions", stages["vqa"], data, tmp_path, "SOLVER.MAX_ITER 0 NAME caption")
    assert_close(outputs(again, data, "caption"), outputs(stages["caption"], data, "caption"))


def test_a_dense_model_of_our_own_stays_available_as_base(data, tmp_path):
    projects.run(data, tmp_path, ["retrieval"], "MOE.ROUTER none")
    model = adapt("search", tmp_path / "run", data, tmp_path / "adapted")
    assert outputs(model, data, "base").equal(outputs(tmp_path / "run", data, "retrieval"))


@pytest.mark.parametrize(("recipe", "family"), [("captions", "idefics3"), ("search", "siglip")])
def test_cached_equals_uncached_and_resumed_equals_uninterrupted(outside, data, tmp_path, recipe, family, request):
    whole = request.getfixturevalue("stages")["caption"] if recipe == "captions" else None
    whole = whole or request.getfixturevalue("contrastive")["siglip"].parents[1] / "first/model"
    with pytest.MonkeyPatch.context() as patch:  # That run must have left every picture in the cache.
        patch.setattr("uniperceiver.model.encoder.Encoder.encode_image", None)
        warm = request.getfixturevalue("tmp_path_factory").mktemp("warm")
        adapt(recipe, outside[family], data, warm, "SOLVER.MAX_ITER 0")
    keys = "DATALOADER.CACHE_IMAGES false SOLVER.CHECKPOINT_PERIOD 3"
    adapt(recipe, outside[family], data, tmp_path, keys)
    shutil.rmtree(tmp_path / "model")
    shutil.rmtree(tmp_path / "checkpoints/step_0000006")
    resumed = adapt(recipe, outside[family], data, tmp_path, keys, resume=True)
    assert_close(outputs(resumed, data, NAMES[recipe]), outputs(whole, data, NAMES[recipe]), atol=1e-3, rtol=0)


def test_a_result_holds_only_what_was_learned_and_names_its_start(outside, data, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))  # With no other copy.
    start = shutil.copytree(outside["clip"], tmp_path / "clip")
    model = adapt("search", start, data, tmp_path / "run")
    loaded, base = UniPerceiver.from_pretrained(model), json.loads((model / "config.json").read_text())["base"]
    roles = [loaded.roles[name] for name in load_file(model / "model.safetensors")]
    assert roles and all(role.expert is not None or role.place == "gates" for role in roles)
    assert (base["id"], base["commit"]) == ("../../clip", None)
    shutil.rmtree(find_folder(start))
    assert_close(UniPerceiver.from_pretrained(model).state_dict(), loaded.state_dict())
    hf.CLIPModel(hf.CLIPConfig.from_pretrained(start)).save_pretrained(start)
    with pytest.raises(InputError, match="no longer those that it started from"):
        UniPerceiver.from_pretrained(model)


def test_folding_a_task_gives_the_size_of_the_starting_model(stages, contrastive, outside, data, tmp_path):
    for model, start, task in [(stages["vqa"], "idefics3", "vqa"), (contrastive["clip"], "clip", "retrieval")]:
        folded = fold(model, tmp_path / task, [task])
        assert folded.bytes_after == sum(
            each.nbytes for each in UniPerceiver.from_pretrained(outside[start]).parameters()
        )
        assert_close(outputs(tmp_path / task, data, task), outputs(model, data, task))


def load(kind, folder, start, format):
    if format == "transformers":
        return kind.from_pretrained(folder).requires_grad_(False)
    from peft import PeftModel

    return PeftModel.from_pretrained(kind.from_pretrained(start), folder)


@pytest.mark.parametrize("format", ["transformers", "peft"])
def test_an_exported_chat_task_gives_our_outputs(stages, data, tmp_path, format):
    model, image = stages["retrieval"], Image.open(data / "classes/red/7.png")
    assert main(["export", str(model), "--format", format, "--as", "vqa", "--out", str(tmp_path)]) == 0
    theirs = load(hf.AutoModelForImageTextToText, tmp_path, stages["base"], format)
    processor, ours = hf.Idefics3Processor.from_pretrained(tmp_path, backend="pil"), Predictor.from_pretrained(model)
    assert not processor.image_processor.do_image_splitting
    card = ours.model.config.card("vqa")
    assert ours.answer(image, "what?") == [written(theirs, processor, image, f"what?\n{card.prompt}", 6)]
    inputs = chat_inputs(processor, [image], card.prompt)
    expected = theirs(**inputs).logits[0, -1].log_softmax(0)
    assert_close(
        log_likelihoods(ours.model, inputs.pixel_values, [[i] for i in range(300)], card)[0],
        expected,
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("format", ["transformers", "peft"])
@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_an_exported_contrastive_task_gives_our_cosines(contrastive, outside, data, tmp_path, family, format):
    images = [Image.open(data / "classes/red/7.png")]
    export_task(contrastive[family], tmp_path, task="retrieval", format=format)
    expected = cosines(load(hf.AutoModel, tmp_path, outside[family], format), tmp_path, images, LABELS)
    found = Predictor.from_pretrained(contrastive[family]).match(images, LABELS)[0]
    assert_close(torch.tensor([list(found.values())]), expected, atol=1e-4, rtol=0)


def test_what_cannot_be_exported_or_added_is_refused(stages, outside, data, tmp_path):
    with pytest.raises(InputError, match="would change the tasks.*MODEL.IMAGE.SIZE"):
        adapt("search", outside["siglip"], data, tmp_path / "c", "MODEL.IMAGE.SIZE 48")
    borrower = "TASKS.other.TYPE retrieval TASKS.other.ROUTE retrieval TASKS.other.MAX_LENGTH 20 SOLVER.MAX_ITER 0"
    shared = adapt("search", outside["siglip"], data, tmp_path / "d", borrower)
    with pytest.raises(InputError, match="would change other, which shares its route"):
        adapt("search", shared, data, tmp_path / "e", "NAME retrieval")
    projects.run(data, tmp_path / "f", ["retrieval"], "MOE.ROUTER none SOLVER.MAX_ITER 0")
    with pytest.raises(InputError, match="has never learned to write"):
        adapt("captions", tmp_path / "f/run", data, tmp_path / "g")
    with pytest.raises(InputError, match="different weights in the text tower"):
        export_task(stages["retrieval"], tmp_path / "out", task="retrieval")
    with pytest.raises(InputError, match="--as"):
        export_task(stages["retrieval"], tmp_path / "out")
    with pytest.raises(InputError, match="would change the tasks.*MODEL.IMAGE.SIZE"):
        adapt("answers", stages["caption"], data, tmp_path / "a", "MODEL.IMAGE.SIZE 48")
    with pytest.raises(InputError, match="ROUTE would change the task caption"):
        adapt("answers", stages["caption"], data, tmp_path / "b", "TASKS.vqa.ROUTE caption")


@pytest.mark.parametrize(("rate", "helps"), [(0.01, True), (30, False)])
def test_the_model_with_the_lowest_validation_loss_is_kept(outside, data, tmp_path, rate, helps):
    start = adapt("captions", outside["idefics3"], data, tmp_path / "first", "SOLVER.MAX_ITER 12")
    model = adapt(
        "captions",
        start,
        data,
        tmp_path / "run",
        f"NAME caption SOLVER.PATIENCE 9 SOLVER.MAX_ITER 3 SOLVER.BASE_LR {rate}",
    )
    is_unchanged = outputs(model, data, "caption").allclose(outputs(start, data, "caption"))
    assert is_unchanged != helps

    predictor, rows = Predictor.from_pretrained(model), (data / DATA["captions"]).read_text().splitlines()
    total = count = 0
    for row in (row for row in map(json.loads, rows) if row["split"] == "val"):
        texts = [[*predictor.processor.tokenizer.encode(f" {text}"), 6] for text in row["captions"]]
        pixels = predictor.processor(images=data / row["file"])["pixel_values"]
        total -= log_likelihoods(predictor.model, pixels, texts, predictor.model.config.card("caption")).sum().item()
        count += sum(map(len, texts))
    logged = projects.logged(tmp_path)[-1]["val/caption/loss"]
    assert logged > total / count if is_unchanged else logged == pytest.approx(total / count, abs=1e-4)


@pytest.mark.parametrize(
    ("photos", "towers", "batch"), [(20, "text", 8), (300, "text", 30), (3000, "text", 256), (3000, "image,text", 32)]
)
def test_search_takes_its_batch_and_rate_from_the_amount_of_data(outside, tmp_path, photos, towers, batch):
    rows = [{"file": f"{index}.png", "captions": ["a wall"]} for index in range(photos)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for row in rows:
        (tmp_path / row["file"]).write_text(row["file"])  # They are never decoded.
    keys = f"DATA {tmp_path}/rows.jsonl MODEL.WEIGHTS {outside['siglip']} MOE.TOWERS [{towers}] SOLVER.PATIENCE 0"
    config = load_config("adapt/search", f"{keys} TASKS.retrieval.VAL_FRACTION 0".split())
    sharded, _, tasks = build(config)
    assert tasks[0].batch_size == batch
    assert build_solver_config(config, sharded.model.config, tasks).base_lr == pytest.approx(3e-3 * batch / 256)
