"""Predictions from a model folder alone."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from uniperceiver.data.records import Record, Source
from uniperceiver.data.split_names import split_name
from uniperceiver.errors import InputError, UnreadableInputs, suggest
from uniperceiver.fields.confidence import Extraction
from uniperceiver.fields.schema import infer_schema
from uniperceiver.generation.loop import Decoders
from uniperceiver.generation.reply import Reply
from uniperceiver.inference.abilities import (
    require_chat,
    warn_if_media_differ,
    with_prompt,
)
from uniperceiver.inference.evaluator import evaluate, unseen_records
from uniperceiver.inference.inputs import (
    Inputs,
    MediaInputs,
    Seen,
    distinct,
    in_batches,
    listed,
    listed_texts,
    records_to_score,
)
from uniperceiver.inference.loaded import LoadedModel
from uniperceiver.inference.results import LabelScores, with_familiar
from uniperceiver.inference.sorting import Pick, pick_task, remembering_tasks
from uniperceiver.inputs.conversation import Conversation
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
    task_class,
)
from uniperceiver.tasks.base import media_of
from uniperceiver.tasks.familiarity import is_familiar
from uniperceiver.tasks.replies import GeneratedText, Replying, warn_of_cut
from uniperceiver.tasks.visuals import TileLoader
from uniperceiver.tasks.vqa import ChatVQA

Writing = tuple[MediaInputs, Media, Replying, Sequence[str]]
"""Inputs, which of them a task is to reply to, and any questions."""

_FILES_AT_ONCE = 2
"""For several tasks. What was made of them must still be in memory when the last task comes to them."""

logger = logging.getLogger(__name__)


class Predictor(LoadedModel):
    """Captions, classifies, matches, answers, extracts, chats and embeds.

    Inputs are images, documents or videos: as paths, bytes, open files, PIL images or arrays. Each method returns one
    result per input, in order.
    `task` names the stored task whose experts and settings to use, where the model has several that would do.
    What frozen layers made of the last few pictures stays in memory. With `cache`, it goes to the cache on disk.
    """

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
        resolution: int | None = None,
        generator: torch.Generator | None = None,
        task: str | None = None,
    ) -> list[GeneratedText]:
        """Options that are left out take the model's stored values. `temperature`, `top_k` or `top_p` samples."""
        options, files = dict(locals()), MediaInputs(inputs, self.model)
        cards = {x: with_prompt(self.model.config, self._card("caption", x, task), prompt) for x in files.places}
        self._write(((files, x, self._task(Caption, card, options), ()) for x, card in cards.items()), generator)
        return files.results()

    def _write(self, work: Iterable[Writing], generator: torch.Generator | None = None) -> None:
        """Replies join the batch as their pictures are read and others end, whatever task each belongs to."""
        decoders, waiting = Decoders(self.batch_size), list[tuple[MediaInputs, int, Replying, Reply]]()

        def keep_finished() -> None:
            for files, place, task, reply in (each for each in waiting if each[3].finish_reason):
                files.keep([place], [task.result(reply)])
            waiting[:] = [each for each in waiting if not each[3].finish_reason]

        with evaluating(self.model):
            for files, media, task, questions in work:
                for places, views in files.read(media, task, self.batch_size, questions):
                    asked = [files.conversation(place, task, questions) for place in places]
                    replies = task.begin(decoders, self.model, views, asked, generator)
                    waiting += [(files, place, task, reply) for place, reply in zip(places, replies, strict=True)]
                    keep_finished()
            decoders.finish()
        keep_finished()

    def run(
        self,
        inputs: Inputs,
        tasks: Sequence[str],
        *,
        question: str | None = None,
        texts: Sequence[str] | None = None,
        max_tokens: int | None = None,
        resolution: int | None = None,
    ) -> list[dict[str, Any]]:
        """For each input and task, what that task's own method gives. The tasks share one look at each picture.

        `question` is for those that answer, and `texts` for those that match.
        """
        cards, limits = self.cards(tasks, question, texts), {"max_tokens": max_tokens, "resolution": resolution}
        config, sources, parts = self.model.config, listed(inputs), {name: list[MediaInputs]() for name in cards}
        writers: dict[str, Replying] = {}
        for name, card in cards.items():
            if card.kind == "fields":
                writers[name] = self.fields_task(None, name, max_tokens, resolution)
            elif card.kind == "caption" or (card.kind == "vqa" and config.chat and not card.labels):
                writers[name] = self._task(Caption if card.kind == "caption" else ChatVQA, card, limits)

        def work() -> Iterator[Writing]:
            for some in in_batches(sources, min(self.batch_size, _FILES_AT_ONCE)):
                seen: Seen = {}
                for name, card in cards.items():
                    parts[name].append(files := MediaInputs(some, self.model, seen))
                    questions = [str(question)] * len(some) if card.kind == "vqa" else []
                    if name in writers:
                        yield from ((files, media, writers[name], questions) for media in files.places)
                    elif card.kind == "vqa":
                        self._answer(files, questions, None, name, limits)
                    elif card.kind == "classification":
                        self._classify(files, None, None, name)
                    else:
                        self._match(files, texts or (), name)

        self._write(work())
        columns = [[result for files in own for result in files.outcomes()] for own in parts.values()]
        rows: list[Any] = [dict(zip(cards, row, strict=True)) for row in zip(*columns, strict=True)]
        rows = [next((each for each in row.values() if isinstance(each, InputError)), row) for row in rows]
        warn_of_cut(sum(columns, []))
        if any(isinstance(row, InputError) for row in rows):
            raise UnreadableInputs(rows)
        return rows

    def pick_tasks(self, inputs: Inputs, kind: str | None = None) -> list[Pick]:
        """For each input, the taught task that finds it most familiar. In a tie, one of this `kind` goes first."""
        model, files, cards = self.model, MediaInputs(inputs), remembering_tasks(self.model)
        with evaluating(model):
            for media in files.places:
                card = min(cards, key=lambda card: card.media != media)
                viewer = self._task(TASK_TYPES[card.kind], replace(card, resolution=0))  # Tiles would go unused.
                for places, views in files.read(media, viewer, self.batch_size):
                    files.keep(places, [pick_task(model, cards, each, kind) for each in viewer.through_tower(views)])
        return files.results()

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        stream: bool = False,
        beams: int | None = None,
        length_penalty: float | None = None,
        max_tokens: int | None = None,
        no_repeat_ngram: int | None = None,
        repetition_penalty: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        resolution: int | None = None,
        generator: torch.Generator | None = None,
        task: str | None = None,
    ) -> Any:
        """The assistant's next reply to `messages`, as transformers takes them. The options are those of `caption`.

        With `stream` it comes as an iterator of pieces, the last of which has the `finish_reason`.
        """
        options, asked = dict(locals()), Conversation.from_messages(messages)
        require_chat(self.model.config)
        talker = self._task(ChatVQA, self._card("vqa", "image", task), options)
        pieces = self._stream(talker, asked.with_instruction(talker.card.prompt), generator)
        if stream:
            return pieces
        *first, last = pieces
        warn_of_cut([last])
        return last.following("".join(first))

    def _stream(self, task: ChatVQA, asked: Conversation, generator: torch.Generator | None) -> Iterator[GeneratedText]:
        loader = cast(TileLoader, task.visuals)
        pictures = [loader.views(source) for source in asked.pictures]
        task.prefix(loader.join(pictures), [asked])  # A faulty conversation is refused before any encoding.
        with evaluating(self.model):
            shown = loader.join(task.through_tower(pictures))
            familiar = is_familiar(self.model, task.card, shown)
        pieces = task.stream(self.model, shown, asked, generator)
        while True:
            with evaluating(self.model):  # Not around the `yield`, or the caller too would run without gradients.
                piece = next(pieces, None)
            if piece is None:
                return
            yield with_familiar(piece, familiar)

    def classify(
        self,
        inputs: Inputs,
        labels: Sequence[str] | None = None,
        *,
        template: str | None = None,
        task: str | None = None,
    ) -> list[LabelScores]:
        """The probability of each label: any texts, or by default the trained classes. `template` holds a `{}`."""
        if template is not None and "{}" not in template:
            raise InputError(f"The template {template!r} needs a {{}} where the label goes.")
        self._classify(files := MediaInputs(inputs, self.model), labels, template, task)
        return files.results()

    def _classify(
        self, files: MediaInputs, labels: Sequence[str] | None, template: str | None, task: str | None
    ) -> None:
        with evaluating(self.model):
            for media in files.places:
                card = self._card("classification", media, task, labels)
                classifier = self._task(Classification, replace(card, template=template or card.template))
                encoded = self._labels(classifier, labels)
                for places, pixels in files.read(media, classifier, self.batch_size):
                    probabilities, absolute = classifier.judge(self.model, pixels, encoded)
                    files.keep(places, rows := _scores(encoded.names, probabilities))
                    if absolute is not None:
                        for scores, own in zip(rows, _scores(encoded.names, absolute), strict=True):
                            scores.absolute = dict(own)

    def match(self, inputs: Inputs, texts: Sequence[str], *, task: str | None = None) -> list[LabelScores]:
        """The cosine of each input with each text."""
        self._match(files := MediaInputs(inputs, self.model), texts, task)
        return files.results()

    def _match(self, files: MediaInputs, texts: Sequence[str], task: str | None) -> None:
        names = distinct(texts, "texts")
        with evaluating(self.model):
            for media in files.places:
                matcher = self._task(Retrieval, self._card("retrieval", media, task))
                features = self._kept((matcher.card, *names), partial(matcher.embed_texts, self.model, names))
                for places, pixels in files.read(media, matcher, self.batch_size):
                    files.keep(places, _scores(names, matcher.embed_visuals(self.model, pixels) @ features.T))

    def answer(
        self,
        inputs: Inputs,
        question: str | Sequence[str],
        answers: Sequence[str] | None = None,
        *,
        beams: int | None = None,
        length_penalty: float | None = None,
        max_tokens: int | None = None,
        no_repeat_ngram: int | None = None,
        repetition_penalty: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        resolution: int | None = None,
        generator: torch.Generator | None = None,
        task: str | None = None,
    ) -> list[str]:
        """Answer one question, or one per input, with one of `answers`.

        Without them, a chat model writes its own answer, with the options of `caption`. Another model chooses among
        those that it was trained on.
        """
        options, files = dict(locals()), MediaInputs(inputs, self.model)
        questions = [question] * len(files.sources) if isinstance(question, str) else list(question)
        if len(questions) != len(files.sources):
            raise InputError(f"There are {len(questions)} questions for {len(files.sources)} inputs.")
        self._answer(files, questions, answers, task, options)
        return files.results()

    def _answer(
        self,
        files: MediaInputs,
        questions: Sequence[str],
        answers: Sequence[str] | None,
        task: str | None,
        options: Mapping[str, Any],
    ) -> None:
        with evaluating(self.model):
            for media in files.places:
                answerer = self._task(VQA, self._card("vqa", media, task, answers), options)
                encoded = self._labels(answerer, answers) if answers is not None or answerer.card.labels else None
                if isinstance(answerer, ChatVQA) and encoded is None:
                    self._write([(files, media, answerer, questions)], options.get("generator"))
                    continue
                for places, pixels in files.read(media, answerer, self.batch_size, questions):
                    asked = [Conversation.about(files.sources[place], questions[place]) for place in places]
                    files.keep(places, answerer.answer(self.model, pixels, asked, encoded))

    def extract(
        self,
        inputs: Inputs,
        schema: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        *,
        max_tokens: int | None = None,
        resolution: int | None = None,
        task: str | None = None,
    ) -> list[Extraction]:
        """The `fields` of each document, and the `confidence` of each value. `schema` is a JSON Schema, or its file."""
        files, reader = MediaInputs(inputs, self.model), self.fields_task(schema, task, max_tokens, resolution)
        self._write((files, media, reader, ()) for media in files.places)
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
                for places, pixels in files.read(kind, matcher, self.batch_size):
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
            encoded = self._labels(classifier, labels)
            rows = [classifier.predict(self.model, some, encoded) for some in in_batches(inputs, self.batch_size)]
        return [scores for some in rows for scores in _scores(encoded.names, some)]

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
        schema: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    ) -> Evaluation:
        """Score the model as a `kind` of task on data. Of data with marked splits, the default is `test`, else `val`.

        Classes that the model was not trained on are taken from the data, which makes the score a zero-shot one.
        Records that it was trained on are left out.
        """
        if kind not in task_types:
            raise InputError(f"Unknown kind of task {kind!r}. {suggest(kind, task_types)}")
        records = records_to_score(task_types[kind], data)
        options = TaskOptions(eval_batch_size=self.batch_size, extra_metrics=tuple(extra_metrics))
        if kind == "fields":
            if schema is None and not any(
                card.schema and task in (None, card.name) for card in self.model.config.tasks
            ):
                schema = infer_schema([(record.origin, record.fields) for record in records])
            reader = self.fields_task(schema, task)
            reader.options = options
            return evaluate(self.model, reader, self._unseen(records, reader.card, data))
        # Classes are names, which give nothing away. The answers of the scored questions would.
        found = () if task_types[kind].need == "question" else task_types[kind].find_labels(records, options)
        card = self._card(kind, media_of(records), task, found)
        records = self._unseen(records, card, data)
        if not set(found) <= set(card.labels):
            if len(found) == 1:
                raise InputError(f"The data have only one label, {found[0]!r}, so there is nothing to choose among.")
            logger.info("Choosing among the %d labels of the data, which are not the model's own.", len(found))
            card = replace(card, labels=found, label_texts=(), class_prompts=card.class_prompts and not card.labels)
        config = self.model.config
        scored = task_class(task_types[kind], config)(card, config, self.processor, options)
        return evaluate(self.model, scored.for_evaluation(None, self.cache), records)

    def _unseen(self, records: Sequence[Record], card: TaskCard, data: object) -> list[Record]:
        is_training_split = isinstance(data, Source) and split_name(data.split or "") == "train"
        return list(unseen_records(records, card, self.folder, asked_for=is_training_split))


def _scores(names: Sequence[str], rows: Tensor) -> list[LabelScores]:
    return [LabelScores(zip(names, row, strict=True)) for row in rows.tolist()]
