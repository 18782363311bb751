"""One reply on its way to a client: from the engine's tokens to pieces of text. V tokens."""

import asyncio
import json
import threading
from bisect import bisect_left
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uniperceiver.generation.rules import Written
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.serve.engine import Engine, Job, Progress
from uniperceiver.serve.protocol import ChatRequest
from uniperceiver.tasks import Fields
from uniperceiver.tasks.replies import Replying
from uniperceiver.tasks.visuals import Visual

_IMPOSSIBLE = -9999.0
"""OpenAI's log-probability for a token that cannot come."""


@dataclass
class Piece:
    """The last of a reply has the fields from `finish_reason` on."""

    text: str
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_tokens: int = 0
    tokens: int = 0
    extras: dict[str, Any] = field(default_factory=dict)
    """What the commands give besides the text, such as `confidence`."""


class Completion:
    def __init__(
        self,
        request: ChatRequest,
        task: Replying,
        conversation: Conversation,
        pictures: list[Visual],
        prompt_tokens: int,
    ) -> None:
        self.task, self.prompt_tokens = task, prompt_tokens
        self._stops, self._wants_logprobs = request.stop, request.logprobs
        self._conversation, self._pictures = conversation, pictures
        self._reply = task.new_reply(None if request.seed is None else torch.Generator().manual_seed(request.seed))
        self._likeliest: dict[int, list[tuple[int, float]]] = {}
        self._top = request.top_logprobs
        if self._top:
            self._reply.rules.append(partial(_note_likeliest, self._likeliest, self._top))
        self._reports: asyncio.Queue[Progress | Exception] = asyncio.Queue(1)

    async def start(self, engine: Engine, ended: threading.Event) -> AsyncIterator[Piece]:
        """Returns when the reply has joined the batch."""
        loop = asyncio.get_running_loop()

        def report(newest: Progress | Exception) -> None:
            loop.call_soon_threadsafe(_keep_newest, self._reports, newest)

        engine.submit(Job(self.task, self._conversation, self._pictures, self._reply, ended, report))
        self._pictures = []
        return self._pieces(await self._next())

    async def _next(self) -> Progress:
        if isinstance(newest := await self._reports.get(), Exception):
            raise newest
        return newest

    async def _pieces(self, progress: Progress) -> AsyncIterator[Piece]:
        shown, listed = 0, 0
        # Known values may replace what has been written, so nothing is final before the end.
        is_revised = isinstance(self.task, Fields) and self.task.known is not None
        while True:
            text, count, has_stopped = cut_at_stop(self.task.tokenizer, progress.tokens, self._stops)
            if has_stopped or progress.finish_reason:
                break
            # Held back are the first bytes of a character, spaces that may end the text, and what may begin a stop.
            text = text.rstrip("\ufffd").rstrip()
            text = text[: max(len(text) + 1 - max(map(len, self._stops), default=1), 0)]
            if len(text) > shown and not is_revised:
                yield Piece(text[shown:], self._logprobs(progress, listed, count))
                shown, listed = len(text), count
            progress = await self._next()
        extras = verdicts(progress)
        if isinstance(self.task, Fields):
            found = self.task.result(self._reply)
            extras["confidence"] = found.confidence
            text = json.dumps(found.fields, ensure_ascii=False) if is_revised else text
        reason = "stop" if has_stopped else progress.finish_reason
        yield Piece(text[shown:], self._logprobs(progress, listed, count), reason, self.prompt_tokens, count, extras)

    def _logprobs(self, progress: Progress, start: int, stop: int) -> list[dict[str, Any]]:
        entries = []
        for at in range(start, stop) if self._wants_logprobs else ():
            own = progress.tokens[at], progress.logprobs[at]
            # A token that the schema forced had no rivals.
            top = [self._entry(*each) for each in self._likeliest.get(at, [own][: self._top])]
            entries += [self._entry(*own) | {"top_logprobs": top}] * (own[0] != self._reply.end)
        return entries

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text = self.task.tokenizer.backend.decode([token], skip_special_tokens=False)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}


def verdicts(result: object) -> dict[str, Any]:
    """Those of `familiar`, `fits` and `absolute` that the task can give."""
    names = ("familiar", "fits", "absolute")
    return {name: value for name in names if (value := getattr(result, name, None)) is not None}


def cut_at_stop(tokenizer: TextTokenizer, tokens: Sequence[int], stops: Sequence[str]) -> tuple[str, int, bool]:
    """The text before the first stop, the tokens up to the end of that stop, and whether there is one."""

    def starts(count: int) -> list[int]:
        text = tokenizer.decode(tokens[:count]).lstrip()
        return [text.index(stop) for stop in stops if stop in text]

    if not (stops and starts(len(tokens))):
        return tokenizer.decode(tokens).strip(), len(tokens), False
    # The result must not depend on how far the engine has run ahead.
    count = bisect_left(range(len(tokens)), True, key=lambda count: bool(starts(count)))
    return tokenizer.decode(tokens[:count]).lstrip()[: min(starts(count))], count, True


def _keep_newest(reports: asyncio.Queue[Progress | Exception], report: Progress | Exception) -> None:
    """Each report holds all the earlier ones, so a slow client costs no memory."""
    if reports.full():
        reports.get_nowait()
    reports.put_nowait(report)


def _note_likeliest(notes: dict[int, list[tuple[int, float]]], count: int, written: Written, logits: Tensor) -> Tensor:
    """A rule that leaves the logits [1, V] as they are."""
    logprobs, tokens = logits[0].log_softmax(dim=0).topk(min(count, logits.shape[1]))
    notes[len(written[0])] = [
        each for each in zip(tokens.tolist(), logprobs.tolist(), strict=True) if each[1] > _IMPOSSIBLE
    ]
    return logits
