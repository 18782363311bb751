"""A chat model in transformers, against `Predictor`, our trainer's loss, and transformers' own model."""

import numpy as np
import pytest
import transformers as hf
from PIL import Image
from torch.testing import assert_close

import uniperceiver.hf  # noqa: F401
from uniperceiver import InputError, Predictor
from uniperceiver.data import Record
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.tasks import concatenate
from uniperceiver.tasks.vqa import ChatVQA

TALL, WIDE, SMALL = (
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8))
    for seed, size in enumerate([(70, 20), (50, 61), (11, 9)])
)


def say(role, *parts):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": role, "content": content}


CHATS = [
    [say("user", TALL, "what colour is it")],
    [say("user", SMALL, "and", WIDE, "which is a red wall")],
    [say("user", "what colour is a wall")],
    [
        say("system", "Be brief."),
        say("user", "Hello"),
        say("assistant", "a green wall"),
        say("user", WIDE, "what colour is it"),
        say("assistant", "blue"),
        say("user", "And in German?"),
    ],
]


@pytest.fixture(scope="module")
def predictor(outside):
    return Predictor.from_pretrained(outside["idefics3"], device="cpu")


@pytest.fixture(scope="module")
def model(predictor):
    return hf.AutoModel.from_pretrained(predictor.folder)


@pytest.fixture(scope="module")
def processor(predictor):
    return hf.AutoProcessor.from_pretrained(predictor.folder)


def assert_replies(model, processor, inputs, expected):
    found, start = model.generate(**inputs, max_new_tokens=5, return_dict_in_generate=True), inputs.input_ids.shape[1]
    assert processor.batch_decode(found.sequences[:, start:]) == expected
    for row, reply in zip(found.logprobs[:, start:].tolist(), expected, strict=True):
        assert row[: len(reply.logprobs)] == pytest.approx(reply.logprobs, abs=1e-4)
    return found.sequences


def test_conversations_get_the_predictors_replies(model, processor, predictor, tmp_path):
    TALL.save(tmp_path / "scan.tiff", save_all=True, append_images=[WIDE])
    chats = [*CHATS, [say("user", str(tmp_path / "scan.tiff"), "what")]]
    expected = [predictor.chat(each, max_tokens=5) for each in chats]
    ids = assert_replies(model, processor, processor.apply_chat_template(chats), expected)
    assert "<image>" not in processor.decode(ids[0]) and "what colour is it\nAssistant:" in processor.decode(ids[0])
    talker = hf.pipeline("image-text-to-text", predictor.folder)
    results = talker(text=chats, max_new_tokens=5, batch_size=3)
    assert [each[0]["generated_text"][-1]["content"].strip() for each in results] == expected


def test_questions_see_the_picture_as_the_predictor_does(model, processor, predictor, data, tmp_path):
    TALL.save(tmp_path / "scan.tiff", save_all=True, append_images=[WIDE])
    images, questions = [TALL, SMALL, WIDE], ["what: is it?", "", "say what colour the wall is"]
    expected = predictor.answer(images, questions, max_tokens=5)
    expected[1] = predictor.caption(SMALL, max_tokens=5)[0]
    ids = assert_replies(model, processor, processor(images, questions), expected)
    assert processor.decode(ids[0]).startswith(questions[0])
    for source, argument in ((tmp_path / "scan.tiff", "images"), (data / "red_test.mp4", "videos")):
        inputs = processor(text="why", **{argument: source})
        assert_replies(model, processor, inputs, predictor.answer(source, "why", max_tokens=5))
    assert processor.batch_decode(model.generate(**processor(images), max_new_tokens=5)) == predictor.caption(
        images, max_tokens=5
    )
    text = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}], tokenize=False)
    assert text == ""


def test_the_loss_is_the_trainers(model, processor, predictor):
    core = predictor.model
    task = ChatVQA(core.config.card("vqa"), core.config, predictor.processor)

    def loss(chats):
        records = [Record("", answers=("a wall",), conversation=Conversation.from_messages(each)) for each in chats]
        tiles = [task.visuals.join([task.visuals.views(x) for x in each.conversation.pictures]) for each in records]
        batch = task.batch(records, concatenate(tiles))
        return task.loss(core, core(batch.inputs, batch.targets), batch)

    taught = processor.apply_chat_template([[*each, say("assistant", "a wall")] for each in CHATS])
    assert_close(model(**taught).loss, loss(CHATS))
    assert_close(model(**processor(TALL, "what colour is it", suffix="a wall")).loss, loss(CHATS[:1]))
    plain = processor(SMALL, " a wall")
    assert_close(model(**plain, labels=plain.input_ids).loss, model(**processor(SMALL, suffix="a wall")).loss)


@pytest.mark.parametrize("rule", [{"repetition_penalty": 5.0}, {"no_repeat_ngram_size": 1}])
def test_ids_and_repetition_rules_are_transformers(model, processor, outside, rule):
    theirs = hf.AutoModelForImageTextToText.from_pretrained(outside["idefics3"])
    own = hf.AutoProcessor.from_pretrained(outside["idefics3"], backend="pil")
    chat = [say("user", TALL, "".join(map(chr, range(33, 127))))]
    given = own(text=own.apply_chat_template(chat, add_generation_prompt=True), images=[[TALL]], return_tensors="pt")
    inputs = processor.apply_chat_template(chat, processor_kwargs={"resolution": 50})
    found = model.generate(**inputs, max_new_tokens=20, **rule)
    assert found.equal(theirs.generate(**given, max_new_tokens=20, **rule))


def test_mistakes_are_named(model, processor):
    inputs, taught = processor.apply_chat_template(CHATS[0]), processor(TALL, "why", suffix="red")
    del taught["labels"]
    for message, call in {
        "label_smoothing_factor": lambda: model(**taught),
        "no argument top_a": lambda: model.generate(**inputs, top_a=1),
        "give no suffix": lambda: model.generate(**taught),
        "does not fit the tiles": lambda: model.generate(**{**inputs, "input_ids": inputs.input_ids[:, 1:]}),
        "use tokenize=True": lambda: processor.apply_chat_template(CHATS[3], tokenize=False),
        "1 suffixes for 2": lambda: processor([TALL, WIDE], suffix="red"),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
