"""Teaching a chat model conversations and fields, with tiles."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from ranks import on_ranks
from torch.testing import assert_close

from uniperceiver import InputError, Predictor, UniPerceiver, export_task, fold
from uniperceiver.cli import main
from uniperceiver.config import load_config, train
from uniperceiver.fields import confidence
from uniperceiver.model.captions import image_route
from uniperceiver.model.encoder import Encoder
from uniperceiver.segments import Segment
from uniperceiver.tasks import fields

SIZES = [(20, 60), (10, 10), (50, 22), (40, 40)]
SHORT = "SOLVER.PATIENCE 0 SOLVER.MAX_ITER 3 SOLVER.EVAL_PERIOD 3 SOLVER.PRECISION fp32 SOLVER.LOG_PERIOD 1"
SHORT += " SOLVER.WARMUP_ITERS 0 EVAL.BEFORE false"
ANSWERS = "TASKS.vqa.DECODE.MAX_TOKENS 3 TASKS.vqa.BATCH_SIZE 4 TASKS.vqa.EVAL_BATCH_SIZE 2 TASKS.vqa.DTYPE float32"


def write_rows(folder, rows):
    folder.mkdir(exist_ok=True)
    for number in range(24):
        width, height = SIZES[number % 4]
        pixels = np.random.default_rng(number).integers(0, 256, (height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def chat(number):
    """With no, one or two pictures, and one or two questions."""
    images = [f"{2 * number + at}.png" for at in range(number % 3)]
    turns = [("user", "<image>" * len(images) + f"what colour {number}"), ("assistant", "red")]
    turns += [("user", "why"), ("assistant", "a wall")] * (number % 2)
    messages = [{"role": role, "content": text} for role, text in turns]
    return {"images": images, "messages": messages, "split": "train" if number < 8 else "val"}


def run(recipe, start, rows, folder, keys=""):
    paths = ["DATA", rows, "MODEL.WEIGHTS", start, "OUTPUT_DIR", folder]
    return train(load_config(f"adapt/{recipe}", [*map(str, paths), *SHORT.split(), *keys.split()]))


def run_each(start, rows, folder, layouts):
    return [run("answers", start, rows, folder / name, f"{ANSWERS} {keys}") for name, keys in layouts.items()]


def logged(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [[line["loss"], line["grad_norm"]] for line in lines if "loss" in line]


def assert_same(found, expected):
    assert_close(logged(found), logged(expected), atol=1e-5, rtol=1e-4)
    assert (found / "predictions/vqa.json").read_text() == (expected / "predictions/vqa.json").read_text()


@pytest.fixture(scope="module")
def chats(outside, tmp_path_factory):
    """A starting model, its data, and a plain run on them."""
    folder = tmp_path_factory.mktemp("chats")
    rows = write_rows(folder / "data", map(chat, range(12)))
    run_each(outside["idefics3"], rows, folder, {"plain": "DATALOADER.CACHE_IMAGES false"})
    return outside["idefics3"], rows, folder / "plain"


def test_the_cache_recomputation_and_microbatches_change_nothing(chats, tmp_path, caplog):
    start, rows, plain = chats
    layouts = {"cached": "", "recomputed": "RECOMPUTE.BLOCKS -1 SOLVER.ACCUMULATE 4 DATALOADER.CACHE_IMAGES false"}
    run_each(start, rows, tmp_path, layouts)
    for name in layouts:
        assert_same(tmp_path / name, plain)
    assert "8 training samples, 6 to score" in caplog.text  # A chat is learned once, and scored by the question.
    card = Predictor.from_pretrained(plain).model.config.card("vqa")
    assert (card.resolution, card.enlarge) == (50, False)


def test_layouts_change_nothing(chats, tmp_path):
    start, rows, plain = chats
    layouts = {"data": "", "shard": "PARALLEL.SHARD 2", "expert": "PARALLEL.EXPERT 2"}
    layouts |= {"pipeline": "PARALLEL.PIPELINE 2 SOLVER.ACCUMULATE 2"}
    on_ranks(2, run_each, start, rows, tmp_path, layouts)
    for name in layouts:
        assert_same(tmp_path / name, plain)


def test_experts_on_the_text_alone(chats, tmp_path, monkeypatch, store):
    """The picture's keys are the base model's: kept or not, under any layout, and after folding."""
    start, rows, plain = chats
    run_each(start, rows, tmp_path, {"text": "MOE.SEGMENTS text DATALOADER.CACHE_IMAGES false"})
    questions, passes, prefill = [x for x in map(chat, range(12)) if len(x["messages"]) == 2], [], Encoder.prefill
    monkeypatch.setattr(
        Encoder, "prefill", lambda self, parts, *rest: passes.append(parts) or prefill(self, parts, *rest)
    )
    layouts = {"kept": "MOE.SEGMENTS text", "anew": "MOE.SEGMENTS text DATALOADER.CACHE_IMAGES false"}
    run_each(start, write_rows(tmp_path / "questions", questions), tmp_path, layouts)
    assert_same(tmp_path / "kept", tmp_path / "anew")
    assert 0 < sum(len(parts[0]) for parts in passes if len(parts) == 1) <= len(questions)  # Each picture once.
    on_ranks(2, run_each, start, rows, tmp_path, {"split": "MOE.SEGMENTS text PARALLEL.PIPELINE 2 SOLVER.ACCUMULATE 2"})
    assert_same(tmp_path / "split", tmp_path / "text")
    fold(tmp_path / "text", tmp_path / "folded")
    photo, replies = rows.with_name("0.png"), []
    for model, task in ((tmp_path / "text", "vqa"), (tmp_path / "folded", "vqa"), (tmp_path / "text", "base")):
        replies.append(Predictor.from_pretrained(model).answer(photo, "why", max_tokens=3, task=task)[0].logprobs)
    assert replies[0] == pytest.approx(replies[1], abs=1e-4) and replies[0] != pytest.approx(replies[2], abs=1e-4)

    def picture_states(folder, task):
        model = UniPerceiver.from_pretrained(folder)
        return model.encode([Segment(torch.ones(1, 3, 24, 24), image_route(task))])

    assert picture_states(tmp_path / "text", "vqa").equal(picture_states(tmp_path / "text", "base"))
    assert not picture_states(plain, "vqa").allclose(picture_states(plain, "base"))

    with pytest.raises(InputError, match="adapt/answers MODEL.WEIGHTS .* NAME vqa MOE.SEGMENTS all"):
        export_task(tmp_path / "text", tmp_path / "plain")
    run_each(tmp_path / "text", rows, tmp_path, {"all": "NAME vqa MOE.SEGMENTS all"})
    assert export_task(tmp_path / "all", tmp_path / "plain").task == "vqa"


def test_experts_in_the_image_tower_take_cached_tiles(chats, tmp_path):
    keys = "MOE.TOWERS [image,text] MOE.LAYERS [1,3]"
    run_each(*chats[:2], tmp_path, {"cached": keys, "plain": f"{keys} DATALOADER.CACHE_IMAGES false"})
    assert_same(tmp_path / "cached", tmp_path / "plain")


def test_a_damaged_cache_entry_is_made_again(chats, tmp_path, store):
    run_each(*chats[:2], tmp_path, {"first": ""})
    for entry in store.glob("*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:-16] + bytes(16))
    run_each(*chats[:2], tmp_path, {"second": ""})
    assert_same(tmp_path / "second", chats[2])


def test_long_answers_are_learned_whole_and_too_long_ones_are_named(outside, tmp_path):
    answer = " ".join(map(str, range(40)))
    rows = [{"image": f"{number}.png", "question": "what", "answer": answer} for number in range(4)]
    keys = "SOLVER.MAX_ITER 1 SOLVER.EVAL_PERIOD 0 TASKS.vqa.VAL_FRACTION 0"
    late = write_rows(tmp_path / "data", [*rows[:2], rows[2] | {"question": "why " * 250_000}])
    with pytest.raises(InputError, match=r"rows.jsonl.*3 has [\d,]+ tokens, but the model reads at most 600"):
        run("answers", outside["idefics3"], late, tmp_path / "run", keys)
    run("answers", outside["idefics3"], write_rows(tmp_path / "data", rows), tmp_path / "run", keys)
    predictor = Predictor.from_pretrained(tmp_path / "run")
    card, tokens = predictor.model.config.card("vqa"), len(predictor.processor.tokenizer.encode(answer))
    assert min(card.max_length, card.decoding.max_tokens, card.decoding.taught_tokens) > tokens > 64


def test_a_model_with_few_positions_is_taught_and_tells_long_labels_apart(outside, data, tmp_path):
    run("classes", outside["clip"], data / "classes", tmp_path / "run", "SOLVER.MAX_ITER 1")
    predictor, photo = Predictor.from_pretrained(tmp_path / "run"), data / "classes/red/0.png"
    assert len(set(predictor.classify(photo, ["a" * 15 + "b", "a" * 15 + "c"])[0].values())) == 2
    with pytest.raises(InputError, match="differ only after the 38 tokens"):
        predictor.classify(photo, ["a" * 50 + "b", "a" * 50 + "c"])


def test_classify_encodes_its_labels_once(outside, data, monkeypatch):
    from uniperceiver.tasks import Task

    calls, encode = [], Task.encode_texts
    monkeypatch.setattr(Task, "encode_texts", lambda *arguments: calls.append(1) or encode(*arguments))
    assert main(["classify", str(outside["clip"]), str(data / "classes"), "--labels", "a", "b", "--batch-size=1"]) == 0
    assert len(calls) == 1


def test_sparse_fields_have_room_for_their_nulls_and_are_not_scored_in_sample(outside, tmp_path, monkeypatch):
    rows = [{"image": f"{at}.png", "fields": {f"field_number_{at}": True}} for at in range(12)]
    fitted_on, fit = [], fields.fit_known
    monkeypatch.setattr(fields, "fit_known", lambda *given: fitted_on.append(len(given[0])) or fit(*given))
    keys = "SOLVER.MAX_ITER 1 TASKS.fields.RESOLUTION 24"
    run("fields", outside["idefics3"], write_rows(tmp_path / "data", rows), tmp_path / "run", keys)
    scored = json.loads((tmp_path / "run/predictions/fields.json").read_text())
    assert all(row["finish_reason"] == "stop" and len(row["fields"]) == 12 for row in scored)
    assert fitted_on == [len(scored) - 1] * len(scored) + [len(scored)]


def test_fields_from_data_to_rows(outside, tmp_path, capsys, monkeypatch):
    options = {
        "shop": {"enum": ["a secret", "b", None]},
        "n": {"type": ["integer", "null"], "maximum": 9, "minimum": 0},
    }
    rows = [{"image": f"{at}.png", "fields": {"n": at % 3, "shop": "a secret"}} for at in range(24)]
    rows = [row | {"split": "test" if at < 4 else "train"} for at, row in enumerate(rows)]
    data, schema = write_rows(tmp_path / "data", rows), tmp_path / "schema.json"
    schema.write_text(json.dumps({"type": "object", "properties": options, "required": ["shop", "n"]}))
    known = (confidence.KnownField("shop", ("in training only",), 0.0),)
    monkeypatch.setattr(fields, "fit_known", lambda *_: known)
    keys = f"TASKS.fields.SCHEMA {schema} SOLVER.BASE_LR 0.02"
    scores = run("fields", outside["idefics3"], data, tmp_path / "run", keys)["fields"]
    assert scores.keys() >= {"accuracy", "exact", "accuracy/shop", "calibration_error"}

    # What the run scored is what the commands give.
    predictor, scored = (
        Predictor.from_pretrained(tmp_path / "run"),
        json.loads((tmp_path / "run/predictions/fields.json").read_text()),
    )
    assert "/shop" in predictor.model.config.card("fields").calibration.terms
    for row, found in zip(scored, predictor.extract([each["file"] for each in scored]), strict=True):
        assert found.fields == row["fields"] and found.confidence == pytest.approx(row["confidence"], abs=1e-3)
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "run"), "--task", "fields", "--data", str(data), "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == pytest.approx(scores, abs=0.1) and "of those, right" in printed.err

    # The known values stay behind when the model's folder travels, and go on to a later stage.
    assert not any(b"in training only" in each.read_bytes() for each in (tmp_path / "run/model").iterdir())
    assert (
        Predictor.from_pretrained(shutil.copytree(tmp_path / "run/model", tmp_path / "a/b"))
        .fields_task(None, None)
        .known
        is None
    )
    run_each(tmp_path / "run", write_rows(tmp_path / "chats", map(chat, range(12))), tmp_path, {"later": ""})
    assert Predictor.from_pretrained(tmp_path / "later").fields_task(None, None).known.fields == known

    # Scoring again keeps the calibration, and going on with other fields keeps the schema.
    paths = f"DATA {data} MODEL.WEIGHTS {outside['idefics3']} OUTPUT_DIR {tmp_path / 'run'} {SHORT} {keys}"
    assert train(load_config("adapt/fields", paths.split()), eval_only=True)["fields"] == pytest.approx(scores, abs=0.1)
    more = write_rows(tmp_path / "more", [{"image": f"{at}.png", "fields": {"z": True}} for at in range(4, 12)])
    run(
        "fields",
        tmp_path / "run",
        more,
        tmp_path / "on",
        "NAME fields SOLVER.MAX_ITER 1 TASKS.fields.DECODE.MAX_TOKENS 9",
    )
    continued = Predictor.from_pretrained(tmp_path / "on").fields_task(None, None).schema["properties"]
    assert continued == options | {"z": {"type": ["boolean", "null"]}}

    misfit = write_rows(tmp_path / "data", [*rows, {"image": "5.png", "fields": {"n": 12}, "split": "train"}])
    with pytest.raises(InputError, match=r'25 does not fit the schema, at the end of: \{"shop": null, "n": 12'):
        run("fields", outside["idefics3"], misfit, tmp_path / "misfit", keys + " TASKS.fields.VAL_FRACTION 0")
