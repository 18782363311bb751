"""Converted checkpoints against the original's outputs."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tiny import hidden_states

from uniperceiver import InputError, Predictor, UniPerceiver, UniPerceiverProcessor
from uniperceiver.cli import folders
from uniperceiver.cli.parser import parse
from uniperceiver.inputs.video import frame_indices
from uniperceiver.inputs.views import load_views
from uniperceiver.model import Clips, captions
from uniperceiver.segments import Attributes, Route, Segment

BPE = "data/clip_bpe"
CASES = ["dense", "moe", "moe_ds", "moe_prompt", "moe_prompt_cls", "moe_variants"]
IMAGE = Route.of("task", "image", reads=("image",))
NAME = Route.of("task", "text", reads=("image",), target=True)
TEXT = Route.of("task", "text", reads=("text",))


def convert(checkpoint, config, *flags):
    arguments = ["convert", checkpoint, "--config-file", config, "--device", "cpu", *flags]
    folders.convert(parse(list(map(str, arguments))))


@pytest.fixture(scope="module")
def converted(shared, tmp_path_factory):
    @functools.cache
    def folder(case):
        source, out = shared / "reference" / case, tmp_path_factory.mktemp(case)
        convert(source / "checkpoint.pth", source / "config.yaml", "--bpe", shared / BPE, "--out", out)
        return out

    return folder


def padded(processor, texts):
    encoded = processor(text=texts)
    return encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, -1)


def text(ids, route, read=None, classes=None):
    return Segment(ids.clamp(min=0), route, real=ids >= 0, read=read, classes=classes)


def gate_arrays(model, attributes):
    routes = [Route("task", Attributes(*map(bool, row))) for row in attributes.tolist()]
    choices = model.encoder.gates(routes).choices
    used = {"qkv_proj": "qkv", "linear1": "up"} | (
        {} if model.config.experts.share_mlp_decision else {"linear2": "down"}
    )
    for layer in model.config.experts.layers:
        for theirs, ours in used.items():
            decisions = [getattr(choices[route][layer], ours) for route in routes]
            yield f"gate.{layer}.{theirs}.indices", torch.tensor([each.experts for each in decisions])
            yield f"gate.{layer}.{theirs}.weights", torch.stack([each.weights for each in decisions])


def classification_arrays(model, processor, lists, images):
    ids, classes = padded(processor, lists["class_names"]), torch.arange(len(lists["class_names"]))
    names = text(ids, NAME, classes=classes)
    yield "class_names.ids", ids
    card = model.config.card("classification")
    for pixels_name, logits_name, crop in [("pixels_zoom", "logits", card.crop), ("pixels", "logits_no_zoom", 1.0)]:
        pixels = processor(images, crop=crop)["pixel_values"]
        features = model([Segment(pixels, IMAGE)], names)
        yield f"image.{pixels_name}", pixels
        yield f"image_cls.{logits_name}", model.similarity(*features[:2], card.temperature_name, classes)
    yield "trace.image", hidden_states(model, [Segment(pixels[:1], IMAGE)])[:, 0]
    yield "trace.class_name", hidden_states(model, [names[2:3]])[:, 0]
    yield "init.spatial_pos", UniPerceiver(model.config).encoder.embeddings.image.spatial


def word_arrays(name, logits, labels, columns, smoothing, weight):
    yield f"{name}.logits", logits[:, columns]
    yield f"{name}.logsumexp", logits.logsumexp(dim=1)
    yield f"{name}.argmax", logits.argmax(dim=1)
    yield f"{name}.loss", weight * F.cross_entropy(logits, labels, label_smoothing=smoothing)


def other_arrays(model, processor, lists, got, given):
    for name in ("action_names", "texts", "captions", "text_cls_inputs", "text_cls_answers"):
        yield f"{name}.ids", padded(processor, lists[name])
    pixels, columns = got["image.pixels"], given["vocab.columns"]
    clips, crops = (
        torch.cat(
            [load_views(clip, processor.image_format, Clips(3, crops=count), 1.0) for clip in given["video.frames"]]
        )
        for count in (1, 3)
    )
    yield "video.pixels", clips
    yield "video.pixels_3crop", crops
    features = model([Segment(crops, IMAGE)], text(got["action_names.ids"], NAME))
    yield (
        "video_cls.logits",
        model.similarity(*features[:2], model.config.card("classification", "video").temperature_name),
    )
    yield "video_cls.probabilities", got["video_cls.logits"].softmax(dim=1).unflatten(0, (2, 3)).mean(dim=1)

    yield "retrieval.image", model.get_image_features(pixels)
    yield "retrieval.video", model.get_image_features(clips)
    yield "retrieval.text", model.get_text_features(**processor(text=lists["texts"]))
    logits = model.similarity(got["retrieval.image"], got["retrieval.text"], "retrieval")
    yield "retrieval.logits", logits
    yield "retrieval.loss", sum(F.cross_entropy(x, torch.arange(4), label_smoothing=0.1) for x in (logits, logits.T))

    yield "vocab.features", model.vocabularies.get("task")[columns]
    labels, marker = given["mlm.labels"], model.config.text.marker_id
    yield "mlm.ids", padded(processor, lists["mlm_texts"]).masked_fill(labels >= 0, marker)
    logits = model.word_logits([text(got["mlm.ids"], TEXT, labels >= 0)], model.config.card("masked_words", "text"))
    yield from word_arrays("mlm", logits, labels[labels >= 0], columns, 0.0, 0.5)
    ids = got["text_cls_inputs.ids"]
    features = model([text(ids, TEXT, ids == marker)], text(got["text_cls_answers.ids"], Route.of_words("task")))
    yield "text_cls.logits", model.similarity(*features[:2], "masked_words")

    rows = [[row[row >= 0].tolist()] for row in got["captions.ids"]]
    words, labels = captions.teacher_forced(model.config, "task", rows)
    sequence = [Segment(pixels[:3], captions.image_route("task")), *words]
    logits = model.word_logits(sequence, model.config.card("caption"))
    yield from word_arrays("caption", logits, labels[words[-1].read], columns, 0.0, 0.5)
    yield "trace.caption", hidden_states(model, sequence)[:, 0]
    for run, media, beams, penalty in [
        ("beam1", pixels, 1, 0.0),
        ("beam2", pixels, 2, 0.0),
        ("beam2_penalty2", pixels, 2, 2.0),
        ("video_beam2_penalty2", clips, 2, 2.0),
    ]:
        result = model.generate(
            media, num_beams=beams, length_penalty=penalty, max_new_tokens=21, return_dict_in_generate=True
        )
        assert [processor.tokenizer.decode(ids) for ids in result.sequences] == lists["results"][f"captions_{run}"]
        yield f"generate.{run}.ids", result.sequences
        yield f"generate.{run}.logprobs", result.logprobs


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_every_array(shared, converted, case):
    folder = shared / "reference" / case
    model, processor = (
        UniPerceiver.from_pretrained(converted(case)),
        UniPerceiverProcessor.from_pretrained(converted(case)),
    )
    expected, lists = load_file(folder / "expected.safetensors"), json.loads((folder / "expected.json").read_text())
    inputs = ("gate.attributes", "vocab.columns", "mlm.labels", "video.frames")
    given = {name: expected.pop(name) for name in inputs if name in expected}

    got = dict(classification_arrays(model, processor, lists, [folder / name for name in lists["images"]]))
    if model.config.experts.router != "none":
        got.update(gate_arrays(model, given["gate.attributes"]))
    if "texts" in lists:
        for name, value in other_arrays(model, processor, lists, got, given):
            got[name] = value
    for shape in ("wide", "tall") if case == "dense" else ():
        for suffix, crop in [("", 1.0), ("_zoom", 0.875)]:
            got[f"preprocess.{shape}{suffix}"] = processor(folder / f"images/{shape}.png", crop=crop)["pixel_values"][0]

    assert got.keys() == expected.keys()
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def assert_scores(rows, expected):
    got = torch.tensor([list(row.values()) for row in rows])
    torch.testing.assert_close(got, torch.tensor(expected), atol=1e-4, rtol=0)


def assert_results(predictor, folder):
    lists = json.loads((folder / "expected.json").read_text())
    images, results = [folder / name for name in lists["images"]], lists["results"]
    assert_scores(predictor.classify(images, lists["class_names"]), results["class_probabilities"])
    if "texts" in lists:
        assert_scores(predictor.match(images, lists["texts"]), results["image_text_cosine"])
        assert predictor.caption(images) == [text.strip() for text in results["captions_beam2_penalty2"]]


@pytest.mark.parametrize("case", CASES)
def test_predictions_need_no_settings(shared, converted, case):
    predictor = Predictor.from_pretrained(converted(case), device="cpu")
    assert len(predictor.model.logit_scales) == 11
    assert predictor.model.vocabularies.current()["words"].shape == (49411, predictor.model.config.width)
    assert_results(predictor, shared / "reference" / case)


def test_a_config_with_no_tasks_gets_the_usual_ones(shared, tmp_path):
    folder = shared / "reference/moe_variants"
    (tmp_path / "old.yaml").write_text(f"_BASE_: {folder / 'config.yaml'}\nTASKS: []\n")
    convert(folder / "checkpoint.pth", tmp_path / "old.yaml", "--bpe", shared / BPE, "--out", tmp_path / "model")
    assert_results(Predictor.from_pretrained(tmp_path / "model", device="cpu"), folder)


def test_frame_sampling(shared):
    for example in json.loads((shared / "reference/dense/expected.json").read_text())["frame_sampling"]:
        clips = Clips(example["frames"], example["stride"], example["clips"])
        assert frame_indices(example["total"], example["fps"], clips) == example["indices"]


def test_convert_flags_and_a_model_with_no_output_projection(shared, tmp_path):
    folder = shared / "reference/moe_variants"
    weights = torch.load(folder / "checkpoint.pth", weights_only=True)["model"]
    dropped = ("loss_prepare.ln_post.", "loss_prepare.proj.", "loss_prepare.logit_scale_downstream")
    torch.save({key: value for key, value in weights.items() if not key.startswith(dropped)}, tmp_path / "old.pth")
    flags = ["--bpe", shared / BPE, "--no-add-visual-type", "--set", "MODEL.OUTPUT_PROJ=False"]
    convert(tmp_path / "old.pth", folder / "config.yaml", "--out", tmp_path / "model", *flags)
    model = UniPerceiver.from_pretrained(tmp_path / "model")
    assert model.encoder.embeddings.image.patches.bias.equal(weights["video_embed.embeddings.bias"])
    image = [Segment(load_file(folder / "expected.safetensors")["image.pixels"], IMAGE)]
    torch.testing.assert_close(model.encode(image), hidden_states(model, image)[-1, :, 0])


def test_convert_writes_nothing_when_it_refuses(shared, tmp_path):
    dense, moe = shared / "reference/dense", shared / "reference/moe"
    with pytest.raises(InputError, match="fused_encoder.layers.0.self_attn.qkv_proj.*is missing"):
        convert(dense / "checkpoint.pth", moe / "config.yaml", "--bpe", shared / BPE, "--out", tmp_path / "model")
    assert not any(tmp_path.iterdir())
    (tmp_path / "ours.yaml").write_text("SEED: 1\n")
    with pytest.raises(InputError, match="not a config of the original"):
        convert(moe / "checkpoint.pth", tmp_path / "ours.yaml", "--out", tmp_path / "model")
    with pytest.raises(InputError, match="not an empty folder"):
        convert(moe / "checkpoint.pth", moe / "config.yaml", "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["ours.yaml"]
