"""From a request to the task, the conversation and the pictures that the commands would use for it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from uniperceiver.errors import InputError, suggest
from uniperceiver.inference.abilities import with_options
from uniperceiver.inference.predictor import Predictor
from uniperceiver.inputs.conversation import Conversation, Message, Picture
from uniperceiver.listening import Refusal
from uniperceiver.model import BASE, TaskCard
from uniperceiver.model.cards import Calibration
from uniperceiver.segments import Tiles
from uniperceiver.serve.completion import Completion, Piece, verdicts
from uniperceiver.serve.engine import shown
from uniperceiver.serve.limits import DATA_ADDRESS, Limits
from uniperceiver.serve.protocol import ChatRequest, ClassifyRequest, EmbeddingRequest, ImagePart, TextPart
from uniperceiver.tasks import TASK_TYPES, Fields, task_class
from uniperceiver.tasks.replies import Replying
from uniperceiver.tasks.visuals import TooManyTiles, Visual

_GREEDY: dict[str, Any] = {"sample": False, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
_OF_CHOOSING = {"model", "messages", "user", "stream", "stream_options", "temperature", "seed"}
"""What can be honoured by a task that chooses its reply among labels, if the temperature is 0."""


class Service:
    """With `only`, it has that one task. `resolution` is for requests that give none."""

    def __init__(
        self, predictor: Predictor, limits: Limits, only: str | None = None, resolution: int | None = None
    ) -> None:
        self.predictor, self.config = predictor, predictor.model.config
        self.limits, self.resolution = limits, resolution
        self.names = list(dict.fromkeys(card.name for card in self.config.tasks))
        self.names = self.names if only is None else [self.checked(only)]
        if resolution is not None:
            self._with_options(self.config.tasks[0], {"resolution": resolution})

    def checked(self, name: str) -> str:
        if name not in self.names:
            message = f"There is no task called {name[:100]!r}. {suggest(name[:100], self.names)}"
            raise Refusal(404, message, param="model", code="model_not_found")
        return name

    def kind_of(self, request: ChatRequest) -> str:
        """The base model captions a picture that comes alone, and otherwise answers."""
        kinds = [card.kind for card in self.config.tasks if card.name == self.checked(request.model)]
        if request.response_format and request.response_format.type != "text":
            return "fields"
        if request.model == BASE and self.config.chat:
            return "vqa" if any(_texts(request)) else "caption"
        if request.model == BASE or kinds[0] not in ("caption", "vqa", "fields", "classification"):
            raise InputError(f"{request.model} writes no replies. Use /v1/embeddings or /v1/classify.")
        return kinds[0]

    def generates(self, request: ChatRequest) -> bool:
        """Whether the reply comes from `completion`, and not from `choice`."""
        return (kind := self.kind_of(request)) != "classification" and (kind == "fields" or self.config.generates(kind))

    def completion(self, request: ChatRequest) -> Completion:
        """Decodes the pictures, and does not touch the model."""
        asked, task = self._conversation(request), self._task(request)
        prompt, has_own_words = task.card.prompt, any(_texts(request))
        if task.card.kind == "vqa":
            asked = asked.with_instruction(prompt)
        else:
            alone = [each.role == "user" and not each.text and prompt for each in asked.messages]
            pairs = zip(asked.messages, alone, strict=True)
            asked = Conversation(tuple(replace(x, parts=(*x.parts, prompt)) if bare else x for x, bare in pairs))
        if has_own_words and not (self.config.chat or prompt):
            raise InputError("This model has never seen a prompt, so it cannot follow one. Send the picture alone.")
        if isinstance(task, Fields) and [each.text for each in asked.messages] != [prompt]:
            # What a task has learned of its own confidence holds for its own prompt only.
            task.card, task.known = replace(task.card, calibration=Calibration()), None
        pictures = self._pictures(task, asked)
        if isinstance(visual := shown(task, pictures), Tiles):
            count = len(task.tokens(visual, [asked])[0].ids)
        else:
            count = len(task.tokenizer.encode(asked.messages[-1].text))
        if count >= self.config.text.max_length:
            raise self._too_long()
        return Completion(request, task, asked, pictures, count)

    def choice(self, request: ChatRequest) -> Piece:
        """The reply of a task that chooses among its classes or answers. Runs the model."""
        given = request.model_dump(exclude_defaults=True).keys() - _OF_CHOOSING
        for name in sorted(given | ({"temperature"} if request.temperature else set())):
            raise Refusal(400, f"{request.model} chooses among its labels, so {name} has no effect.", param=name)
        asked = self._conversation(request)
        picture, text = _only_picture(asked), asked.messages[0].text
        if (self.kind_of(request) == "vqa") != bool(text):
            raise InputError(f"Send {request.model} a picture {'alone' if text else 'and a question'}.")
        if text:
            (answer,) = self.predictor.answer(picture, text, task=request.model)
            return Piece(answer, finish_reason="stop", extras=verdicts(answer))
        (scores,) = self.predictor.classify(picture, task=request.model)
        row = _label_row(scores)
        return Piece(row.pop("label"), finish_reason="stop", extras=row)

    def embeddings(self, request: EmbeddingRequest) -> tuple[list[Tensor], int]:
        """A unit vector for each input, and the tokens of the texts. Runs the model."""
        (texts, files), name = self._inputs(request.input), self.checked(request.model)
        of_texts = iter(self.predictor.embed(texts=texts, task=name) if texts else ())
        of_files = iter(self.predictor.embed(files, task=name) if files else ())
        vectors = [next(of_files if DATA_ADDRESS.match(each) else of_texts) for each in request.input]
        return vectors, sum(len(self.predictor.processor.tokenizer.encode(each)) for each in texts)

    def classes(self, request: ClassifyRequest) -> list[dict[str, Any]]:
        """A row for each input. Runs the model."""
        self.limits.check_texts(request.labels or ())
        scores: Sequence[dict[str, float]]
        if self.config.cards("text_classification", "text", self.checked(request.model))[0].media == "text":
            self.limits.check_texts(request.input)
            scores = self.predictor.classify_text(request.input, request.labels, task=request.model)
        else:
            scores = self.predictor.classify(self.limits.files(request.input), request.labels, task=request.model)
        return [_label_row(each) for each in scores]

    def _inputs(self, inputs: Sequence[str]) -> tuple[list[str], list[bytes]]:
        self.limits.check_texts(texts := [each for each in inputs if not DATA_ADDRESS.match(each)])
        return texts, self.limits.files([each for each in inputs if DATA_ADDRESS.match(each)])

    def _conversation(self, request: ChatRequest) -> Conversation:
        self.limits.check_texts(_texts(request))
        parts = (part for message in request.messages for part in message.content)
        files = iter(self.limits.files([part.image_url.url for part in parts if isinstance(part, ImagePart)]))
        return Conversation(
            tuple(
                Message(
                    "system" if message.role == "developer" else message.role,
                    tuple(x.text if isinstance(x, TextPart) else Picture(next(files)) for x in message.content),
                )
                for message in request.messages
            )
        )

    def _task(self, request: ChatRequest) -> Replying:
        kind, wanted = self.kind_of(request), request.response_format
        if kind == "fields" and (wanted is None or wanted.type != "text"):
            task: Replying = self._fields_task(request)
        else:
            card = self.config.card(kind, "image", request.model)
            writer = TASK_TYPES["caption" if kind == "fields" else kind]
            task = task_class(writer, self.config)(card, self.config, self.predictor.processor)  # type: ignore[assignment]
            task.cache = self.predictor.cache
        if None not in (request.max_tokens, request.max_completion_tokens):
            raise Refusal(400, "Give max_completion_tokens or max_tokens, not both.", param="max_tokens")
        most = request.max_completion_tokens or request.max_tokens or task.card.decoding.max_tokens
        options = request.model_dump(include={"temperature", "top_k", "top_p", "repetition_penalty"})
        # Many clients spell out a top_p of 1, and do not mean that a greedy task should sample.
        is_neutral = request.temperature is None and request.top_p in (None, 1) and not request.top_k
        if request.temperature == 0 or (is_neutral and not task.card.decoding.sample):
            options = {"repetition_penalty": request.repetition_penalty}
            task.card = replace(task.card, decoding=replace(task.card.decoding, **_GREEDY))
        options["max_tokens"] = min(most, self.limits.tokens, self.config.text.max_length)
        options["resolution"] = self.resolution if request.resolution is None else request.resolution
        task.card = task.visuals.card = self._with_options(task.card, options)
        if request.top_logprobs and not (request.logprobs and task.card.decoding.beams == 1):
            message = "top_logprobs needs logprobs, and a task that decodes with one beam."
            raise Refusal(400, message, param="top_logprobs")
        return task

    def _fields_task(self, request: ChatRequest) -> Fields:
        if request.stop:
            raise Refusal(400, "A reply in JSON ends with its object, so it takes no stop.", param="stop")
        wanted = request.response_format and request.response_format.json_schema
        if wanted:
            self.limits.check_texts([json.dumps(wanted.schema_)])
            return self.predictor.fields_task(wanted.schema_, request.model)
        if any(card.schema for card in self.config.tasks if card.name == request.model):
            return self.predictor.fields_task(None, request.model)
        if not any(_texts(request)):
            raise Refusal(400, "Say what the object should hold, or give a json_schema.", param="response_format")
        task = self.predictor.fields_task({"properties": {}, "additionalProperties": True}, request.model)
        task.card = replace(task.card, decoding=replace(task.card.decoding, max_tokens=self.limits.tokens))
        return task

    def _with_options(self, card: TaskCard, options: dict[str, Any]) -> TaskCard:
        return with_options(self.config, self.predictor.processor.image_format, card, options)

    def _pictures(self, task: Replying, asked: Conversation) -> list[Visual]:
        pictures: list[Visual] = []
        for file in asked.pictures if self.config.chat else [_only_picture(asked)]:
            try:
                pictures.append(task.visuals.views(file))
            except TooManyTiles as error:
                raise self._too_long() from error
            tiles = sum(each.places.shape[1] for each in pictures if isinstance(each, Tiles))
            if tiles and tiles * self.config.tile_tokens >= self.config.text.max_length:
                raise self._too_long()
        return pictures

    def _too_long(self) -> Refusal:
        message = f"The messages and pictures leave no room in the model's {self.config.text.max_length:,} tokens."
        return Refusal(413, message, param="messages", code="context_length_exceeded")


def _texts(request: ChatRequest) -> list[str]:
    return [part.text for message in request.messages for part in message.content if isinstance(part, TextPart)]


def _only_picture(asked: Conversation) -> bytes:
    if [each.role for each in asked.messages] != ["user"] or len(asked.pictures) != 1:
        raise InputError("This task takes one message from the user, with one picture.")
    return asked.pictures[0]


def _label_row(scores: dict[str, float]) -> dict[str, Any]:
    return {"label": max(scores, key=scores.__getitem__), "scores": scores} | verdicts(scores)
