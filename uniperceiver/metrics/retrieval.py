"""Recall@k between images and their captions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.metrics.classification import percent, rank_of

_NEVER = torch.iinfo(torch.int32).max
# Above 32 MB the C allocator maps each temporary afresh, and a large set would take longer per score than a small one.
_SCORES_AT_ONCE_ON_CPU = 1 << 20


@torch.no_grad()
def recall_at_k(
    image_features: Tensor,
    text_features: Tensor,
    owners: Tensor,
    ks: Sequence[int] = (1, 5, 10),
    chunk: int = 256,
    *,
    texts: Sequence[str] | None = None,
) -> dict[str, float]:
    """`i2t_R@k` and `t2i_R@k` for unit-length `image_features` [N, F] and `text_features` [M, F].

    `owners` [M] is the row of each text's image. An image is a hit when any of its texts is among the first k.
    Given the M `texts` themselves, equal ones are right for every image that has one of them.
    Only `chunk` queries are scored at a time, so memory grows with N + M and not with their product.
    """
    _check(image_features, text_features, owners, ks, chunk)
    if texts is not None and len(texts) != len(owners):
        raise InputError(f"There are {len(texts)} texts for {len(owners)} text features; give one for each.")
    device = image_features.device
    # Half precision would round close scores into ties.
    images, captions = image_features.float(), text_features.to(device).float()
    image_ids, owners = torch.arange(len(images), device=device), owners.to(device).long()
    first: dict[str, int] = {}
    places = range(len(owners)) if texts is None else [first.setdefault(text, at) for at, text in enumerate(texts)]
    text_ids = torch.tensor(places, device=device)
    with torch.autocast(device.type, enabled=False):
        ranks = {
            "i2t": _best_ranks(images, image_ids, captions, text_ids, torch.stack([owners, text_ids]), chunk),
            "t2i": _best_ranks(captions, text_ids, images, image_ids, torch.stack([text_ids, owners]), chunk),
        }
    return {f"{direction}_R@{k}": percent(rank < k) for direction, rank in ranks.items() for k in ks}


def _best_ranks(
    queries: Tensor, query_ids: Tensor, candidates: Tensor, candidate_ids: Tensor, pairs: Tensor, chunk: int
) -> Tensor:
    """For each query, the rank of its first right candidate. Returns [len(queries)].

    `pairs` [2, M] holds the ids of each query and candidate that match. A candidate's id is below their number.
    """
    pairs = pairs[:, pairs[0].argsort()]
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
            best, columns = scores.where(_matches(ids[rows], candidate_ids, pairs), -math.inf).max(1)
            results[rows] = rank_of(scores, columns).masked_fill_(best == -math.inf, _NEVER)
    return ranks


def _matches(query_ids: Tensor, candidate_ids: Tensor, pairs: Tensor) -> Tensor:
    """[queries, candidates]: which are among the `pairs`, whose first row is sorted."""
    starts = torch.searchsorted(pairs[0], query_ids)
    counts = torch.searchsorted(pairs[0], query_ids, right=True) - starts
    rows = torch.repeat_interleave(counts)
    places = torch.arange(len(rows), device=rows.device) + (starts + counts - counts.cumsum(0))[rows]
    right = torch.zeros(len(query_ids), len(candidate_ids), dtype=torch.bool, device=rows.device)
    right[rows, pairs[1, places]] = True
    return right.index_select(1, candidate_ids)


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
