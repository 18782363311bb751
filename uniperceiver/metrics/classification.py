"""Scores for predicted classes, and the ranks that retrieval shares with them."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from uniperceiver.errors import InputError


def top_k_accuracy(scores: Tensor, labels: Tensor) -> dict[str, float]:
    """`top1` and `top5` of `scores` [N, C] against `labels` [N].

    A label of -1 is a class that the model lacks. It counts as wrong, and so does a row with a NaN.
    """
    if scores.ndim != 2 or labels.shape != scores.shape[:1]:
        raise InputError(f"Accuracy needs scores [N, C] and labels [N], not {[*scores.shape]} and {[*labels.shape]}.")
    _check_classes(labels.tolist(), scores.shape[1])
    labels = labels.to(scores.device).long()
    ranks = rank_of(scores, labels.clamp(min=0))
    valid = (labels >= 0) & ~scores.isnan().any(1)
    return {f"top{k}": percent(valid & (ranks < k)) for k in (1, 5)}


def label_scores(predicted: Sequence[int], labels: Sequence[int], classes: int) -> dict[str, float]:
    """`accuracy`, `F1` and `Matthews` of predicted class numbers. On either side, -1 counts as wrong.

    With two classes F1 is that of class 1, as in GLUE; otherwise it is the mean over the classes that occur.
    """
    if len(predicted) != len(labels):
        raise InputError(f"There are {len(predicted)} predictions for {len(labels)} labels; give one for each.")
    # Tensor elements hash by identity, and NumPy's integers would overflow in the products below.
    predicted, labels = [int(guess) for guess in predicted], [int(label) for label in labels]
    _check_classes([*predicted, *labels], classes)
    guessed = Counter(guess if guess >= 0 else classes for guess in predicted)  # two unknowns do not agree
    actual = Counter(labels)
    right = Counter(label for guess, label in zip(predicted, labels, strict=True) if guess == label >= 0)
    total = len(labels)

    scored = [1] if classes == 2 else sorted(guessed.keys() | actual.keys())
    f1 = sum(2 * right[c] / max(1, guessed[c] + actual[c]) for c in scored) / len(scored)

    covariance = right.total() * total - sum(guessed[c] * actual[c] for c in actual)
    spread = math.prod(total**2 - sum(n**2 for n in counts.values()) for counts in (guessed, actual))
    matthews = covariance / math.sqrt(spread) if spread else 0.0
    return {"accuracy": 100 * right.total() / total, "F1": 100 * f1, "Matthews": 100 * matthews}


def class_recalls(predicted: Sequence[int], labels: Sequence[int], names: Sequence[str]) -> dict[str, float]:
    """`recall/<name>` of each class that occurs in `labels`, and their mean, `balanced_accuracy`."""
    _check_classes([*predicted, *labels], len(names))
    actual = Counter(int(label) for label in labels if label >= 0)
    right = Counter(int(label) for guess, label in zip(predicted, labels, strict=True) if guess == label)
    recalls = {f"recall/{names[label]}": 100 * right[label] / actual[label] for label in sorted(actual)}
    return {"balanced_accuracy": sum(recalls.values()) / max(len(recalls), 1), **recalls}


def _check_classes(numbers: Sequence[int], classes: int) -> None:
    if not numbers or classes < 1:
        raise InputError("There is nothing to score: accuracy needs at least one sample and one class.")
    for number in (min(numbers), max(numbers)):
        if not -1 <= number < classes:
            raise InputError(f"Class {number} does not exist: use 0 to {classes - 1}, or -1 for an unknown class.")


def rank_of(scores: Tensor, columns: Tensor) -> Tensor:
    """Where `columns` [N] land, from 0, in a stable descending sort of each row of `scores` [N, C]. Returns [N].

    Equal scores keep their order, so a model that scores everything alike does no better than a fixed guess.
    """
    own = scores.gather(1, columns[:, None])
    earlier = torch.arange(scores.shape[1], device=scores.device) < columns[:, None]
    ahead = (scores == own).logical_and_(earlier).logical_or_(scores > own)
    return ahead.sum(1, dtype=torch.int32)


def percent(hits: Tensor) -> float:
    """The share of `hits` [N] that are true, times 100."""
    return 100 * int(hits.sum()) / len(hits)
