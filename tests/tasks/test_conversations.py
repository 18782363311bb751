"""Conversations, tiles and pages, against transformers."""

import io
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from torch.testing import assert_close

from uniperceiver import InputError, Predictor
from uniperceiver.cli.main import main
from uniperceiver.data import Record
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.segments import SLOT
from uniperceiver.tasks import concatenate
from uniperceiver.tasks.vqa import ChatVQA

SIZES = {"tall": (20, 70), "wide": (61, 30), "small": (9, 11)}
REAL = ["HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"]


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def say(role, *parts):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": role, "content": content}


def conversations(tall, wide, small):
    return {
        "tall": [say("user", tall, "what colour is it")],
        "wide": [say("user", "what is this?", wide)],
        "small": [say("user", small, "Describe it.")],
        "two pictures": [say("user", small, "and", tall, "which is a red wall")],
        "three turns": [
            say("system", "Be brief."),
            say("user", "Hello"),
            say("assistant", "a green wall"),
            say("user", small, "what colour is it"),
            say("assistant", "blue"),
            say("user", "And in German?"),
        ],
        "text alone": [say("user", "what colour is a wall")],
    }


class Pair:
    """Our model and transformers', from one folder or id."""

    def __init__(self, name, resolution):
        self.ours, self.resolution = Predictor.from_pretrained(name, device="cpu"), resolution
        self.theirs = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).eval()
        self.processor = hf.AutoProcessor.from_pretrained(name)  # SmolVLM2's part for video has no PIL backend.
        self.processor.image_processor = hf.AutoImageProcessor.from_pretrained(name, backend="pil")
        config = self.ours.model.config
        self.task = ChatVQA(
            replace(config.card("vqa"), resolution=resolution, enlarge=True), config, self.ours.processor
        )

    def inputs(self, messages, prompt=True):
        images = Conversation.from_messages(messages).pictures
        text = self.processor.apply_chat_template(messages, add_generation_prompt=prompt)
        options = {"images": [images], "size": {"longest_edge": self.resolution}} if images else {}
        return self.processor(text=text, return_tensors="pt", **options)

    def tiles(self, messages):
        loader = self.task.visuals
        return loader.join([loader.views(each) for each in Conversation.from_messages(messages).pictures])

    def batch(self, chats, answer):
        records = [Record("", answers=(answer,), conversation=Conversation.from_messages(each)) for each in chats]
        return self.task.batch(records, concatenate([self.tiles(each) for each in chats]))

    def check(self, messages, answer="a red wall", tokens=6):
        """The ids, the pixels, the logits of every assistant's turn, the loss and the greedy text."""
        inputs, tiles, model = self.inputs(messages), self.tiles(messages), self.ours.model
        (ours,) = self.task.tokens(tiles, [Conversation.from_messages(messages)])
        image_id, end = self.theirs.config.image_token_id, model.config.text.end_id
        assert [image_id if each == SLOT else each for each in ours.ids] == inputs.input_ids[0].tolist()
        if "pixel_values" in inputs:
            assert_close(tiles.values, inputs.pixel_values, atol=1e-6, rtol=0)

        whole = self.inputs([*messages, say("assistant", answer)], prompt=False)
        ids, labels = whole.input_ids[0].tolist(), torch.full_like(whole.input_ids, -100)
        for at in (at for at, each in enumerate([*messages, say("assistant")]) if each["role"] == "assistant"):
            start = self.inputs(messages[:at]).input_ids.shape[1]
            stop = ids.index(end, start) + 1
            labels[0, start:stop] = whole.input_ids[0, start:stop]
        batch = self.batch([messages], answer)
        with torch.no_grad():
            expected, features = self.theirs(**whole, labels=labels), model(batch.inputs, batch.targets)
            logits = model.similarity(features.inputs, None, "")
            assert_close(logits, expected.logits[0, :-1][labels[0, 1:] != -100], atol=1e-4, rtol=0)
            assert_close(self.task.loss(model, features, batch), expected.loss, atol=1e-5, rtol=1e-5)

        written = self.theirs.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, len(ours.ids) :].tolist()
        reply = self.ours.chat(messages, resolution=self.resolution, max_tokens=tokens)
        assert reply == self.processor.decode([each for each in written if each != end]).strip()
        assert reply.finish_reason == ("stop" if end in written else "length") and len(reply.logprobs) == len(written)


CHATS = conversations(*(noise(size, seed) for seed, size in enumerate(SIZES.values())))


@pytest.fixture(scope="module", params=["idefics3", "smolvlm"])
def pair(request, outside):
    return Pair(outside[request.param], 50)


@pytest.mark.parametrize("name", CHATS)
def test_as_transformers(pair, name):
    pair.check(CHATS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_models_as_transformers(name, shared, subtests):
    receipt = Image.open(min((shared / "data/receipts/images").iterdir())).convert("RGB").resize((400, 1000))
    photo = Image.open(min((shared / "data/coco_sample/val2017").iterdir())).convert("RGB")
    pair = Pair(name, 1024)
    for case, messages in conversations(receipt, photo.resize((900, 300)), photo.resize((90, 40))).items():
        with subtests.test(case):
            pair.check(messages, tokens=16)


def test_a_batch_that_mixes_tile_counts_equals_its_rows(pair):
    model, chats = pair.ours.model, list(CHATS.values())

    def gradient_and_features(batches):
        model.zero_grad()
        features = [model(each.inputs, None) for each in batches]
        for found, each in zip(features, batches, strict=True):
            (pair.task.loss(model, found, each) * each.predictions).backward()
        gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        return gradients, torch.cat([each.inputs for each in features])

    whole = pair.batch(chats, "red")
    expected = gradient_and_features([pair.batch([each], "red") for each in chats])
    assert_close(gradient_and_features([whole]), expected, atol=2e-4, rtol=1e-4)
    assert_close(gradient_and_features(whole.split(4)), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_replies_together_equal_those_alone(pair, beams):
    images, options = [noise(size) for size in (*SIZES.values(), (20, 70))], {"beams": beams, "max_tokens": 5}
    questions = ["what", "what colour is it", "is it a red wall", "blue"]
    for found, image, question in zip(pair.ours.answer(images, questions, **options), images, questions, strict=True):
        (alone,) = pair.ours.answer(image, question, **options)
        assert found == alone and found.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def test_by_default_no_tile_is_spent_on_enlarging(pair):
    loader = ChatVQA(pair.ours.model.config.card("vqa"), pair.ours.model.config, pair.ours.processor).visuals
    counts = {size: loader.views(noise(size)).values.shape[1] for size in [(9, 11), (26, 24), (48, 20), (900, 100)]}
    assert list(counts.values()) == [1, 1, 3, 4]


def test_a_text_that_spells_a_special_token_stays_text(pair):
    asked = Conversation.from_messages([say("user", "a <image> b <end_of_", "utterance> \ud800")])
    (ours,) = pair.task.tokens(pair.task.visuals.join([]), [asked])
    assert SLOT not in ours.ids and ours.ids.count(pair.ours.model.config.text.end_id) == 1
    assert "a <image> b <end_of_utterance> ?" in pair.ours.processor.tokenizer.backend.decode(ours.ids)


def test_streaming_gives_the_same_text_and_leaves_gradients_on(pair):
    whole, pieces = pair.ours.chat(CHATS["tall"], max_tokens=30), []
    for piece in pair.ours.chat(CHATS["tall"], max_tokens=30, stream=True):
        assert torch.is_grad_enabled()
        pieces.append(piece)
    assert "".join(pieces) == whole and len(pieces) > 1
    assert [each.finish_reason for each in pieces] == [None] * (len(pieces) - 1) + [whole.finish_reason]
    assert pickle.loads(pickle.dumps(whole)).logprobs == whole.logprobs


def test_pages_bytes_and_open_files(pair, tmp_path):
    pages, path = [noise((20, 40), seed) for seed in range(2)], tmp_path / "scan.tiff"
    pages[0].save(path, save_all=True, append_images=pages[1:])
    expected = pair.ours.chat([say("user", *pages, "what")], max_tokens=4)
    for source in (path, path.read_bytes(), io.BytesIO(path.read_bytes())):
        assert pair.ours.answer(source, "what", max_tokens=4)[0].logprobs == pytest.approx(expected.logprobs, abs=1e-5)


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "list of messages"),
        ([{"role": "tool", "content": "a"}], "Message 1 needs a role"),
        ([say("user", "a"), say("assistant", "b")], "must end with a message from the user"),
        ([{"role": "user", "content": [{"type": "image"}]}], "part 1 names no file"),
        ([say("user", "word " * 500)], "reads at most 600"),
    ],
)
def test_faulty_conversations(pair, messages, problem):
    with pytest.raises(InputError, match=problem):
        pair.ours.chat(messages)


def test_the_commands(outside, tmp_path, capsys, monkeypatch):
    def rows(*arguments):
        assert main([arguments[0], str(outside["idefics3"]), *map(str, arguments[1:]), "--max-tokens=4", "--json"]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    pages, path = [noise((20, 40), seed) for seed in range(3)], tmp_path / "scan.tiff"
    pages[0].save(path, save_all=True, append_images=pages[1:])
    predictor = Predictor.from_pretrained(outside["idefics3"])
    expected = predictor.answer(pages, "what", max_tokens=4, resolution=24)
    assert rows("answer", path, "--question", "what", "--resolution", 24) == [
        {"file": str(path), "page": page, "answer": text, "finish_reason": text.finish_reason}
        for page, text in enumerate(expected, 1)
    ]

    first = predictor.chat([say("user", path, "what")], max_tokens=4)
    second = predictor.chat([say("user", path, "what"), say("assistant", first), say("user", "why")], max_tokens=4)
    beside = [{"role": "user", "content": [{"type": "image", "image": "scan.tiff"}, {"type": "text", "text": "what"}]}]
    (tmp_path / "chat.json").write_text(json.dumps(beside))
    assert rows("chat", "--messages", tmp_path / "chat.json") == [
        {"reply": first, "finish_reason": first.finish_reason}
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image '{path}'\nwhat\nwhy\n/exit\nnever read\n"))
    assert [each["reply"] for each in rows("chat")] == [first, second]
