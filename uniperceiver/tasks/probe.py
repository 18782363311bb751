"""A linear classifier on frozen features, which starts from the class names. F feature width, C classes.

Its logits are a weighted sum of two terms: a ridge regression on the labels, and what the model said before. The two
weights are fitted to predictions for pictures that the regression has not seen, which also calibrates the sum.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_FOLDS = 10
_PENALTIES = (0.1, 0.5, 2.5)
"""Of the ridge, over the features' total variance."""
_EVIDENCE = 2.0
"""By how much a stronger penalty must lower the summed loss. On few pictures the lowest loss is mostly chance."""
_USUAL_WEIGHTS = (10.0, 0.25)
_MOST_ROWS = 5000
"""Enough to fit two weights."""


class Probe(NamedTuple):
    vectors: Tensor
    """[C, F]. Their products with a unit feature are its logits."""
    held_out: Tensor
    """[n, C]: each picture's logits, by a regression on the other folds."""
    is_judged: Tensor
    """[n], false where those had no picture of its class."""


def fit_probe(features: Tensor, labels: Tensor, prior: Tensor, identities: Sequence[Hashable]) -> Probe:
    """For unit `features` [n, F], from the `prior` class vectors [C, F]. Copies have equal `identities`."""
    x, prior, classes = features.double(), prior.double(), len(prior)
    folds, sizes = _folds(labels, identities), labels.bincount(minlength=classes)
    # Every class counts alike, or a regression would all but ignore the small ones.
    weighted = x * (len(x) / sizes.count_nonzero() / sizes[labels])[:, None]

    def sums(rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        return weighted[rows].T @ x[rows], torch.zeros_like(prior).index_add(0, labels[rows], weighted[rows]).T

    gram, totals = sums(slice(None))
    parts = [(rows, *sums(rows)) for rows in (folds == fold for fold in folds.unique())]
    is_judged = torch.zeros(len(x), dtype=torch.bool)
    for rows, _, _ in parts:
        is_judged[rows] = torch.isin(labels[rows], labels[~rows])

    fits, before, variance = [], x @ prior.T, x.var(dim=0, correction=0).sum().clamp(min=1e-8)
    for step, penalty in enumerate(_PENALTIES):
        ridge, scores = gram + penalty * variance * torch.eye(len(gram)), torch.empty_like(before)
        for rows, own_gram, own_totals in parts:
            scores[rows] = x[rows] @ torch.linalg.solve(ridge - own_gram, totals - own_totals)
        (gain, trust), loss = fit_weights([scores[is_judged], before[is_judged]], labels[is_judged], _USUAL_WEIGHTS)
        vectors = gain * torch.linalg.solve(ridge, totals).T + trust * prior
        fits.append((loss + step * _EVIDENCE, vectors.float(), (gain * scores + trust * before).float()))
    _, vectors, held_out = min(fits, key=lambda each: each[0])
    return Probe(vectors, held_out, is_judged)


def _folds(labels: Tensor, identities: Sequence[Hashable]) -> Tensor:
    """[n]. Each class is dealt out in turn, and copies stay together."""
    dealt, found = Counter[int](), dict[Hashable, int]()
    for label, identity in zip(labels.tolist(), identities, strict=True):
        if identity not in found:
            found[identity] = dealt[label] % _FOLDS
            dealt[label] += 1
    return torch.tensor([found[identity] for identity in identities])


def fit_weights(terms: Sequence[Tensor], labels: Tensor, usual: Sequence[float]) -> tuple[list[float], float]:
    """The positive weights with which a sum of logits [n, C] best predicts `labels`, and its summed loss.

    They are drawn towards the `usual` ones. As in Platt scaling, the labels are doubted a little, by less the more
    there are, or a few right predictions would lead to certainty.
    """
    rows = slice(None, None, len(labels) // _MOST_ROWS + 1)
    logits, labels = torch.stack([each[rows].double() for each in terms], dim=2), labels[rows]
    start = torch.tensor(usual, dtype=torch.float64)
    logs = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS([logs], max_iter=50, line_search_fn="strong_wolfe")

    @torch.enable_grad()
    def loss() -> Tensor:
        optimizer.zero_grad()
        doubt, weights = 0.2 / (len(labels) + 2), start * logs.exp()
        total = F.cross_entropy(logits @ weights, labels, reduction="sum", label_smoothing=doubt)
        total = total + logs.square().sum() / 2
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return (start * logs.detach().exp()).tolist(), loss().item()


def likely_wrong(probe: Probe, labels: Tensor) -> list[int]:
    """The pictures for which another class is at least three times as likely as their label, the clearest first."""
    margins = probe.held_out.max(dim=1).values - probe.held_out.gather(1, labels[:, None])[:, 0]
    doubted = (probe.is_judged & (margins.exp() >= 3)).nonzero()[:, 0]
    return doubted[margins[doubted].argsort(descending=True)].tolist()
