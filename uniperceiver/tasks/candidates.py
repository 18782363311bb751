"""Training against a sample of the targets, where encoding them all in every step would cost too much."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver.model import ModelConfig
from uniperceiver.model.vocabulary import word_targets
from uniperceiver.segments import Batch, Route, Segment


class Candidates(NamedTuple):
    chosen: Tensor
    """[n] indices into all targets, ascending."""
    places: Tensor
    """For each of all targets, its place among the chosen."""
    offsets: Tensor | None
    """[n], for `Batch.offsets`."""


def sample_candidates(needed: Tensor, total: int, others: int) -> Candidates:
    """All `needed` targets, and `others` of the rest drawn uniformly (0 for all).

    A drawn target stands for all that were left out: its logit is raised by the log of their ratio, which makes the
    softmax's denominator an unbiased estimate of the full one.
    """
    required = torch.zeros(total, dtype=torch.bool).index_fill(0, needed.flatten(), True)
    rest = (~required).nonzero()[:, 0]
    if not others or len(rest) <= others:
        return Candidates(torch.arange(total), torch.arange(total), None)
    kept = required.index_fill(0, rest[torch.randperm(len(rest))[:others]], True)
    chosen = kept.nonzero()[:, 0]
    return Candidates(chosen, (kept.cumsum(0) - 1).clamp(min=0), ~required[chosen] * math.log(len(rest) / others))


def word_batch(config: ModelConfig, task: str, inputs: tuple[Segment, ...], words: Tensor, others: int) -> Batch:
    """A batch that predicts `words` [B, L] at the `read` positions of the last input segment."""
    if config.vocabulary == "tied":
        return Batch(inputs, None, words)
    chosen, places, offsets = sample_candidates(words[inputs[-1].read], config.text.vocab_size, others)
    return Batch(inputs, word_targets(chosen, config.text.end_id, task), places[words], offsets=offsets)


def vocabulary_routes(config: ModelConfig, task: str) -> list[Route]:
    """What scoring every word needs, besides the routes of the inputs."""
    return [Route.of_words(task)] if config.vocabulary == "encoded" else []
