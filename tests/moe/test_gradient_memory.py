import pickle
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from uniperceiver.layers.embeddings import WordEmbedding
from uniperceiver.moe import Dense, TokenMoE, matmul
from uniperceiver.moe.gradient_memory import GradientMemory


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def is_kept(tensor):
    """Only memory that PyTorch has borrowed is of a fixed size."""
    return not tensor.untyped_storage().resizable()


def layers():
    """A layer whose experts are large enough to keep memory, and its plain twin."""
    layer = TokenMoE(256, 512, 4, shared_experts=1)
    plain = deepcopy(layer)
    for module in plain.modules():
        if isinstance(module, Dense):
            module.matmul = F.linear
    return layer, plain


def gradients(layer):
    return [each.grad for each in layer.parameters()]


def test_memory_is_lent_again_only_when_no_view_of_it_is_left():
    memory, shape = GradientMemory(), torch.Size([3, 4])
    first = memory.empty(shape).fill_(1)
    address, row = first.data_ptr(), first.detach()[1]
    del first
    assert not is_kept(memory.empty(shape).fill_(2)) and row.eq(1).all()
    del row
    assert memory.empty(shape).data_ptr() == address
    assert memory.empty(torch.Size([5])).shape == (5,)


@pytest.mark.parametrize(("is_amd", "instructions"), [(False, "AVX2"), (True, "AVX2"), (True, "AVX512")])
def test_token_experts_have_the_plain_gradients_step_after_step(monkeypatch, is_amd, instructions):
    monkeypatch.setattr(matmul, "_IS_AMD", is_amd)
    monkeypatch.setattr(matmul, "_INSTRUCTIONS", instructions * torch.backends.mkldnn.is_available())
    both, held = layers(), []
    # A single token leaves experts idle, whose memory holds an earlier gradient.
    for step, microbatches in enumerate([[1200], [1], [40, 70], [40]]):
        for layer in both:
            layer.zero_grad()
            for tokens in microbatches:
                layer(draw(tokens, 256, seed=step))[0].sin().mean(dim=0).sum().backward()
        assert all(is_kept(each) for each in gradients(both[0].experts) if each.dim() == 2) == (step < 3)
        assert_close(*map(gradients, both), atol=1e-5, rtol=1e-4)
        held = held or (list(map(gradients, both)) if step == 2 else [])
    assert_close(*held, atol=1e-5, rtol=1e-4)


def test_second_derivatives_and_autocast_give_the_plain_results():
    results = []
    for layer in layers():
        weights, x = list(layer.experts.parameters()), draw(40, 256)
        first = torch.autograd.grad(layer(x)[0].sin().mean(), weights, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), weights)
        with torch.autocast("cpu", torch.bfloat16):
            output = layer(x)[0]
        results.append((second, output, torch.autograd.grad(output.sum(), weights)))
    assert_close(*results, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_word_table_that_is_read_several_times_has_the_plain_gradient(dtype):
    embedding = WordEmbedding(64, 4096, 8, marker_id=0, marker_prompt=False, class_tokens=0, norm=nn.Identity())
    table = embedding.words
    for step in range(3):
        ids, results = [torch.tensor(each, dtype=dtype) + step for each in ([0], [[0, 5], [5, 9]], [], [7, 7])], []
        for look_up in (lambda each: F.embedding(each, table), embedding.look_up):
            table.grad = None
            sum((look_up(each) * draw(*each.shape, 64)).sum() for each in ids).backward()
            results.append(table.grad)
        assert_close(*results)
        assert is_kept(table.grad)
    assert [each.shape for each in embedding.memory._free] == [table.shape]  # Where the later look-ups' were made.


def test_gradients_for_each_sample_are_possible(monkeypatch):
    monkeypatch.setattr(matmul, "_IS_AMD", True)
    memory, ids = GradientMemory(), torch.tensor([[1, 2], [2, 3]])

    def for_each_sample(embedding, linear):
        gradient = torch.func.grad(lambda table, row: linear(embedding(row, table), table, None).mean())
        return torch.func.vmap(gradient, in_dims=(None, 0))(draw(512, 256), ids)

    assert_close(for_each_sample(memory.embedding, memory.linear), for_each_sample(F.embedding, F.linear))


def test_the_memory_is_not_copied_and_goes_when_training_ends():
    memory, weight = GradientMemory(), draw(512, 256).requires_grad_()
    memory.linear(draw(2, 256), weight, None).sum().backward()
    weight.grad = None
    assert memory._free[0].shape == weight.shape and len(pickle.dumps(memory)) < 200
    with torch.no_grad():
        memory.linear(draw(2, 256), weight, None)
    assert memory._free == [None]


def test_a_weight_that_has_its_own_gradient_gets_no_second_one():
    memory, weight = GradientMemory(), draw(512, 256).requires_grad_()
    weight.grad = torch.zeros_like(weight)
    for used in (weight, 2 * weight):
        memory.linear(draw(2, 256), used, None).sum().backward()
    assert memory._free == [None]


def test_ranks_keep_no_memory(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    weight = draw(512, 256).requires_grad_()
    GradientMemory().linear(draw(2, 256), weight, None).sum().backward()
    assert not is_kept(weight.grad)
