"""What evaluation and matching report, beyond their main scores."""

from dataclasses import replace

import pytest

from uniperceiver import Predictor, UniPerceiver, UniPerceiverProcessor
from uniperceiver.data import Source, read_records
from uniperceiver.tasks import TASK_TYPES


@pytest.fixture(scope="module")
def evaluate(trained):
    model = UniPerceiver.from_pretrained(trained / "model").eval().requires_grad_(False)
    processor = UniPerceiverProcessor.from_pretrained(trained / "model")

    def evaluate(kind, records, **decoding):
        card = model.config.card(kind, name=kind)
        card = replace(card, decoding=replace(card.decoding, **decoding))
        return TASK_TYPES[kind](card, model.config, processor).evaluate(model, records)

    return evaluate


def test_images_that_share_captions_are_all_right(evaluate, data):
    metrics = evaluate("retrieval", read_records(Source(data / "captions.jsonl"))).metrics
    assert (metrics["i2t_R@1"], metrics["t2i_R@1"], metrics["n"]) == (100, 100, 24)


def test_captions_that_hit_the_limit_are_counted(evaluate, data, caplog):
    records = read_records(Source(data / "captions.jsonl", split="test"))
    evaluate("caption", records)
    assert "hit the limit" not in caplog.text
    evaluate("caption", records, max_tokens=2)
    assert "3 of 3 replies did not end" in caplog.text


def test_questions_without_answers_get_predictions_to_submit(evaluate, data):
    asked = read_records(Source(data / "questions.jsonl", split="test"))
    result = evaluate("vqa", [replace(record, id=at, answers=()) for at, record in enumerate(asked)])
    assert result.metrics == {"n": 6}
    assert result.predictions == [{"question_id": at, "answer": each.answers[0]} for at, each in enumerate(asked)]


def test_each_class_has_its_recall(evaluate, data):
    red = [record for record in read_records(Source(data / "classes")) if record.label == "red"]
    metrics = evaluate("classification", [*red[:7], replace(red[7], label="blue")]).metrics
    assert [metrics[name] for name in ("top1", "balanced_accuracy", "recall/red", "recall/blue")] == [87.5, 50, 100, 0]


def test_match_says_when_it_cuts_a_text(trained, data, caplog):
    predictor, photo = Predictor.from_pretrained(trained / "model"), data / "classes/red/0.png"
    predictor.match(photo, ["a red wall", "red " * 40])
    assert "cuts" not in caplog.text
    predictor.match(photo, ["a red wall", "red " * 600])
    assert (
        f"reads {predictor.model.config.text.max_length - 1} tokens of a text, which cuts 1 of 2 short" in caplog.text
    )
