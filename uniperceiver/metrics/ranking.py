"""Ranks without sorting, shared by retrieval and classification."""

import torch
from torch import Tensor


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
