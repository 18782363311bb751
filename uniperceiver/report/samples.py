"""A few predictions of each task, and the report's section that shows them beside their pictures."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from uniperceiver.data import Record
from uniperceiver.fields.scores import Judged, judge
from uniperceiver.fields.values import as_text
from uniperceiver.inputs.stills import thumbnail_url
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import evaluating
from uniperceiver.report.page import Markup, row, table, tag
from uniperceiver.tasks import VQA, Caption, Classification, Fields, MaskedWords, Retrieval, Task, TextClassification
from uniperceiver.tasks.masked_words import MASK
from uniperceiver.tasks.vqa import question_of

SIDE, MOST_WORDS = 1100, 16


class Sample(NamedTuple):
    record: Record
    given: str
    """The text that the model read, if any."""
    predicted: str
    reference: str
    values: Sequence[Judged] = ()
    """Of a document's fields."""


def predict_samples(model: UniPerceiver, task: Task, records: Sequence[Record]) -> list[Sample]:
    """Retrieval chooses among the first captions of these records. A user's own task shows what it evaluates."""
    with evaluating(model):
        if isinstance(task, MaskedWords):
            return [_filled(model, task, passage) for passage in task.samples(records)[: len(records)]]
        if isinstance(task, Fields):
            return list(_with_fields(model, task, records))
        predicted = _predict(model, task, records)
    return [
        Sample(record, record.question or " | ".join(record.texts), text, _reference(task, record))
        for record, text in zip(records, predicted, strict=False)
    ]


def _predict(model: UniPerceiver, task: Task, records: Sequence[Record]) -> Sequence[str]:
    labels = task.card.labels
    if isinstance(task, Caption):
        return task.generate(model, task.load(records), [task.conversation(record) for record in records])
    if isinstance(task, Retrieval):
        texts = [record.captions[0] for record in records]
        cosines = task.embed_visuals(model, task.load(records)) @ task.embed_texts(model, texts).T
        return [texts[best] for best in cosines.argmax(dim=1).tolist()]
    if isinstance(task, VQA):
        encoded = task.encode_labels(model, labels) if labels else None
        return task.answer(model, task.load(records), [question_of(record) for record in records], encoded)
    if isinstance(task, Classification):
        return _likeliest(labels, task.predict(model, task.load(records), task.encode_labels(model, labels)))
    if isinstance(task, TextClassification):
        texts_of = [record.texts for record in records]
        return _likeliest(labels, task.predict(model, texts_of, task.encode_labels(model, labels)))
    results = task.evaluate(model, records).predictions
    return [", ".join(f"{key}: {value}" for key, value in each.items() if key != "file") for each in results]


def _with_fields(model: UniPerceiver, task: Fields, records: Sequence[Record]) -> Iterator[Sample]:
    for record, reading in zip(records, task.read_documents(model, task.load(records)), strict=True):
        found = task.extraction(reading)
        yield Sample(record, "", "", "", judge(found, found.fields if record.fields is None else task.truth(record)))


def _likeliest(labels: Sequence[str], probabilities: Tensor) -> list[str]:
    return [f"{labels[int(each.argmax())]} ({each.max():.0%})" for each in probabilities]


def _reference(task: Task, record: Record) -> str:
    if task.need == "captions":
        return record.captions[0] if record.captions else ""
    return ", ".join(dict.fromkeys(record.answers)) if task.need == "question" else record.label or ""


def _filled(model: UniPerceiver, task: MaskedWords, passage: Record) -> Sample:
    words = " ".join(passage.texts).replace(MASK, "mask").split()[:MOST_WORDS]
    middle = len(words) // 2
    text = " ".join([*words[:middle], MASK, *words[middle + 1 :]])
    (probabilities,) = task.predict(model, text)
    word = task.tokenizer.decode([int(probabilities.argmax())]).strip()
    return Sample(passage, text, f"{word} ({probabilities.max():.0%})", words[middle])


def sample_section(samples: Mapping[str, Sequence[Sample]], totals: Mapping[str, int]) -> Iterator[Markup]:
    """`totals` says of how many records each task's are a sample."""
    yield tag("h2", "Sample predictions")
    yield tag("p", "Click a picture to enlarge it. Retrieval chooses among the references shown.")
    for task, some in samples.items():
        yield from (tag("h3", task), row(map(_show, some)))
        if len(some) < totals[task]:
            yield tag("p", f"These are {len(some):,} of {totals[task]:,}. --samples sets how many are shown.")


def _show(sample: Sample) -> Markup:
    parts = {"Given": sample.given, "Predicted": sample.predicted and tag("b", sample.predicted)}
    lines = [(name, text) for name, text in (parts | {"Reference": sample.reference}).items() if text]
    for each in sample.values:
        lines.append((f"{each.pointer[1:]} ({each.confidence:.0%})", tag("b", as_text(each.found))))
        lines += [] if each.is_right else [("≠ Reference", tag("span", as_text(each.expected), {"class": "wrong"}))]
    picture = []
    if (file := sample.record.file) is not None:
        # With no script on the page, a checkbox remembers which picture is enlarged.
        image = tag("img", "", {"src": thumbnail_url(file, SIDE), "alt": file.name, "title": file.name})
        picture.append(
            tag("label", [tag("input", "", {"type": "checkbox"}), tag("div", image), tag("small", file.name)])
        )
    return tag("div", [*picture, table(lines)], {"class": "sample"})
