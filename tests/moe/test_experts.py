import pytest
import torch
from torch.testing import assert_close

from uniperceiver import InputError
from uniperceiver.moe import Decision, FusedExperts, SegmentGate, TableGate, balance_loss
from uniperceiver.segments import Route

IMAGE = Route.of("a", "image", reads=("image",))
TEXT = Route.of("a", "text", reads=("image",), target=True)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_worked_example():
    layer = FusedExperts(2, 1, 2)
    values = {"0.weight": [[1.0, 0.0]], "0.bias": [0.0], "1.weight": [[0.0, 2.0]], "1.bias": [1.0]}
    layer.experts.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    assert layer(torch.tensor([4.0, 2.0]), Decision((0, 1), torch.tensor([0.75, 0.25]))).item() == 4.25


@pytest.mark.parametrize("top_k", [1, 2])
def test_query_and_key_value_slices_are_rows_of_the_whole(top_k):
    layer, x = FusedExperts(4, 12, 3), torch.randn(2, 5, 4)
    decision = SegmentGate(4, 3, top_k)(IMAGE)
    whole = layer(x, decision)
    assert_close(layer(x, decision, slice(4)), whole[..., :4])
    assert_close(layer(x, layer.merge(decision), slice(4, None)), whole[..., 4:])


def test_merging_in_half_precision_rounds_but_stays_close():
    exact, half = FusedExperts(8, 8, 4), FusedExperts(8, 8, 4, merge_dtype=torch.float16)
    half.load_state_dict(exact.state_dict())
    decision = SegmentGate(8, 4)(IMAGE)
    weight = half.merge(decision).weight
    assert weight.dtype == torch.float32 and weight.equal(weight.half().float())
    assert_close(weight, exact.merge(decision).weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize("router", ["attribute", "modality", "task"])
@pytest.mark.parametrize("top_k", [1, 2])
def test_gate_learns_with_no_balance_loss_and_idle_experts_get_no_gradient(router, top_k):
    gate, layer = SegmentGate(8, 4, top_k, router=router, tasks=["a"]), FusedExperts(8, 8, 4)
    decision = gate(IMAGE)
    layer(torch.randn(3, 8), decision).square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in gate.parameters())
    assert {int(index) for index, expert in layer.experts.items() if expert.weight.grad is not None} == set(
        decision.experts
    )


def test_top1_weight_is_the_raw_probability_and_top2_weights_sum_to_one():
    one = SegmentGate(8, 4, 1)(IMAGE)
    assert one.weights.item() == one.probabilities.max().item() < 1
    assert SegmentGate(8, 4, 2)(IMAGE).weights.sum().item() == pytest.approx(1)


def test_what_each_router_can_tell_apart():
    other_task, caption = Route("b", IMAGE.attributes), Route.of("a", "image", reads=("image", "text"))
    for router, expected in {"attribute": [0, 1, 1], "modality": [0, 0, 1], "task": [1, 0, 1]}.items():
        gate = SegmentGate(8, 4, router=router, tasks=["a", "b"])
        differs = [
            not gate(route).probabilities.equal(gate(IMAGE).probabilities) for route in (other_task, caption, TEXT)
        ]
        assert differs == list(map(bool, expected)), router


def test_task_router_refuses_an_unseen_task():
    with pytest.raises(InputError, match="borrow"):
        SegmentGate(8, 4, router="task", tasks=["b"])(IMAGE)


def test_noise_is_for_training_only_and_gates_stay_in_fp32():
    gate = SegmentGate(8, 4, noise=1.0)
    assert not gate(IMAGE).probabilities.equal(gate(IMAGE).probabilities)
    expected = gate.eval()(IMAGE).probabilities
    with torch.autocast("cpu", torch.bfloat16):
        assert gate(IMAGE).probabilities.equal(expected)


BUILT_IN = [
    IMAGE,
    TEXT,
    Route.of("a", "image", reads=("image", "text")),
    Route.of("a", "text", reads=("image", "text"), causal=True),
    Route.of("a", "text", reads=("text",)),
    Route.of("a", "text", reads=("image", "text")),
    Route.of_words("a"),
]


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize(
    ("router", "count", "routes"),
    [
        ("attribute", 4, BUILT_IN[:4]),
        ("attribute", 8, BUILT_IN),
        ("modality", 2, [IMAGE, TEXT]),
        ("task", 4, [IMAGE, TEXT, Route("b", IMAGE.attributes), Route("b", TEXT.attributes)]),
    ],
)
def test_a_table_gate_starts_each_route_on_an_expert_of_its_own(router, count, routes, top_k):
    decisions = [TableGate(count, top_k, router=router, tasks=["a", "b"])(route) for route in routes]
    assert len({each.experts[0] for each in decisions}) == len(routes)
    assert [each.weights[0].item() for each in decisions] == pytest.approx([0.881] * len(routes), abs=1e-3)


@pytest.mark.parametrize("top_k", [1, 2, 4])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_table_gate_learns_from_experts_that_start_at_zero_and_moves_no_other_route(top_k, rank):
    gate, layer, x = TableGate(4, top_k), FusedExperts(8, 8, 4, base=True, rank=rank), torch.randn(3, 8)
    assert_close(layer(x, gate(IMAGE)), layer(x, None))
    image, text = gate.logits(IMAGE).detach().clone(), gate.logits(TEXT).detach().clone()
    optimizer = torch.optim.Adam([*gate.parameters(), *layer.parameters()], lr=0.01)
    for _ in range(5):
        optimizer.zero_grad()
        layer(x, gate(IMAGE)).square().sum().backward()
        optimizer.step()
    assert 0.001 < (gate.logits(IMAGE) - image).abs().max() < 0.05 and gate.logits(TEXT).equal(text)


def test_balance_loss_worked_example():
    rows = torch.tensor([[0.6, 0.3, 0.1], [0.5, 0.1, 0.4], [0.7, 0.2, 0.1], [0.1, 0.6, 0.3]])
    decisions = [Decision((int(row.argmax()),), row.max()[None], row) for row in rows]
    assert balance_loss(decisions).item() == pytest.approx(1.29375)


def test_merging_in_half_precision_keeps_small_gradients():
    layer = FusedExperts(8, 8, 2, merge_dtype=torch.float16)
    (1e-9 * layer.merge(Decision((0, 1), torch.tensor([0.75, 0.25]))).weight.sum()).backward()
    assert layer.experts["1"].weight.grad.flatten().tolist() == pytest.approx([0.25e-9] * 64, rel=1e-6, abs=0)
