"""The one thread that runs the model. Replies join its batch as they come, and other work goes between two steps."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

from torch import Tensor

from uniperceiver.generation.loop import Decoder
from uniperceiver.generation.reply import FinishReason, Reply
from uniperceiver.generation.rules import Rule, Written
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import evaluating
from uniperceiver.tasks.familiarity import is_familiar, known_pictures
from uniperceiver.tasks.replies import Replying
from uniperceiver.tasks.visuals import Visual, middle_view

Result = TypeVar("Result")


@dataclass(frozen=True)
class Progress:
    """The tokens of a reply that can no longer change."""

    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    finish_reason: FinishReason | None = None
    familiar: bool | None = None


@dataclass(eq=False)
class Job:
    task: Replying
    conversation: Conversation
    pictures: list[Visual]
    """Emptied once they have been read."""
    reply: Reply
    ended: threading.Event
    """Set when nobody waits for the reply any longer."""
    report: Callable[[Progress | Exception], None]
    """Called in the engine's thread, on admission and after each step."""
    familiar: bool | None = None


class Engine:
    """It runs inside a `with` block."""

    def __init__(self, model: UniPerceiver, batch_size: int) -> None:
        self.model, self.batch_size = model, batch_size
        self.running: dict[Reply, Job] = {}
        self._waiting: list[Job] = []
        self._decoders: dict[object, Decoder] = {}
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._inbox.put(None)
        self._thread.join()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        job.reply.rules = [partial(_contained, rule, job.report, job.ended) for rule in job.reply.rules]
        self._inbox.put(lambda: self._waiting.append(job))

    async def call(self, work: Callable[[Any], Result], request: object) -> Result:
        """For work that cannot be done a step at a time."""
        future: Future[Result] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(request))
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(run)
        return await asyncio.wrap_future(future)

    def _loop(self) -> None:
        with evaluating(self.model):
            while True:
                with suppress(Empty):
                    if (work := self._inbox.get(block=not (self.running or self._waiting))) is None:
                        return
                    work()
                self._waiting = [job for job in self._waiting if not job.ended.is_set()]
                if self._waiting and len(self.running) < self.batch_size:
                    self._admit(self._waiting.pop(0))
                for key in list(self._decoders):
                    self._step(key)

    def _admit(self, job: Job) -> None:
        task, card, pictures, job.pictures = job.task, job.task.card, job.pictures, []
        try:
            # Each is kept by itself, since a dialogue shows its pictures again with every turn.
            encodes = self.model.config.chat or known_pictures(self.model, card)
            visual = shown(task, task.through_tower(pictures) if encodes else pictures)
            job.familiar = is_familiar(self.model, card, visual)
            key = self.model.batch_key(card)
            decoder = self._decoders.get(key) or self.model.decoder(card)
            decoder.add(task.encoded(self.model, visual, [job.conversation]), [job.reply])
        except Exception as error:
            return job.report(error)
        self._decoders[key], self.running[job.reply] = decoder, job
        return self._publish(job.reply)

    def _step(self, key: object) -> None:
        decoder = self._decoders[key]
        for reply in (reply for reply in decoder.replies if self.running[reply].ended.is_set()):
            reply.finish_reason = "length"
        try:
            advanced = decoder.step() if decoder.replies else []
        except Exception as error:  # Such as a full GPU. The cache is then half written, so its batch is lost.
            for reply in self._decoders.pop(key).replies:
                self.running.pop(reply).report(error)
            return
        for reply in advanced:
            self._publish(reply)
        if not decoder.replies:
            del self._decoders[key]

    def _publish(self, reply: Reply) -> None:
        job = self.running.pop(reply) if reply.finish_reason else self.running[reply]
        is_final = reply.finish_reason or reply.decoding.beams == 1
        if not job.ended.is_set():
            progress = Progress(reply.tokens, reply.logprobs, reply.finish_reason, job.familiar)
            job.report(progress if is_final else Progress())


def shown(task: Replying, pictures: list[Visual]) -> Visual:
    """The one view of them all that a reply follows."""
    joined = task.visuals.join(pictures)
    assert joined is not None
    return middle_view(joined)


def _contained(
    rule: Rule, report: Callable[[Exception], None], ended: threading.Event, written: Written, logits: Tensor
) -> Tensor:
    """A schema can fail in the middle of a reply, which must end that reply and not its batch."""
    try:
        return rule(written, logits)
    except Exception as error:
        ended.set()
        report(error)
        return logits
