"""BLEU, ROUGE-L and CIDEr-D as the COCO caption toolkit defines them, in plain Python."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from uniperceiver.metrics.caption_tokens import tokenize
from uniperceiver.metrics.texts import check_texts

Words = list[str]
Gram = tuple[str, ...]

_ORDERS = (1, 2, 3, 4)
_ROUGE_BETA = 1.2
_CIDER_SIGMA = 6.0


def caption_scores(
    predictions: Sequence[str], references: Sequence[Sequence[str]], *, tokenized: bool = False
) -> dict[str, float]:
    """`BLEU-1` to `BLEU-4`, `ROUGE-L` and `CIDEr`, times 100, for one raw caption and its references per image.

    BLEU and CIDEr are statistics of the whole set: score it in one call, since the mean over batches differs.
    `tokenized` references have been through COCO's tokeniser already, and are only split at spaces.
    """
    check_texts(predictions, references)
    guesses = [tokenize(text) for text in predictions]
    truths = [[text.split() if tokenized else tokenize(text) for text in texts] for texts in references]
    rouge = fmean(map(_rouge_l, guesses, truths))
    # A token such as "1 1/2" holds a no-break space. The toolkit splits there for BLEU and CIDEr, but not for ROUGE.
    for words in (*guesses, *(truth for group in truths for truth in group)):
        words[:] = " ".join(words).split()
    scores = {**_bleu(guesses, truths), "ROUGE-L": rouge, "CIDEr": _cider_d(guesses, truths)}
    return {name: 100 * score for name, score in scores.items()}


def _grams(words: Words, order: int) -> Counter[Gram]:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))


def _bleu(guesses: list[Words], truths: list[list[Words]]) -> dict[str, float]:
    length = sum(map(len, guesses))
    expected = sum(map(_closest_length, guesses, truths))
    brevity = math.exp(min(0, 1 - expected / length)) if length else 0.0
    scores, product = {}, 1.0
    for order in _ORDERS:
        matched = total = 0
        for guess, group in zip(guesses, truths, strict=True):
            counts, allowed = _grams(guess, order), [_grams(truth, order) for truth in group]
            matched += sum(min(n, max(limit.get(gram, 0) for limit in allowed)) for gram, n in counts.items())
            total += counts.total()
        # The toolkit's two constants, which decide the score when no caption is `order` words long.
        product *= (matched + 1e-15) / (total + 1e-9)
        scores[f"BLEU-{order}"] = brevity * product ** (1 / order)
    return scores


def _closest_length(guess: Words, group: list[Words]) -> int:
    """The reference length nearest to the guess's; of two equally near, the shorter."""
    return min(sorted(map(len, group)), key=lambda length: abs(length - len(guess)))


def _rouge_l(guess: Words, group: list[Words]) -> float:
    """The F-measure of the best precision and the best recall, which may come from different references."""
    common = [_common_subsequence(guess, truth) for truth in group]
    if not any(common):
        return 0.0
    precision = max(common) / len(guess)
    recall = max(n / len(truth) for n, truth in zip(common, group, strict=True) if truth)
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def _common_subsequence(first: Words, second: Words) -> int:
    """The length of the longest common subsequence.

    A row of the usual table is kept as one integer, whose zero bits mark the columns where the length goes up.
    """
    short, long = sorted((first, second), key=len)
    columns: dict[str, int] = {}
    for index, word in enumerate(short):
        columns[word] = columns.get(word, 0) | 1 << index
    row = full = (1 << len(short)) - 1
    for word in long:
        matches = row & columns.get(word, 0)
        row = ((row + matches) | (row - matches)) & full
    return len(short) - row.bit_count()


def _cider_d(guesses: list[Words], truths: list[list[Words]]) -> float:
    """Clipped cosines of tf-idf vectors, damped by the difference in length, on a scale of 0 to 10."""
    images = len(truths)
    total = 0.0
    for order in _ORDERS:
        images_with = Counter(gram for group in truths for gram in {g for t in group for g in _grams(t, order)})
        rarity = {gram: math.log(images / n) for gram, n in images_with.items()}
        for guess, group in zip(guesses, truths, strict=True):
            ours, *others = (
                {gram: n * rarity.get(gram, math.log(images)) for gram, n in _grams(words, order).items()}
                for words in (guess, *group)
            )
            for truth, theirs in zip(group, others, strict=True):
                damping = math.exp(-((len(guess) - len(truth)) ** 2) / (2 * _CIDER_SIGMA**2))
                total += damping * _clipped_cosine(ours, theirs) / len(group)
    return 10 * total / (len(_ORDERS) * images)


def _clipped_cosine(guess: dict[Gram, float], truth: dict[Gram, float]) -> float:
    overlap = sum(min(guess[gram], weight) * weight for gram, weight in truth.items() if gram in guess)
    return overlap / (math.hypot(*guess.values()) * math.hypot(*truth.values())) if overlap else 0.0
