"""Rules: functions on the logits, which the loop applies before it picks. K beams, V tokens.

A new rule is a function here. `rules_for` adds it to every reply, or a caller hands it to one `Reply`.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from uniperceiver.model.cards import Decoding

Written = Sequence[Sequence[int]]
"""The tokens that each beam has generated."""
Rule = Callable[[Written, Tensor], Tensor]
"""From those and the logits [K, V] to new logits. Minus infinity forbids a token, and leaves the others as likely as
they were."""

_SHORT_LOOP = 48, 96
_LONG_LOOP = 4, 768
"""A loop is at least this many copies of one run of tokens, and at least this many tokens. Real tables have fewer
equal rows on end."""


def rules_for(decoding: Decoding, end: int, prompt: Sequence[int] = ()) -> list[Rule]:
    """What the options ask for. The tokens of `prompt` count as already written when repeats are judged."""
    rules: list[Rule] = []
    if decoding.repetition_penalty != 1:
        rules.append(partial(penalize_repeats, decoding.repetition_penalty, prompt))
    if decoding.no_repeat_ngram:
        rules.append(partial(forbid_ngrams, decoding.no_repeat_ngram, prompt))
    if decoding.min_tokens:
        rules.append(partial(forbid_early_end, decoding.min_tokens, end))
    return rules


def penalize_repeats(penalty: float, prompt: Sequence[int], written: Written, logits: Tensor) -> Tensor:
    history = _history(prompt, written, logits)
    used = logits.gather(1, history)
    return logits.scatter(1, history, torch.where(used < 0, used * penalty, used / penalty))


def forbid_ngrams(size: int, prompt: Sequence[int], written: Written, logits: Tensor) -> Tensor:
    """Rule out each token that would complete a run of `size` which its beam already has."""
    history = _history(prompt, written, logits)
    if history.shape[1] < size:
        return logits
    ngrams = history.unfold(1, size, 1)
    repeats = (ngrams[..., :-1] == history[:, None, history.shape[1] - size + 1 :]).all(dim=2)
    return logits.scatter_add(1, ngrams[..., -1], torch.where(repeats, -torch.inf, 0.0))


def forbid_early_end(least: int, end: int, written: Written, logits: Tensor) -> Tensor:
    if len(written[0]) >= least:
        return logits
    return logits.index_fill(1, torch.tensor([end], device=logits.device), -torch.inf)


def begin_with(tokens: Sequence[int], written: Written, logits: Tensor) -> Tensor:
    """Leave no choice until `tokens` are written."""
    if len(written[0]) >= len(tokens):
        return logits
    return logits.masked_fill(
        torch.arange(logits.shape[1], device=logits.device) != tokens[len(written[0])], -torch.inf
    )


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether the text ends in so many copies of one run of tokens that it is not going to stop."""
    if len(tokens) < _SHORT_LOOP[1]:
        return False
    for period in range(1, len(tokens) // _LONG_LOOP[0] + 1):
        if tokens[-1] == tokens[-1 - period]:
            length = min(max(copies * period, least) for copies, least in (_SHORT_LOOP, _LONG_LOOP))
            if length <= len(tokens) and tokens[-length:-period] == tokens[period - length :]:
                return True
    return False


def _history(prompt: Sequence[int], written: Written, like: Tensor) -> Tensor:
    return torch.tensor([[*prompt, *tokens] for tokens in written], dtype=torch.long, device=like.device)
