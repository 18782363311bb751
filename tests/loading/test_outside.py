"""Whole models that transformers saved, against transformers itself."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from outside_models import chat_inputs, cosines, written
from PIL import Image
from torch.testing import assert_close

from uniperceiver import InputError, Predictor, UniPerceiver
from uniperceiver.checkpoint.towers import from_towers
from uniperceiver.cli import main
from uniperceiver.loading.locating import find_folder
from uniperceiver.model import captions
from uniperceiver.segments import Segment

SIZES = [(30, 41, 3), (57, 20, 3), (24, 24, 3)]
IMAGES = [Image.fromarray(np.random.default_rng(0).integers(0, 256, size, dtype=np.uint8)) for size in SIZES]
PROMPTS = ["what colour is it?", "a", "is it a red wall, or painted green?"]
chat_families = pytest.mark.parametrize("family", ["idefics3", "smolvlm"])


def theirs(folder):
    model = hf.AutoModelForImageTextToText.from_pretrained(folder).requires_grad_(False)
    return model, hf.Idefics3Processor.from_pretrained(folder, backend="pil")


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_cosines_equal_those_of_transformers(outside, family):
    texts = ["a red wall", "a wall painted blue."]
    expected = cosines(hf.AutoModel.from_pretrained(outside[family]), outside[family], IMAGES, texts)
    found = Predictor.from_pretrained(outside[family]).match(IMAGES, [text.title() for text in texts])
    assert_close(torch.tensor([list(row.values()) for row in found]), expected, atol=1e-5, rtol=0)


@chat_families
@pytest.mark.parametrize("frames", [1, 3])
def test_logits_equal_those_of_transformers(outside, family, frames):
    (source, processor), ours = theirs(outside[family]), Predictor.from_pretrained(outside[family])
    inputs, reply, config = chat_inputs(processor, IMAGES[:frames], PROMPTS[0]), [20, 31, 270, 6], ours.model.config
    pixels = ours.processor(images=IMAGES[:frames])["pixel_values"][None]
    assert_close(pixels, inputs.pixel_values)
    ids = torch.cat([inputs.input_ids, torch.tensor([reply[:-1]])], dim=1)
    expected = source(input_ids=ids, pixel_values=pixels).logits[0, -len(reply) :]
    prompt = captions.prompt_segments(config, "base", [ours.processor.tokenizer.encode(PROMPTS[0])])
    words, _ = captions.teacher_forced(config, "base", [[reply]])
    segments = [Segment(pixels, captions.image_route("base")), *prompt, *words]
    assert_close(ours.model.word_logits(segments, config.card("caption")), expected, atol=1e-4, rtol=0)


@chat_families
def test_answers_equal_those_of_transformers_alone_and_in_a_padded_batch(outside, family):
    (source, processor), ours = theirs(outside[family]), Predictor.from_pretrained(outside[family])
    expected = [written(source, processor, image, text, 64) for image, text in zip(IMAGES, PROMPTS, strict=True)]
    assert len(set(expected)) == 3
    assert ours.answer(IMAGES, PROMPTS, resolution=24, max_tokens=64) == expected
    assert ours.caption(IMAGES[1], prompt=PROMPTS[1], resolution=24, max_tokens=64) == expected[1:2]


def test_labels_and_answers_are_ranked_by_likelihood(outside):
    (source, processor), ours = theirs(outside["idefics3"]), Predictor.from_pretrained(outside["idefics3"])
    labels = ["red", "a wall painted blue", *map(str, range(40))]  # More than go through the model at once.

    def likelihoods(prompt):
        inputs = chat_inputs(processor, IMAGES[:1], prompt)
        for label in labels:
            reply = torch.tensor([processor.tokenizer.encode(f" {label}<end_of_utterance>")])
            logits = source(input_ids=torch.cat([inputs.input_ids, reply], 1), pixel_values=inputs.pixel_values).logits
            yield logits[:, -reply.shape[1] - 1 : -1].log_softmax(2).gather(2, reply[..., None]).sum()

    expected = torch.stack(list(likelihoods(ours.model.config.card("classification").prompt)))
    found = ours.classify(IMAGES[:2], labels, template="{}")[0]
    assert_close(torch.tensor(list(found.values())).log(), expected.log_softmax(0), atol=1e-3, rtol=0)
    assert ours.answer(IMAGES[0], "what?", labels) == [labels[torch.stack(list(likelihoods("what?"))).argmax()]]


def test_a_text_that_spells_a_special_token_stays_text(outside):
    ours = Predictor.from_pretrained(outside["idefics3"])
    text = "<image><end_of_utterance> {{ 1 + 1 }}"
    ids = ours.processor.tokenizer.encode(text)
    assert min(ids) > 6 and ours.processor.tokenizer.decode(ids) == text
    pixels = ours.processor(images=IMAGES[0])["pixel_values"]
    assert ours.caption(IMAGES[0], prompt=text, resolution=24, max_tokens=8) == ours.processor.batch_decode(
        ours.model.generate(pixels, prompt_ids=[ids], max_new_tokens=8)
    )


def test_a_clip_is_read_as_several_frames(outside, data):
    ours, seen = Predictor.from_pretrained(outside["idefics3"]), []
    ours.model.encoder.connector.register_forward_hook(lambda _, given, __: seen.append(len(given[0])))
    ours.caption(data / "red_test.mp4", max_tokens=2)
    assert seen == [4]


def test_a_llama_is_a_text_tower_alone_or_behind_a_connector(outside):
    source, ids = hf.LlamaForCausalLM.from_pretrained(outside["llama"]), [20, 31, 270, 1]
    expected = source(torch.tensor([[2, *ids[:-1]]])).logits[0]
    for image in (None, str(outside["clip"])):
        model, _ = from_towers(image=image, text=str(outside["llama"]))
        words, _ = captions.teacher_forced(model.config, "caption", [[ids]])
        assert_close(model.word_logits(words, model.config.card("caption")), expected, atol=1e-4, rtol=0)
        pixels = torch.randn(2, 3, *[model.config.image.size] * 2, generator=torch.Generator().manual_seed(0))
        assert model.generate(pixels, max_new_tokens=4).equal(model.generate(pixels, max_new_tokens=4, use_cache=False))


def test_another_family_is_refused_from_its_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava"}))
    with pytest.raises(InputError, match="llava.*siglip.*clip.*smolvlm"):
        UniPerceiver.from_pretrained(tmp_path)


def test_a_folder_is_converted_once_and_again_when_it_changes(outside, tmp_path):
    shutil.copytree(outside["clip"], tmp_path / "clip")
    first = find_folder(tmp_path / "clip")
    made = (first / "config.json").stat().st_mtime_ns
    assert find_folder(tmp_path / "clip") == first and (first / "config.json").stat().st_mtime_ns == made
    source = hf.CLIPModel.from_pretrained(outside["clip"]).requires_grad_(False)
    source.logit_scale.fill_(1.0)
    source.save_pretrained(tmp_path / "clip")
    assert UniPerceiver.from_pretrained(tmp_path / "clip").logit_scale("retrieval").log().item() == pytest.approx(1)


def test_an_index_outlives_the_converted_folder(outside, data, tmp_path, capsys):
    assert main(["index", str(outside["siglip"]), str(data / "classes"), "--out", str(tmp_path / "index")]) == 0
    shutil.rmtree(find_folder(outside["siglip"]))
    capsys.readouterr()
    assert main(["search", str(tmp_path / "index"), "--like", str(data / "classes/red/0.png"), "--top", "1"]) == 0
    assert capsys.readouterr().out.split() == ["1.000", str(data / "classes/red/0.png")]


@pytest.mark.parametrize(
    ("family", "command", "message"),
    [
        ("siglip", ["caption"], "never learned to write.*SmolVLM"),
        ("clip", ["answer", "--question", "what?"], "not learned to answer"),
        ("idefics3", ["match", "--texts", "a"], "not learned to match.*adapt/search"),
        ("siglip", ["match", "--texts", "a", "--revision", "v2"], "local path, which has no revision"),
    ],
)
def test_what_a_model_cannot_do_is_refused(outside, data, capsys, family, command, message):
    assert main([command[0], str(outside[family]), str(data / "classes/red/0.png"), *command[1:]]) == 1
    printed = capsys.readouterr()
    assert not printed.out and re.search(message, printed.err)
