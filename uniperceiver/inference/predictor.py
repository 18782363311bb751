"""Predictions from a model folder alone."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from uniperceiver.data.records import Source
from uniperceiver.errors import InputError, suggest
from uniperceiver.export import ExportedModel
from uniperceiver.export.folder import is_exported
from uniperceiver.inference.devices import pick_device, pick_dtype
from uniperceiver.inference.evaluator import evaluate
from uniperceiver.inference.inputs import (
    Inputs,
    Result,
    Run,
    distinct,
    in_batches,
    listed,
    map_inputs,
    records_to_score,
)
from uniperceiver.model import TaskCard, UniPerceiver
from uniperceiver.model.cards import Media
from uniperceiver.model.encoder import evaluating
from uniperceiver.model.storage import find_folder
from uniperceiver.processing.processor import UniPerceiverProcessor
from uniperceiver.tasks import (
    TASK_TYPES,
    VQA,
    Caption,
    Classification,
    Evaluation,
    MaskedWords,
    Retrieval,
    Task,
    TaskOptions,
    TextClassification,
)
from uniperceiver.tasks.base import media_of
from uniperceiver.tasks.labelled import EncodedLabels, LabelledTask

AnyTask = TypeVar("AnyTask", bound=Task)

logger = logging.getLogger(__name__)


class Predictor:
    """Captions, classifies, matches, answers and embeds.

    Inputs are paths of images or videos, PIL images, or arrays; each method returns one result per input, in order.
    `task` names the stored task whose experts and settings to use, where the model has several that would do.
    """

    def __init__(self, model: UniPerceiver, processor: UniPerceiverProcessor, *, batch_size: int = 16) -> None:
        if batch_size < 1:
            raise InputError(f"The batch size is {batch_size}, but must be at least 1.")
        config = model.config
        if len(processor.tokenizer) > config.text.vocab_size or processor.image_format.size != config.image.size:
            raise InputError("The tokenizer.json or preprocessor_config.json is not the one saved with these weights.")
        self.model, self.processor, self.batch_size = model, processor, batch_size
        self._announced: set[str] = set()

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "float32",
        batch_size: int = 16,
    ) -> "Predictor":
        """Load a model folder or a Hugging Face id, by default onto the GPU if there is one.

        An exported folder runs on ONNX Runtime, on the CPU.
        """
        folder = find_folder(model)
        kind, device = (ExportedModel, device or "cpu") if is_exported(folder) else (UniPerceiver, device)
        loaded = kind.from_pretrained(folder, device=pick_device(device), dtype=pick_dtype(dtype))
        return cls(loaded, UniPerceiverProcessor.from_pretrained(folder), batch_size=batch_size)

    def caption(
        self,
        inputs: Inputs,
        *,
        beams: int | None = None,
        length_penalty: float | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: torch.Generator | None = None,
        task: str | None = None,
    ) -> list[str]:
        """Options that are left out take the model's stored values. Any of the last three turns on sampling."""
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        options: dict[str, Any] = {"beams": beams, "length_penalty": length_penalty, "max_tokens": max_tokens}
        if any(value is not None for value in sampling.values()):
            options |= {**sampling, "sample": True, "beams": 1 if beams is None else beams}
        changes = {name: value for name, value in options.items() if value is not None}

        def start(card: TaskCard) -> Run[str]:
            captioner = self._task(Caption, replace(card, decoding=replace(card.decoding, **changes)))
            return lambda visuals, _: captioner.predict(self.model, visuals, generator)

        return self._for_each(inputs, "caption", task, start)

    def classify(
        self,
        inputs: Inputs,
        labels: Sequence[str] | None = None,
        *,
        template: str | None = None,
        task: str | None = None,
    ) -> list[dict[str, float]]:
        """The probability of each label: any texts, or by default the trained classes. `template` holds a `{}`."""
        if template is not None and "{}" not in template:
            raise InputError(f"The template {template!r} needs a {{}} where the label goes.")

        def start(card: TaskCard) -> Run[dict[str, float]]:
            classifier = self._task(Classification, replace(card, template=template or card.template))
            names, encoded = self._labels(classifier, labels)
            return lambda visuals, _: _scores(names, classifier.predict(self.model, visuals, encoded))

        return self._for_each(inputs, "classification", task, start)

    def match(self, inputs: Inputs, texts: Sequence[str], *, task: str | None = None) -> list[dict[str, float]]:
        """The cosine of each input with each text."""
        names = distinct(texts, "texts")

        def start(card: TaskCard) -> Run[dict[str, float]]:
            matcher = self._task(Retrieval, card)
            features = matcher.embed_texts(self.model, names)
            return lambda visuals, _: _scores(names, matcher.embed_visuals(self.model, visuals) @ features.T)

        return self._for_each(inputs, "retrieval", task, start)

    def answer(
        self,
        inputs: Inputs,
        question: str | Sequence[str],
        answers: Sequence[str] | None = None,
        *,
        task: str | None = None,
    ) -> list[str]:
        """Answer one question, or one per input, with one of `answers`.

        By default those are the trained answers or, for a model that has none, the tokens of its vocabulary.
        """
        sources = listed(inputs)
        questions = [question] * len(sources) if isinstance(question, str) else list(question)
        if len(questions) != len(sources):
            raise InputError(f"There are {len(questions)} questions for {len(sources)} inputs.")

        def start(card: TaskCard) -> Run[str]:
            asked = self._task(VQA, card)
            names, encoded = self._labels(asked, answers) if answers is not None or card.labels else (None, None)
            return lambda visuals, places: [
                asked.tokenizer.decode([best]).strip() if names is None else names[best]
                for best in asked.predict(self.model, visuals, [questions[place] for place in places], encoded)
            ]

        return self._for_each(sources, "vqa", task, start)

    def embed(
        self, inputs: Inputs | None = None, *, texts: str | Sequence[str] | None = None, task: str | None = None
    ) -> Tensor:
        """Unit vectors [n, F] on the CPU, for images and clips or else for `texts`. Their products are `match`'s."""
        if (inputs is None) == (texts is None):
            raise InputError("Give either images and clips, or texts=.")

        def start(card: TaskCard) -> Run[Tensor]:
            matcher = self._task(Retrieval, card)
            return lambda visuals, _: list(matcher.embed_visuals(self.model, visuals).cpu())

        if inputs is not None and (rows := self._for_each(inputs, "retrieval", task, start)):
            return torch.stack(rows)
        if texts is not None and (queries := [texts] if isinstance(texts, str) else list(texts)):
            with evaluating(self.model):
                return (
                    self._task(Retrieval, self._card("retrieval", "image", task)).embed_texts(self.model, queries).cpu()
                )
        return torch.zeros(0, self.model.config.feature_width or self.model.config.width)

    def classify_text(
        self,
        texts: str | Sequence[str | tuple[str, str]],
        labels: Sequence[str] | None = None,
        *,
        template: str | None = None,
        task: str | None = None,
    ) -> list[dict[str, float]]:
        """The probability of each label for sentences or pairs. `template` holds `{a}`, `{mask}` and perhaps `{b}`."""
        card = self._card("text_classification", "text", task)
        classifier = self._task(TextClassification, replace(card, template=template or card.template))
        inputs = [(each,) if isinstance(each, str) else each for each in ([texts] if isinstance(texts, str) else texts)]
        with evaluating(self.model):
            names, encoded = self._labels(classifier, labels)
            rows = [classifier.predict(self.model, some, encoded) for some in in_batches(inputs, self.batch_size)]
        return [scores for some in rows for scores in _scores(names, some)]

    def fill(self, text: str, *, top_k: int = 5, task: str | None = None) -> list[dict[str, float]]:
        """For each `[MASK]` in a text, the likeliest tokens and their probabilities."""
        if top_k < 1:
            raise InputError(f"top_k is {top_k}, but must be at least 1.")
        with evaluating(self.model):
            probabilities = self._task(MaskedWords, self._card("masked_words", "text", task)).predict(self.model, text)
        results: list[dict[str, float]] = [{} for _ in probabilities]
        for words, row in zip(results, probabilities, strict=True):
            for token in row.topk(min(top_k, len(row))).indices.tolist():
                word = self.processor.tokenizer.decode([token]).strip()  # Two tokens may differ only by a space.
                words[word] = words.get(word, 0.0) + row[token].item()
        return results

    def evaluate(
        self,
        kind: str,
        data: str | os.PathLike[str] | Source,
        *,
        task: str | None = None,
        task_types: Mapping[str, type[Task]] = TASK_TYPES,
        extra_metrics: Sequence[str] = (),
    ) -> Evaluation:
        """Score the model as a `kind` of task on data. Of data with marked splits, the default is `test`, else `val`.

        Classes that the model was not trained on are taken from the data, which makes the score a zero-shot one.
        """
        if kind not in task_types:
            raise InputError(f"Unknown kind of task {kind!r}. {suggest(kind, task_types)}")
        records = records_to_score(task_types[kind], data)
        options = TaskOptions(eval_batch_size=self.batch_size, extra_metrics=tuple(extra_metrics))
        card, found = self._card(kind, media_of(records), task), task_types[kind].find_labels(records, options)
        if found and not (card.labels and (kind == "vqa" or set(found) <= set(card.labels))):
            logger.info("Choosing among the %d labels of the data, which are not the model's own.", len(found))
            card = replace(card, labels=found, label_texts=(), class_prompts=card.class_prompts and not card.labels)
        return evaluate(self.model, task_types[kind](card, self.model.config, self.processor, options), records)

    def _card(self, kind: str, media: Media, name: str | None) -> TaskCard:
        config = self.model.config
        if config.tasks and kind not in self._announced and all(card.kind != kind for card in config.tasks):
            self._announced.add(kind)
            logger.warning("This model was not trained on a %s task, so the result is zero-shot.", kind)
        card = config.card(kind, media, name)
        return (
            card
            if card.name in (each.name for each in config.tasks)
            else replace(card, crop=self.processor.image_format.crop)
        )

    def _task(self, kind: type[AnyTask], card: TaskCard) -> AnyTask:
        return kind(card, self.model.config, self.processor)

    def _labels(self, task: LabelledTask, labels: Sequence[str] | None) -> tuple[list[str], EncodedLabels]:
        if labels is None and not task.card.labels:
            raise InputError("This model stores no class names, so give some: --labels A B ..., or labels=[...].")
        names = distinct(task.card.labels if labels is None else labels, "labels")
        return names, task.encode_labels(self.model, names)

    def _for_each(
        self, inputs: Inputs, kind: str, name: str | None, start: Callable[[TaskCard], Run[Result]]
    ) -> list[Result]:
        with evaluating(self.model):
            return map_inputs(
                inputs,
                lambda media: self._card(kind, media, name),
                lambda card: (start(card), self._task(TASK_TYPES[kind], card).visuals),
                self.batch_size,
            )


def _scores(names: Sequence[str], rows: Tensor) -> list[dict[str, float]]:
    return [dict(zip(names, row, strict=True)) for row in rows.tolist()]
