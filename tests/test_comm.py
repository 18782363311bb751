"""Each rank works out what all ranks compute, in one process, and compares its own part."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch.testing import assert_close

from uniperceiver import InputError, comm

SPLITS = [
    [[1, 0, 3], [2, 2, 0], [0, 5, 1]],
    [[0, 0, 0], [4, 0, 0], [1, 0, 0]],
    [[0, 0, 0], [0, 0, 0], [0, 0, 0]],
]


def check(collective, reference, rows):
    """`reference` maps the inputs of all ranks to their outputs. The loss is the sum of the ranks' losses."""
    rank, generator = comm.rank(comm.world()), torch.Generator().manual_seed(0)
    inputs = [torch.randn(2, count, generator=generator).T.requires_grad_() for count in rows]  # Not contiguous.
    outputs = reference(inputs)
    probes = [torch.randn(each.shape, generator=generator) for each in outputs]
    loss = sum((output * probe).sum() for output, probe in zip(outputs, probes, strict=True))
    x = inputs[rank].detach().clone().requires_grad_()
    y = collective(x)
    assert_close(y, outputs[rank])
    assert_close(torch.autograd.grad(y, x, probes[rank]), torch.autograd.grad(loss, inputs[rank]))
    assert x.equal(inputs[rank])


def collectives():
    world = comm.world()
    rank = comm.rank(world)
    check(lambda x: comm.all_reduce(x, world), lambda xs: [sum(xs)] * 3, [4] * 3)
    for rows in (6, 0):
        check(lambda x: comm.reduce_scatter(x, world), lambda xs: sum(xs).tensor_split(3), [rows] * 3)
        check(lambda x: comm.all_gather(x, world), lambda xs: [torch.cat(xs)] * 3, [rows] * 3)
        check(
            lambda x: comm.all_to_all(x, world),
            lambda xs: [torch.cat([x.tensor_split(3)[to] for x in xs]) for to in range(3)],
            [rows] * 3,
        )
    for sizes in ([2, 2, 2], [3, 0, 7], [0, 0, 1], [0, 0, 0]):
        check(lambda x, sizes=sizes: comm.all_gather(x, world, sizes), lambda xs: [torch.cat(xs)] * 3, sizes)
    for sent in SPLITS:
        check(
            lambda x, sent=sent: comm.all_to_all(x, world, sent[rank], [row[rank] for row in sent]),
            lambda xs, sent=sent: [torch.cat([xs[r].split(sent[r])[to] for r in range(3)]) for to in range(3)],
            [sum(row) for row in sent],
        )

    with pytest.raises(InputError, match="has 2 rows"):
        comm.all_gather(torch.ones(2), world, [3, 4, 5])
    with pytest.raises(InputError, match="one number must divide"):
        comm.expert_groups(4)
    pair = dist.new_group([0, 1])
    if rank == 2:
        for collective in (comm.all_reduce, comm.all_gather, comm.reduce_scatter, comm.all_to_all, comm.all_reduce_max):
            with pytest.raises(InputError, match="Rank 2 is not in this group"):
                collective(torch.ones(2), pair)

    even = comm.split_world(lambda each: each % 2)
    comm.barrier(world)
    assert comm.split_world(lambda each: each) is None
    return comm.all_reduce_max([rank, -rank], world), comm.gather_results({"rank": rank}, even), comm.rank(even)


def test_collectives_and_their_gradients_on_three_ranks():
    ends = [{"rank": 0}, {"rank": 2}]
    assert on_ranks(3, collectives, timeout=60) == [([2, 0], ends, 0), ([2, 0], [{"rank": 1}], 0), ([2, 0], ends, 1)]


def test_one_process_needs_no_set_up():
    x = torch.ones(3)
    assert (comm.world(), comm.rank(None), comm.size(None), comm.expert_groups(4)) == (None, 0, 1, (None, None))
    assert all(each(x, None) is x for each in (comm.all_reduce, comm.all_gather, comm.reduce_scatter, comm.all_to_all))
    assert (comm.all_reduce_max((1, 2), None), comm.gather_results("a", None)) == ([1, 2], ["a"])
    with pytest.raises(InputError, match="both"):
        comm.all_to_all(x, None, send=[3])
