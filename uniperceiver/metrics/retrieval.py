"""Recall@k between images and their captions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.metrics.ranking import percent, rank_of

__all__ = ["recall_at_k"]

_NEVER = torch.iinfo(torch.int32).max
# Above 32 MB the C allocator maps each temporary afresh, and a large set would take longer per score than a small one.
_SCORES_AT_ONCE_ON_CPU = 1 << 20


@torch.no_grad()
def recall_at_k(
    image_features: Tensor, text_features: Tensor, owners: Tensor, ks: Sequence[int] = (1, 5, 10), chunk: int = 256
) -> dict[str, float]:
    """`i2t_R@k` and `t2i_R@k` for unit-length `image_features` [N, F] and `text_features` [M, F].

    `owners` [M] is the row of each text's image. An image is a hit when any of its texts is among the first k.
    Only `chunk` queries are scored at a time, so memory grows with N + M and not with their product.
    """
    _check(image_features, text_features, owners, ks, chunk)
    device = image_features.device
    # Half precision would round close scores into ties.
    images, texts = image_features.float(), text_features.to(device).float()
    image_ids, owners = torch.arange(len(images), device=device), owners.to(device)
    with torch.autocast(device.type, enabled=False):
        ranks = {
            "i2t": _best_ranks(images, image_ids, texts, owners, chunk),
            "t2i": _best_ranks(texts, owners, images, image_ids, chunk),
        }
    return {f"{direction}_R@{k}": percent(rank < k) for direction, rank in ranks.items() for k in ks}


def _best_ranks(queries: Tensor, query_ids: Tensor, candidates: Tensor, candidate_ids: Tensor, chunk: int) -> Tensor:
    """For each query, the rank of the first candidate with its id. Returns [len(queries)]."""
    # Filled in place: small results kept between large temporaries would stop the allocator from reusing them.
    ranks = torch.empty(len(queries), dtype=torch.int32, device=queries.device)
    products = queries.new_empty(min(chunk, len(queries)), len(candidates))
    at_once = max(_SCORES_AT_ONCE_ON_CPU // len(candidates), 1) if queries.is_cpu else chunk
    for some, ids, results in zip(queries.split(chunk), query_ids.split(chunk), ranks.split(chunk), strict=True):
        block = torch.mm(some, candidates.T, out=products[: len(some)])
        for start in range(0, len(some), at_once):
            rows = slice(start, start + at_once)
            scores = block[rows].nan_to_num_(-math.inf, -math.inf, -math.inf)
            # Of equal maxima `max` gives the first, which is the one that a stable sort puts ahead.
            best, columns = scores.where(ids[rows, None] == candidate_ids, -math.inf).max(1)
            results[rows] = rank_of(scores, columns).masked_fill_(best == -math.inf, _NEVER)
    return ranks


def _check(images: Tensor, texts: Tensor, owners: Tensor, ks: Sequence[int], chunk: int) -> None:
    if images.ndim != 2 or texts.ndim != 2 or images.shape[1] != texts.shape[1] or owners.shape != texts.shape[:1]:
        raise InputError(
            "Retrieval needs image features [N, F], text features [M, F] and owners [M], "
            f"not {list(images.shape)}, {list(texts.shape)} and {list(owners.shape)}."
        )
    if not len(images) or not len(texts):
        raise InputError("There is nothing to score: retrieval needs at least one image and one text.")
    if owners.min() < 0 or owners.max() >= len(images):
        raise InputError(f"Each owner must be the row of an image, from 0 to {len(images) - 1}.")
    if chunk < 1 or any(k < 1 for k in ks):
        raise InputError(f"chunk and every k must be at least 1, not {chunk} and {list(ks)}.")
