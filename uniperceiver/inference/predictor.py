"""Predictions from a model folder alone."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from uniperceiver.data.records import Source
from uniperceiver.data.split_names import split_name
from uniperceiver.errors import InputError, suggest
from uniperceiver.export import ExportedModel
from uniperceiver.export.folder import is_exported
from uniperceiver.inference.abilities import caveat, warn_if_media_differ, with_prompt
from uniperceiver.inference.devices import pick_device, pick_dtype
from uniperceiver.inference.evaluator import evaluate, unseen_records
from uniperceiver.inference.inputs import Inputs, MediaInputs, distinct, in_batches, listed_texts, records_to_score
from uniperceiver.loading.locating import at_revision, find_folder
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import TaskCard
from uniperceiver.model.cards import Media
from uniperceiver.model.encoder import evaluating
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
        self.folder: Path | None = None
        """Where the model was loaded from."""
        self._announced: set[str] = set()

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "float32",
        batch_size: int = 16,
        revision: str | None = None,
    ) -> "Predictor":
        """Load a model folder or a Hugging Face id, by default onto the GPU if there is one.

        It is one of ours, or a SigLIP, CLIP or SmolVLM. An exported folder runs on ONNX Runtime, on the CPU.
        """
        folder = find_folder(at_revision(model, revision))
        kind, device = (ExportedModel, device or "cpu") if is_exported(folder) else (UniPerceiver, device)
        loaded = kind.from_pretrained(folder, device=pick_device(device), dtype=pick_dtype(dtype))
        predictor = cls(loaded, UniPerceiverProcessor.from_pretrained(folder), batch_size=batch_size)
        predictor.folder = folder
        return predictor

    def caption(
        self,
        inputs: Inputs,
        *,
        prompt: str | None = None,
        beams: int | None = None,
        length_penalty: float | None = None,
        max_tokens: int | None = None,
        no_repeat_ngram: int | None = None,
        repetition_penalty: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: torch.Generator | None = None,
        task: str | None = None,
    ) -> list[str]:
        """Options that are left out take the model's stored values. `temperature`, `top_k` or `top_p` samples."""
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        options: dict[str, Any] = {"beams": beams, "length_penalty": length_penalty, "max_tokens": max_tokens}
        options |= {"no_repeat_ngram": no_repeat_ngram, "repetition_penalty": repetition_penalty}
        if any(value is not None for value in sampling.values()):
            options |= {**sampling, "sample": True, "beams": 1 if beams is None else beams}
        changes = {name: value for name, value in options.items() if value is not None}

        files = MediaInputs(inputs)
        for media in files.places:
            card = with_prompt(self.model.config, self._card("caption", media, task), prompt)
            captioner = self._task(Caption, replace(card, decoding=replace(card.decoding, **changes)))
            for places, pixels in files.read(media, captioner.visuals, self.batch_size):
                tokens = captioner.generate(self.model, pixels, generator)
                files.keep(places, self.processor.batch_decode(tokens))
        return files.results()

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
        files = MediaInputs(inputs)
        with evaluating(self.model):
            for media in files.places:
                card = self._card("classification", media, task, labels)
                classifier = self._task(Classification, replace(card, template=template or card.template))
                names, encoded = self._labels(classifier, labels)
                for places, pixels in files.read(media, classifier.visuals, self.batch_size):
                    files.keep(places, _scores(names, classifier.predict(self.model, pixels, encoded)))
        return files.results()

    def match(self, inputs: Inputs, texts: Sequence[str], *, task: str | None = None) -> list[dict[str, float]]:
        """The cosine of each input with each text."""
        files, names = MediaInputs(inputs), distinct(texts, "texts")
        with evaluating(self.model):
            for media in files.places:
                matcher = self._task(Retrieval, self._card("retrieval", media, task))
                features = matcher.embed_texts(self.model, names)
                for places, pixels in files.read(media, matcher.visuals, self.batch_size):
                    files.keep(places, _scores(names, matcher.embed_visuals(self.model, pixels) @ features.T))
        return files.results()

    def answer(
        self,
        inputs: Inputs,
        question: str | Sequence[str],
        answers: Sequence[str] | None = None,
        *,
        task: str | None = None,
    ) -> list[str]:
        """Answer one question, or one per input, with one of `answers`.

        Without them, a chat model writes its own answer, and another chooses among those that it was trained on.
        """
        files = MediaInputs(inputs)
        questions = [question] * len(files.sources) if isinstance(question, str) else list(question)
        if len(questions) != len(files.sources):
            raise InputError(f"There are {len(questions)} questions for {len(files.sources)} inputs.")
        with evaluating(self.model):
            for media in files.places:
                asked = self._task(VQA, self._card("vqa", media, task, answers))
                chooses = answers is not None or asked.card.labels
                names, encoded = self._labels(asked, answers) if chooses else ([], None)
                for places, pixels in files.read(media, asked.visuals, self.batch_size):
                    some = [questions[place] for place in places]
                    files.keep(places, asked.answer(self.model, pixels, some, names, encoded))
        return files.results()

    def embed(
        self,
        inputs: Inputs | None = None,
        *,
        texts: str | Sequence[str] | None = None,
        media: Media | None = None,
        task: str | None = None,
    ) -> Tensor:
        """Unit vectors [n, F] on the CPU, for images and clips or else for `texts`. Their products are `match`'s.

        `media`, `image` or `video`, says what the texts are to be compared with, where a model tells those apart.
        """
        if (inputs is None) == (texts is None):
            raise InputError("Give either images and clips, or texts=.")
        files, queries = MediaInputs([] if inputs is None else inputs), listed_texts(texts)
        with evaluating(self.model):
            if queries:
                warn_if_media_differ(self.model.config, task, media)
                matcher = self._task(Retrieval, self._card("retrieval", media or "image", task))
                return matcher.embed_texts(self.model, queries).cpu()
            for kind in files.places:
                matcher = self._task(Retrieval, self._card("retrieval", kind, task))
                for places, pixels in files.read(kind, matcher.visuals, self.batch_size):
                    files.keep(places, matcher.embed_visuals(self.model, pixels).cpu())
        return torch.stack(files.results()) if files.sources else torch.zeros(0, self.model.config.features)

    def classify_text(
        self,
        texts: str | Sequence[str | tuple[str, str]],
        labels: Sequence[str] | None = None,
        *,
        template: str | None = None,
        task: str | None = None,
    ) -> list[dict[str, float]]:
        """The probability of each label for sentences or pairs. `template` holds `{a}`, `{mask}` and perhaps `{b}`."""
        card = self._card("text_classification", "text", task, labels)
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
        Records that it was trained on are left out.
        """
        if kind not in task_types:
            raise InputError(f"Unknown kind of task {kind!r}. {suggest(kind, task_types)}")
        records = records_to_score(task_types[kind], data)
        options = TaskOptions(eval_batch_size=self.batch_size, extra_metrics=tuple(extra_metrics))
        # Classes are names, which give nothing away. The answers of the scored questions would.
        found = () if task_types[kind].need == "question" else task_types[kind].find_labels(records, options)
        card = self._card(kind, media_of(records), task, found)
        is_training_split = isinstance(data, Source) and split_name(data.split or "") == "train"
        records = unseen_records(records, card, self.folder, asked_for=is_training_split)
        if not set(found) <= set(card.labels):
            if len(found) == 1:
                raise InputError(f"The data have only one label, {found[0]!r}, so there is nothing to choose among.")
            logger.info("Choosing among the %d labels of the data, which are not the model's own.", len(found))
            card = replace(card, labels=found, label_texts=(), class_prompts=card.class_prompts and not card.labels)
        return evaluate(self.model, task_types[kind](card, self.model.config, self.processor, options), records)

    def _card(self, kind: str, media: Media, name: str | None, labels: Sequence[str] | None = None) -> TaskCard:
        config = self.model.config
        card = config.card(kind, media, name, listed_texts(labels))
        if (warning := caveat(config, kind, name)) and kind not in self._announced:
            self._announced.add(kind)
            logger.warning("%s", warning)
        is_stored = card.name in (each.name for each in config.tasks)
        return card if is_stored else replace(card, crop=self.processor.image_format.crop)

    def _task(self, kind: type[AnyTask], card: TaskCard) -> AnyTask:
        return kind(card, self.model.config, self.processor)

    def _labels(self, task: LabelledTask, labels: Sequence[str] | None) -> tuple[list[str], EncodedLabels]:
        if labels is None and not task.card.labels:
            raise InputError("This model stores no class names, so give some: --labels A B ..., or labels=[...].")
        names = distinct(task.card.labels if labels is None else labels, "labels")
        return names, task.encode_labels(self.model, names)


def _scores(names: Sequence[str], rows: Tensor) -> list[dict[str, float]]:
    return [dict(zip(names, row, strict=True)) for row in rows.tolist()]
