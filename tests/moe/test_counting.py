"""The examples of Paddle's API. `test_token_moe_ranks.py` has the one for two workers."""

import pytest
import torch
from torch import tensor

from uniperceiver.moe import apply_global_capacity, count_tokens, limit_counts, prune_ids, token_positions


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_counts_and_positions(dtype):
    ids = tensor([[0, 2], [0, 2]], dtype=dtype)
    sent, received = count_tokens(ids, 6)
    assert sent.tolist() == received.tolist() == [2, 0, 2, 0, 0, 0]
    assert token_positions(ids, 6).tolist() == [0, 2, 1, 3]


def test_dropped_entries_are_left_out():
    ids = tensor([[2, -1], [-1, 0], [2, 1]])
    assert count_tokens(ids, 3).sent.tolist() == [1, 1, 2]
    assert token_positions(ids, 3).tolist() == [3, 5, 0, 4]


def test_requests_are_granted_in_rank_order():
    requests = tensor([1, 2, 2, 8, 3, 6])
    assert limit_counts(requests, 5, 2).tolist() == [1, 2, 2, 4, 3, 3]
    assert limit_counts(requests, tensor([0, 9, 1]), 2).tolist() == [0, 2, 1, 0, 3, 0]


def test_pruning_once_and_twice():
    granted = tensor([0, 3, 1, 3])
    pruned = prune_ids(tensor([1, 3, 3, 3, 3, 2, 1, 1]), granted)
    assert pruned.tolist() == prune_ids(pruned, granted).tolist() == [1, 3, 3, 3, -1, 2, 1, 1]
    assert prune_ids(tensor([-1, -1, 3, 3]), tensor([0, 0, 0, 2])).tolist() == [-1, -1, 3, 3]


@pytest.mark.parametrize("count", [0, 1, 200])
@pytest.mark.parametrize("capacity", [0, 7, 1000])
def test_ids_are_served_row_by_row(count, capacity):
    ids = torch.randint(-1, 5, (count, 2), generator=torch.Generator().manual_seed(count))
    expected = []
    for each in ids.flatten().tolist():
        expected.append(each if expected.count(each) < capacity else -1)
    counts, kept = apply_global_capacity(ids, 5, capacity)
    assert kept.shape == ids.shape and kept.flatten().tolist() == expected
    assert counts.sent.tolist() == counts.received.tolist() == [expected.count(expert) for expert in range(5)]
