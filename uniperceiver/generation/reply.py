"""One reply while it is generated: its beams, its rules, and why it ended."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from uniperceiver.generation.rules import Rule, is_looping, rules_for
from uniperceiver.model.cards import Decoding

FinishReason = Literal["stop", "length"]
"""`length` where a limit cut the reply, or it looped."""


class Beam(NamedTuple):
    tokens: tuple[int, ...] = ()
    """One that has ended keeps its place and its score, and is filled up with the end token."""
    logprobs: tuple[float, ...] = ()
    score: float = 0.0


class Reply:
    """Greedy and sampled decoding are a search with one beam.

    Args:
        rules: applied after those that `decoding` asks for.
        forced: from what one beam has written to the tokens that must follow, which are then not generated.
        generator: a CPU one, so that a seed gives the same draws on any device.
    """

    def __init__(
        self,
        decoding: Decoding,
        end: int,
        rules: Sequence[Rule] = (),
        generator: torch.Generator | None = None,
        forced: Callable[[Sequence[int]], Sequence[int]] | None = None,
    ) -> None:
        self.decoding, self.end, self.generator = decoding, end, generator
        self.rules = [*rules_for(decoding, end), *rules]
        self.limit = decoding.max_tokens
        self.beams = [Beam(), *[Beam(score=-math.inf)] * (decoding.beams - 1)]
        self.finish_reason: FinishReason | None = None
        self.task = ""
        """The route that it is written on, once it is in a batch."""
        self.fed = 0
        """How many tokens of each beam the model has read. The next is picked when it has read them all."""
        self._forced = forced
        self._add_forced()

    @property
    def tokens(self) -> tuple[int, ...]:
        """Of the best beam, with the end token if it has one. Only with one beam are they final before it ends."""
        return self._best().tokens

    @property
    def logprobs(self) -> tuple[float, ...]:
        return self._best().logprobs

    def has_ended(self, beam: Beam) -> bool:
        return beam.tokens[-1:] == (self.end,) or beam.score == -math.inf

    def apply_rules(self, logits: Tensor) -> Tensor:
        """[K, V]"""
        for rule in self.rules:
            logits = rule([beam.tokens for beam in self.beams], logits)
        return logits

    def sample(self, logprobs: Tensor) -> int:
        """A token drawn from [V]."""
        options = self.decoding
        ranked, tokens = (logprobs / options.temperature).topk(min(options.top_k or len(logprobs), len(logprobs)))
        shares = ranked.softmax(dim=0)
        if options.top_p < 1:
            shares = shares.masked_fill(shares.cumsum(dim=0) - shares >= options.top_p, 0.0)
        return int(tokens[int(torch.multinomial(shares.cpu(), 1, generator=self.generator))])

    def extend(self, parents: Sequence[int], tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        """Each beam takes its parent's past, and one more token."""
        self.beams = [
            Beam((*parent.tokens, token), (*parent.logprobs, logprob), parent.score + logprob)
            for parent, token, logprob in zip((self.beams[at] for at in parents), tokens, logprobs, strict=True)
        ]
        self._add_forced()
        open_beams, length = [beam for beam in self.beams if not self.has_ended(beam)], len(self.beams[0].tokens)
        is_unusual = length > max(self.decoding.min_tokens, self.decoding.taught_tokens)
        if not open_beams or length >= self.limit or (is_unusual and is_looping(open_beams[0].tokens)):
            self.finish_reason = "stop" if self.tokens[-1] == self.end else "length"

    def _add_forced(self) -> None:
        if self._forced is not None and not self.has_ended(beam := self.beams[0]):
            tokens = self._forced(beam.tokens)[: max(self.limit - len(beam.tokens), 0)]
            self.beams = [Beam((*beam.tokens, *tokens), beam.logprobs + (0.0,) * len(tokens), beam.score)]

    def _best(self) -> Beam:
        def length(beam: Beam) -> int:
            return beam.tokens.index(self.end) + 1 if self.end in beam.tokens else len(beam.tokens) + 1

        # As logarithms, since a length to the power of the penalty can overflow.
        def cost(beam: Beam) -> float:
            return math.log(max(-beam.score, 1e-300)) - self.decoding.length_penalty * math.log(length(beam))

        best = min(self.beams, key=cost)
        return Beam(best.tokens[: length(best)], best.logprobs[: length(best)], best.score)


class Generation(NamedTuple):
    sequences: Tensor
    """[B, L], filled up with the end token."""
    logprobs: Tensor
    """[B, L], 0 after the end."""

    @classmethod
    def of(cls, replies: Sequence[Reply], end: int, least: int, device: torch.device) -> "Generation":
        """L is the length of the longest, and at `least` this."""
        shape = len(replies), max([least, *(len(reply.tokens) for reply in replies)])
        sequences, logprobs = torch.full(shape, end), torch.zeros(shape)
        for row, reply in enumerate(replies):
            sequences[row, : len(reply.tokens)] = torch.tensor(reply.tokens)
            logprobs[row, : len(reply.tokens)] = torch.tensor(reply.logprobs)
        return cls(sequences.to(device), logprobs.to(device))
