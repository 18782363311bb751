"""The one decoding loop. Replies join and leave its batch at any step. K beams, V tokens, F feature width."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import compress
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uniperceiver import comm
from uniperceiver.generation.reply import Reply
from uniperceiver.layers.cache import KVCache
from uniperceiver.model import captions
from uniperceiver.model.config import ModelConfig
from uniperceiver.model.prepared import Mixed
from uniperceiver.model.routing import Routing
from uniperceiver.segments import Route, Segment

_TEXTS_AT_ONCE = 32
_FIRST_ROOM = 128
"""Tokens for each beam. A cache grows when a reply needs more."""


class Stepper(Protocol):
    """What the loop needs of an `Encoder`, and so of the exported graphs that stand in for one."""

    config: ModelConfig
    group: comm.Group
    free_rows: int

    def routing(self, routes: Iterable[Route]) -> Routing: ...

    def prefill(self, segments: Sequence[Segment], routing: Routing, cache: KVCache) -> None: ...

    def __call__(
        self, segments: Sequence[Segment], routing: Routing, cache: KVCache | None = None, *, project: bool = True
    ) -> Tensor: ...


class Decoder:
    """Generates for `task`, and in the same batch for any other that has the same `UniPerceiver.batch_key`.

    The model must be in evaluation mode, with gradients off. Every reply has `beams` beams. Unless a connector turns
    their pictures into text, those in the batch at one time have equally many frames.

    Args:
        scorer: from features [n, F] to logits [n, V].
    """

    def __init__(self, encoder: Stepper, task: str, scorer: Callable[[Tensor], Tensor], beams: int = 1) -> None:
        self.encoder, self.config, self.task, self.scorer = encoder, encoder.config, task, scorer
        self.beams = beams
        self.replies: list[Reply] = []
        self._routings: dict[str, Routing] = {}
        self._mixed: Mixed | None = None
        self._last: tuple[list[str], Routing] | None = None
        self._cache = KVCache(0, 0)
        self._device = torch.device("cpu")

    def add(self, prefix: Sequence[Segment], replies: Sequence[Reply]) -> None:
        """Read the rows of `prefix`, give each of their `replies` its first token, and let them join the batch."""
        room = min(max((reply.limit for reply in replies), default=0) + 1, _FIRST_ROOM) * self.beams
        cache, self._device = KVCache(self.config.depth, room, groups=self.beams), prefix[0].device
        for reply in replies:
            reply.task = prefix[0].route.task
        self.encoder.prefill(prefix, self._routing([prefix[0].route.task]), cache)
        if self.config.tower("text").rotary:  # A table of positions starts anew with the reply.
            assert cache.visible is not None
            for reply, used in zip(replies, cache.visible[:, 0].sum(dim=1).tolist(), strict=True):
                reply.limit = min(reply.limit, self.config.text.max_length - used)
        joining = self._advance(list(replies), cache, is_first=True)
        if joining and self.replies:
            self._cache.take_in(cache)
        elif not self.replies:
            self._cache = cache
        self.replies = self.replies + joining

    def step(self) -> list[Reply]:
        """Take every reply one step on, and return them. Those that have finished leave the batch."""
        advanced, self.replies = self.replies, self._advance(self.replies, self._cache, is_first=False)
        return advanced

    def finish(self) -> None:
        """Step until no reply is left. A rank that has none goes on for as long as another needs its weights."""
        while comm.all_reduce_max([len(self.replies)], self.encoder.group)[0]:
            self.step()

    def _routing(self, tasks: list[str]) -> Routing:
        """For a batch whose rows belong to these tasks."""
        if len(set(tasks)) == 1:
            if (task := tasks[0]) not in self._routings:
                self._routings = {task: self.encoder.routing([captions.image_route(task), captions.word_route(task)])}
            return self._routings[task]
        if self._last is None or self._last[0] != tasks:
            routes = [captions.word_route(task) for task in tasks]
            if self._mixed is None or not set(routes) <= set(self._mixed.routes):
                self._mixed = Mixed(self.encoder.prepared, list(dict.fromkeys(routes)))  # type: ignore[attr-defined]
            self._last = tasks, self._mixed.routing(routes)
        return self._last[1]

    def _advance(self, replies: list[Reply], cache: KVCache, *, is_first: bool) -> list[Reply]:
        """Returns those that go on."""
        tasks = [reply.task for reply in replies] or [self.task]
        segments, ready = self._feed(replies, tasks[0], is_first)
        parents = pick(ready, self._logits(segments, cache, tasks).unflatten(0, (len(ready), self.beams)))
        if self.beams > 1:
            cache.follow(parents)
        staying = [row for row, reply in enumerate(replies) if reply.finish_reason is None]
        if len(staying) < len(replies):
            cache.select(self._tensor(staying, (len(staying),)))
        return [replies[row] for row in staying]

    def _feed(self, replies: list[Reply], task: str, is_first: bool) -> tuple[list[Segment], list[Reply]]:
        """The tokens that the model has yet to read, and the replies that are then ready for their next one.

        Forced tokens go in together, as far as that leaves the step no dearer than reading the weights makes it.
        """
        unread = [len(reply.beams[0].tokens) - reply.fed for reply in replies]
        width = max(min(max(unread, default=1), self.encoder.free_rows // max(len(replies), 1)), 1)
        width, counts = (1, [0] * len(replies)) if is_first else (width, [min(each, width) for each in unread])
        ids, positions = [], []
        for reply, count in zip(replies, counts, strict=True):
            runs = (beam.tokens[reply.fed : reply.fed + count] + (0,) * (width - count) for beam in reply.beams)
            ids.append([token for run in runs for token in run])
            positions.append([reply.fed + at + (not is_first) for at in range(width)] * self.beams)
            reply.fed += count
        shape, is_ready = (len(replies), self.beams * width), [a == b for a, b in zip(counts, unread, strict=True)]
        last = None if is_first else self._tensor(ids, shape)
        segments = captions.next_step(self.config, task, last, self._tensor(positions, shape))
        if width > 1 or not all(is_ready):  # Only a reply with one beam is forced. No group sees its padding.
            ends = torch.tensor(counts).clamp(min=1)[:, None]
            groups = (torch.arange(width) < ends).long().to(self._device) - 1
            read = (torch.arange(width) == ends - 1) & torch.tensor(is_ready)[:, None]
            segments = [replace(segments[0], groups=groups, read=read)]
        return segments, list(compress(replies, is_ready))

    def run_uncached(self, prefix: Sequence[Segment], replies: Sequence[Reply]) -> None:
        """The same search, but every step reads all that came before. It is slow, and serves to check the cache."""
        end, rows, step = self.config.text.end_id, list(range(len(replies))), 0
        while comm.all_reduce_max([len(rows)], self.encoder.group)[0]:
            texts = [[[*beam.tokens, end] for beam in replies[row].beams] for row in rows]
            forced, _ = captions.teacher_forced(self.config, self.task, texts or [[[end]]])
            segments = [each[torch.tensor(rows, dtype=torch.long)] for each in prefix]
            logits = self._logits([*segments, *(each[: len(rows)].to(prefix[0].device) for each in forced)], None)
            pick([replies[row] for row in rows], logits[step :: step + 1].unflatten(0, (len(rows), self.beams)))
            rows, step = [row for row in rows if replies[row].finish_reason is None], step + 1

    def log_likelihoods(self, prefix: Sequence[Segment], texts: Sequence[Sequence[int]]) -> Tensor:
        """[B, texts]: the log-probability that each row of `prefix` goes on with each text. It is read once for all."""
        batch, device, beams, scores = len(prefix[0]), prefix[0].device, min(len(texts), _TEXTS_AT_ONCE), []
        start = KVCache(self.config.depth, room=(max(map(len, texts)) + 1) * beams, groups=beams)
        self.encoder.prefill(prefix, self._routing([self.task]), start)
        for at in range(0, len(texts), beams):
            some = [torch.tensor(texts[min(index, len(texts) - 1)]) for index in range(at, at + beams)]
            ids = pad_sequence(some, batch_first=True, padding_value=-1).to(device).expand(batch, -1, -1)
            cache, total = start.fork(), torch.zeros(batch * beams, device=device)
            for step in range(ids.shape[2]):
                last, written = ids[:, :, step - 1].clamp(min=0) if step else None, torch.full_like(ids[:, :, 0], step)
                logits = self._logits(captions.next_step(self.config, self.task, last, written), cache)
                total -= F.cross_entropy(logits, ids[:, :, step].flatten(), ignore_index=-1, reduction="none")
            scores.append(total.view(batch, beams))
        return torch.cat(scores, dim=1)[:, : len(texts)]

    def _logits(self, segments: Sequence[Segment], cache: KVCache | None, tasks: list[str] | None = None) -> Tensor:
        routing = self._routing(tasks or [self.task])
        # That mode makes each small call cheaper, but neither gloo nor FSDP can work on its tensors.
        with torch.inference_mode() if comm.world() is None else nullcontext():
            features = self.encoder(segments, routing, cache, project=self.config.vocabulary == "encoded")
        return self.scorer(features).float()

    def _tensor(self, values: Sequence[object], shape: tuple[int, ...]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device).view(shape)


class Decoders:
    """A `Decoder` for each set of tasks that can share a batch. Each takes in replies as others end, up to `rows`."""

    def __init__(self, rows: float = math.inf) -> None:
        self.rows, self._decoders = rows, dict[object, Decoder]()

    def get(self, key: object, make: Callable[[], Decoder]) -> Decoder:
        if key not in self._decoders:
            self._decoders[key] = make()
        return self._decoders[key]

    def make_room(self, decoder: Decoder, rows: int) -> None:
        while decoder.replies and len(decoder.replies) + rows > self.rows:
            decoder.step()

    def finish(self) -> None:
        for decoder in self._decoders.values():
            decoder.finish()


def pick(replies: Sequence[Reply], logits: Tensor) -> Tensor:
    """Extend each reply by its best or sampled tokens, given logits [B, K, V]. Returns each beam's parent [B, K]."""
    (_, beams, size), device = logits.shape, logits.device
    if not replies:
        return torch.zeros(0, beams, dtype=torch.long, device=device)
    if any(reply.rules for reply in replies):
        ruled = torch.stack([reply.apply_rules(own) for reply, own in zip(replies, logits, strict=True)])
        forbidden = ruled.isneginf()
        options = logits.where(forbidden, ruled).log_softmax(dim=2).masked_fill_(forbidden, -torch.inf)
    else:
        options = logits.log_softmax(dim=2)
    if beams > 1:
        ended = torch.tensor([[reply.has_ended(beam) for beam in reply.beams] for reply in replies], device=device)
        options.masked_fill_(ended[:, :, None], -torch.inf)[:, :, replies[0].end].masked_fill_(ended, 0.0)
    scores = torch.tensor([[beam.score for beam in reply.beams] for reply in replies], device=device)
    picks = (options + (scores - scores.amax(dim=1, keepdim=True))[:, :, None]).flatten(1).topk(beams, dim=1).indices
    for row, reply in enumerate(replies):
        if reply.decoding.sample:
            picks[row] = reply.sample(options[row, 0])
    parents, logprobs = picks // size, options.flatten(1).gather(1, picks)
    for reply, *chosen in zip(replies, parents.tolist(), (picks % size).tolist(), logprobs.tolist(), strict=True):
        reply.extend(*chosen)
    return parents
