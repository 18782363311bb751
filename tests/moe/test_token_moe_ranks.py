"""`TokenMoE` on several ranks. Each rank also holds the whole layer, and compares its own part with that."""

from functools import partial

import pytest
import torch
from ranks import on_ranks
from test_token_moe import INNER, WIDTH, gradients, one_hot, run_manual, tokens
from torch.testing import assert_close

from uniperceiver import InputError, comm
from uniperceiver.moe import Capacity, DynamicPadding, TokenMoE, apply_global_capacity, count_tokens
from uniperceiver.moe.dispatch import run_grouped

LOCAL, GLOBAL = Capacity(0.75, 2, "order"), Capacity(0.75, 2, "order", across_ranks=True)


def pair(experts, group, top_k=2, **options):
    torch.manual_seed(comm.rank(comm.world()))  # Ranks need not agree on the ambient generator.
    state = torch.get_rng_state()
    whole, own = (TokenMoE(WIDTH, INNER, experts, top_k, seed=0, group=each, **options) for each in (None, group))
    assert torch.get_rng_state().equal(state)
    assert all(value.equal(whole.state_dict()[name]) for name, value in own.state_dict().items())
    return whole, own


def compare(whole, own, sizes, replicas=None):
    """Outputs, losses and raw gradients, with `sizes` tokens on the ranks. Returns this rank's load."""
    world = comm.world()
    rank, x, real = comm.rank(world), tokens(sum(sizes)).abs().requires_grad_(), torch.arange(sum(sizes)) % 5 != 1
    expected, losses = one_hot(whole, x, real)
    if whole.training and whole.capacity == LOCAL:  # Each rank limits its own tokens.
        parts = zip(x.split(sizes), real.split(sizes), strict=True)
        expected = torch.cat([one_hot(whole, *part)[0] for part in parts])
    wanted = gradients(expected.square().sum() + losses, whole, x)
    # A rank with no tokens would hardly ask for their gradient.
    mine = x.detach().split(sizes)[rank].requires_grad_(sizes[rank] > 0)
    y, load = own(mine, real.split(sizes)[rank])
    first = comm.all_reduce(load.first, world)
    share = load.balance_loss(first) + load.z_loss(first)
    own.zero_grad()
    (y.square().sum() + share).backward()
    assert_close((y, comm.all_reduce(share, world)), (expected.split(sizes)[rank], losses))
    if sizes[rank]:
        assert_close(mine.grad, wanted["input 0"].split(sizes)[rank])
    for name, parameter in own.named_parameters():
        assert_close(comm.all_reduce(parameter.grad, replicas if name.startswith("experts.") else world), wanted[name])
    return load


def every_mode():
    world = comm.world()
    for capacity in (None, LOCAL, GLOBAL, DynamicPadding(start=3)):
        for top_k in (1, 2):
            whole, own = pair(4, world, top_k, capacity=capacity, shared_experts=top_k - 1)
            loads = [compare(whole, own, sizes) for sizes in ([20, 20], [3, 7], [0, 9], [9, 0], [1, 30])]
            assert (comm.all_reduce(loads[0].dropped, world) > 0) == isinstance(capacity, Capacity)
            if isinstance(capacity, DynamicPadding):
                assert [load.need for load in loads] == comm.all_reduce_max(
                    [int(each.chosen.max()) for each in loads], world
                )
            assert own(tokens(0))[0].shape == (0, WIDTH)
            own.experts.forward = partial(run_grouped, list(own.experts.values()))
            compare(whole, own, [13, 7])
            del own.experts.forward
            assert compare(whole.eval(), own.eval(), [3, 7]).dropped == 0
            with torch.no_grad():
                x = tokens(5 * comm.rank(world))
                assert_close(own(x)[0], whole(x)[0])


def all_sent_to_expert_0():
    layers = pair(4, comm.world(), top_k=1)
    optimizers = [torch.optim.AdamW(layer.parameters(), eps=1e-3) for layer in layers]
    for layer in layers:
        layer.router.weight.data = torch.eye(4)[:, :1].repeat(1, WIDTH) / 4
    assert not compare(*layers, [3, 7]).chosen[1:].any()
    for _ in range(3):
        for layer, optimizer in zip(layers, optimizers, strict=True):
            x = tokens(10).abs()
            layer.zero_grad()
            layer(x.chunk(comm.size(layer.group))[comm.rank(layer.group)])[0].square().sum().backward()
            layer.router.weight.grad = comm.all_reduce(layer.router.weight.grad, layer.group)
            optimizer.step()
    for name, parameter in layers[1].named_parameters():
        theirs = layers[0].get_parameter(name)
        assert_close((parameter, optimizers[1].state[parameter]), (theirs, optimizers[0].state[theirs]))


def paddles_example():
    world = comm.world()
    ids = torch.tensor([[0, 0, 2, 1, 0, 0], [0, 2, 2, 2, 3, 0]])[comm.rank(world)]
    limited, kept = apply_global_capacity(ids, 4, 3, world)
    return [each.tolist() for each in (*count_tokens(ids, 4, world), limited.received, limited.sent, kept)]


def two_ranks():
    world = comm.world()
    every_mode()
    all_sent_to_expert_0()
    whole, own = pair(8, world)
    whole.shard(world)
    own.reset_parameters()
    assert_close(whole.state_dict(), own.state_dict(), atol=0, rtol=0)
    unnamed = TokenMoE(WIDTH, INNER, 4, group=world).router.weight.detach()
    assert_close(*comm.gather_results(unnamed, world))
    with pytest.raises(InputError, match="3 experts cannot be dealt out to 2 ranks"):
        TokenMoE(WIDTH, INNER, 3, seed=0, group=world)
    return list(own.experts), paddles_example(), manual()


def manual():
    return {name: each.grad for name, each in run_manual()["spread"].named_parameters()}


def test_two_ranks():
    experts, counts, examples = zip(*on_ranks(2, two_ranks, timeout=90), strict=True)
    assert experts == (list("0123"), list("4567"))
    assert counts == (
        [[4, 1, 1, 0], [4, 1, 2, 0], [3, 1, 0, 0], [3, 1, 1, 0], [0, 0, 2, 1, 0, -1]],
        [[2, 0, 3, 1], [1, 0, 3, 1], [1, 0, 2, 1], [0, 0, 2, 1], [-1, 2, 2, -1, 3, -1]],
    )
    assert_close(examples[0] | examples[1], manual())


def four_ranks():
    world, (group, replicas) = comm.world(), comm.expert_groups(2)
    rank = comm.rank(world)
    whole, own = pair(2, group, top_k=1)
    compare(whole, own, [5, 0, 3, 7], replicas)
    whole, padded = pair(2, group, capacity=DynamicPadding(start=1))
    need = compare(whole, padded, [1, 0, 3, 7], replicas).need
    for experts in (4, 8):
        everyone, alone = comm.expert_groups(experts)
        assert comm.size(everyone) == 4 and alone is None
        for capacity in (None, LOCAL, GLOBAL):
            compare(*pair(experts, everyone, capacity=capacity), [5, 0, 13, 7])
    return list(own.experts), comm.gather_results(rank, group), comm.gather_results(rank, replicas), need


def test_four_ranks_with_fewer_and_more_experts():
    # The need is that of the expert group: of the 7 tokens of the last rank, 1 is padding.
    assert on_ranks(4, four_ranks, timeout=90) == [
        (["0"], [0, 1], [0, 2], 1),
        (["1"], [0, 1], [1, 3], 1),
        (["0"], [2, 3], [0, 2], 6),
        (["1"], [2, 3], [1, 3], 6),
    ]
