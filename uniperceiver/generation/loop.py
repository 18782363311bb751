"""Greedy, beam and sampled decoding as one search, and the likelihood of given texts. K beams, V words."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uniperceiver import comm
from uniperceiver.layers.attention import KVCache
from uniperceiver.model import captions
from uniperceiver.model.cards import Decoding
from uniperceiver.model.config import ModelConfig
from uniperceiver.model.routing import Routing
from uniperceiver.segments import Route, Segment

_TEXTS_AT_ONCE = 32


class Stepper(Protocol):
    """What a search needs of an `Encoder`, and so of the exported graphs that stand in for one."""

    config: ModelConfig
    group: comm.Group

    def routing(self, routes: Iterable[Route]) -> Routing: ...

    def prefill(self, segments: Sequence[Segment], routing: Routing, cache: KVCache) -> None: ...

    def __call__(
        self, segments: Sequence[Segment], routing: Routing, cache: KVCache | None = None, *, project: bool = True
    ) -> Tensor: ...


class Generation(NamedTuple):
    sequences: Tensor
    """[B, max tokens], filled up with the end token."""
    logprobs: Tensor
    """[B, max tokens], 0 after the end."""


def search(
    encoder: Stepper,
    prefix: Sequence[Segment],
    task: str,
    word_logits: Callable[[Tensor], Tensor],
    decoding: Decoding,
    *,
    use_cache: bool = True,
    generator: torch.Generator | None = None,
) -> Generation:
    """Continue each `prefix` with a caption. `word_logits` turns features [n, F] into logits [n, V].

    A beam that has ended keeps its place and its score. The length penalty applies once, when all beams of a sample
    have ended or run out of room, and that sample then leaves the batch.
    """
    config, beams, steps = encoder.config, decoding.beams, decoding.max_tokens
    end, batch, device = config.text.end_id, len(prefix[0]), prefix[0].device
    project = config.vocabulary == "encoded"
    routing = encoder.routing([*(segment.route for segment in prefix), captions.word_route(task)])
    cache = KVCache(config.depth, room=(steps + 1) * beams, groups=beams) if use_cache else None
    if cache is not None:
        encoder.prefill(prefix, routing, cache)

    def next_features(history: Tensor, samples: Tensor) -> Tensor:
        if cache is not None:
            return encoder(captions.next_step(config, task, history), routing, cache, project=project)
        rows = [[[*ids, end] for ids in row] for row in history.tolist()]
        words = [
            segment[: len(rows)].to(device) for segment in captions.teacher_forced(config, task, rows or [[[end]]])[0]
        ]
        segments = [*(segment[samples] for segment in prefix), *words]
        return encoder(segments, routing, project=project)[history.shape[2] :: history.shape[2] + 1]

    result = Generation(torch.full((batch, steps), end, device=device), torch.zeros(batch, steps, device=device))
    samples = torch.arange(batch, device=device)
    history = torch.zeros(batch, beams, 0, dtype=torch.long, device=device)
    logprobs = torch.zeros(batch, beams, 0, device=device)
    ended = torch.zeros(batch, beams, dtype=torch.bool, device=device)
    scores = torch.full((batch, beams), -torch.inf, device=device)
    scores[:, 0] = 0  # The search starts from one empty caption.
    for step in range(steps):
        logits = word_logits(next_features(history, samples)).float().unflatten(0, (len(samples), beams))
        options = _without_repeats(_penalized(logits, history, decoding).log_softmax(dim=2), history, decoding)
        if step < decoding.min_tokens:
            options[:, :, end] = -torch.inf
        options = options.masked_fill(ended[:, :, None], -torch.inf)
        options[:, :, end] = options[:, :, end].masked_fill(ended, 0.0)
        totals = (scores[:, :, None] + options).flatten(1)
        picks = _sample(options[:, 0], decoding, generator) if decoding.sample else totals.topk(beams, dim=1).indices
        parents, tokens = picks // options.shape[2], picks % options.shape[2]
        scores = totals.gather(1, picks)
        history = _extend(history, parents, tokens)
        logprobs = _extend(logprobs, parents, options.flatten(1).gather(1, picks))
        ended = (tokens == end) | scores.isneginf()
        if cache is not None:
            cache.follow(parents)

        done = ended.all(dim=1) | (step == steps - 1)
        if done.any():
            lengths = (history[done] != end).sum(dim=2) + 1.0
            best = (scores[done] / lengths**decoding.length_penalty).argmax(dim=1)
            rows = torch.arange(len(best), device=device)
            result.sequences[samples[done], : step + 1] = history[done][rows, best]
            result.logprobs[samples[done], : step + 1] = logprobs[done][rows, best]
            samples, history, logprobs, ended, scores = (x[~done] for x in (samples, history, logprobs, ended, scores))
            if cache is not None:
                cache.select(~done)
        # A rank that has finished goes on with no rows for as long as another needs its weights.
        if not comm.all_reduce_max([len(samples)], encoder.group)[0]:
            break
    return result


def log_likelihoods(
    encoder: Stepper,
    prefix: Sequence[Segment],
    task: str,
    word_logits: Callable[[Tensor], Tensor],
    texts: Sequence[Sequence[int]],
) -> Tensor:
    """[B, texts]: the log-probability that each `prefix` goes on with exactly each text. It is encoded once for all."""
    config, batch, device = encoder.config, len(prefix[0]), prefix[0].device
    routing = encoder.routing([*(segment.route for segment in prefix), captions.word_route(task)])
    beams, scores = min(len(texts), _TEXTS_AT_ONCE), []
    start = KVCache(config.depth, room=(max(map(len, texts)) + 1) * beams, groups=beams)
    encoder.prefill(prefix, routing, start)
    for at in range(0, len(texts), beams):
        some = [torch.tensor(texts[min(index, len(texts) - 1)]) for index in range(at, at + beams)]
        ids = pad_sequence(some, batch_first=True, padding_value=-1).to(device).expand(batch, -1, -1)
        cache, total = start.fork(), torch.zeros(batch, beams, device=device)
        for step in range(ids.shape[2]):
            segments = captions.next_step(config, task, ids[:, :, :step].clamp(min=0))
            logits = word_logits(encoder(segments, routing, cache, project=config.vocabulary == "encoded")).float()
            total -= F.cross_entropy(logits, ids[:, :, step].flatten(), ignore_index=-1, reduction="none").view_as(
                total
            )
        scores.append(total)
    return torch.cat(scores, dim=1)[:, : len(texts)]


def _penalized(logits: Tensor, history: Tensor, decoding: Decoding) -> Tensor:
    """Apply the repetition penalty to logits [B, K, V], given what each beam has written [B, K, t]."""
    if decoding.repetition_penalty == 1:
        return logits
    used, penalty = logits.gather(2, history), decoding.repetition_penalty
    return logits.scatter(2, history, torch.where(used < 0, used * penalty, used / penalty))


def _without_repeats(logprobs: Tensor, history: Tensor, decoding: Decoding) -> Tensor:
    """Rule out each token that would complete an n-gram which its beam has already written."""
    size, written = decoding.no_repeat_ngram, history.shape[2]
    if not 0 < size <= written:
        return logprobs
    ngrams = history.unfold(2, size, 1)
    repeats = (ngrams[..., :-1] == history[:, :, None, written - size + 1 :]).all(dim=3)
    return logprobs.scatter_add(2, ngrams[..., -1], torch.where(repeats, -torch.inf, 0.0))


def _extend(past: Tensor, parents: Tensor, new: Tensor) -> Tensor:
    """[B, K, t] to [B, K, t + 1]: each beam takes its parent's past and adds `new` [B, K]."""
    rows = torch.arange(len(past), device=past.device)[:, None]
    return torch.cat([past[rows, parents], new[:, :, None]], dim=2)


def _sample(logprobs: Tensor, decoding: Decoding, generator: torch.Generator | None) -> Tensor:
    """[B, V] to [B, 1]. `generator` is a CPU one, so that a seed gives the same draws on any device."""
    ranked, words = (logprobs / decoding.temperature).topk(min(decoding.top_k or logprobs.shape[1], logprobs.shape[1]))
    shares = ranked.softmax(dim=1)
    if decoding.top_p < 1:
        shares = shares.masked_fill(shares.cumsum(dim=1) - shares >= decoding.top_p, 0.0)
    return words.gather(1, torch.multinomial(shares.cpu(), 1, generator=generator).to(words.device))
