"""`TokenMoE` in one process, against worked numbers and GShard's one-hot form."""

import copy
import math
import re
from fractions import Fraction
from functools import partial
from pathlib import Path

import projects
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from uniperceiver import InputError, UniPerceiver
from uniperceiver.config.schema import KEYS
from uniperceiver.moe import MLP, Capacity, DynamicPadding, Load, TokenMoE
from uniperceiver.moe.dispatch import run_grouped, run_in_turn, send_padded, send_sorted

WIDTH, INNER = 8, 12
EXAMPLE = [[0.6, 0.3, 0.1], [0.5, 0.1, 0.4], [0.7, 0.2, 0.1], [0.1, 0.6, 0.3]]


def tokens(*shape, seed=0):
    """They share an offset, so that a router loads its experts unevenly."""
    return torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(seed)) + 0.7


def routed(probabilities, top_k, **options):
    """The weights [S, E] and the load of a router that gives these probabilities."""
    logits = torch.as_tensor(probabilities).log()
    experts = logits.shape[1]
    layer = TokenMoE(experts, 4, experts, top_k, seed=0, **options)
    layer.router.weight.data = torch.eye(experts)
    ids, weights, load = layer.route(logits)
    return torch.zeros_like(logits).scatter_add(1, ids.clamp(min=0), weights.detach()), load


def served(layer, probabilities, real):
    """Each (token, expert) that gets a slot, found by queueing them one at a time."""
    rows, choices, rule = probabilities.tolist(), range(layer.top_k), layer.capacity
    ranking = [sorted(range(layer.num_experts), key=lambda expert, row=row: -row[expert]) for row in rows]
    order = [token for token in range(len(rows)) if real[token]]
    if not (layer.training and isinstance(rule, Capacity)):
        return [(token, ranking[token][choice]) for token in order for choice in choices]
    even = layer.top_k * Fraction(str(rule.factor)) * len(order) / layer.num_experts
    free = [min(max(math.ceil(even), rule.minimum), len(order))] * layer.num_experts
    if rule.priority == "weight":
        order.sort(key=lambda token: -max(rows[token]))
    queue = [(token, choice) for token in order for choice in choices]
    kept = []
    for token, choice in queue if rule.across_ranks else sorted(queue, key=lambda entry: entry[1]):
        free[ranking[token][choice]] -= 1
        if free[ranking[token][choice]] >= 0:
            kept.append((token, ranking[token][choice]))
    return kept


def one_hot(layer, x, real=None, context=None, pairs=None):
    """The output for x [S, D] through [S, E, C] masks, and the sum of the balance loss and the z-loss."""
    real = torch.ones(len(x), dtype=torch.bool) if real is None else real
    logits = (x if context is None else torch.cat([x, context], dim=1)) @ layer.router.weight.T
    p = logits.softmax(dim=1)
    mask, filled = torch.zeros(len(x), layer.num_experts, len(x)), [0] * layer.num_experts
    for token, expert in served(layer, p, real) if pairs is None else pairs:
        mask[token, expert, filled[expert]] = 1
        filled[expert] += 1
    weights = p * mask.sum(dim=2)
    if layer.top_k > 1:
        weights = weights / (weights.sum(dim=1, keepdim=True) + (mask.sum(dim=(1, 2)) == 0)[:, None])
    buffers = torch.einsum("sec,sd->ecd", mask, x)
    done = torch.stack([layer.experts[str(index)](rows) for index, rows in enumerate(buffers)])
    y = torch.einsum("se,sec,ecd->sd", weights, mask, done)
    if layer.shared is not None:
        y = y + layer.shared(x) * (1 if layer.shared_gate is None else torch.sigmoid(x @ layer.shared_gate.weight.T))
    shares = F.one_hot(p[real].argmax(dim=1), layer.num_experts).float().mean(dim=0)
    return y, layer.num_experts * p[real].mean(dim=0) @ shares + logits[real].logsumexp(dim=1).square().mean()


def gradients(loss, layer, *inputs):
    """An expert that was idle must have one too."""
    named = dict(layer.named_parameters()) | {f"input {index}": each for index, each in enumerate(inputs)}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


def test_worked_example_of_top2_with_drops():
    weights, load = routed(EXAMPLE, 2, capacity=Capacity(0.75, minimum=0))
    assert_close(weights, torch.tensor([[2 / 3, 1 / 3, 0], [5 / 9, 0, 4 / 9], [0, 0, 0], [0, 2 / 3, 1 / 3]]))
    assert load.balance_loss().item() == pytest.approx(1.29375)
    assert (load.first.tolist(), load.chosen.tolist(), load.dropped) == ([3, 1, 0], [3, 3, 2], 2)


def test_a_lone_survivor_has_weight_one_and_top1_keeps_its_probability():
    weights, _ = routed(EXAMPLE, 2, capacity=Capacity(0.1, minimum=1))
    assert_close(weights, torch.tensor([[1.0, 0, 0], [0, 0, 1], [0, 0, 0], [0, 1, 0]]))
    assert_close(routed(EXAMPLE, 1)[0].sum(dim=1), torch.tensor([0.6, 0.5, 0.7, 0.6]))


def test_losses_of_a_uniform_router_whose_ties_go_to_the_lowest_index():
    weights, load = routed(torch.full((40, 20), 2.0), 2)
    assert load.balance_loss().item() == pytest.approx(1) and load.z_loss().item() == pytest.approx(math.log(40) ** 2)
    assert (weights[:, :2] == 0.5).all()


@pytest.mark.parametrize(
    ("rule", "count", "top_k", "experts", "expected"),
    [
        (Capacity(), 41, 2, 8, 11),
        (Capacity(), 9, 1, 8, 4),
        (Capacity(), 3, 1, 8, 3),
        (Capacity(), 0, 2, 8, 0),
        (Capacity(1.1), 400, 1, 8, 55),
        (Capacity(1 / 3), 120, 2, 8, 10),
        (Capacity(), 2_000_001, 1, 8, 250_001),
        (Capacity(math.inf), 50, 2, 8, 50),
    ],
)
def test_capacity(rule, count, top_k, experts, expected):
    assert rule.slots(torch.tensor(count), top_k, experts) == expected


@pytest.mark.parametrize("priority", ["order", "weight"])
def test_equal_tokens_are_kept_from_the_earliest(priority):
    weights, _ = routed([[0.7, 0.1, 0.1, 0.1]] * 40, 1, capacity=Capacity(priority=priority))
    assert weights[:, 0].nonzero().flatten().tolist() == list(range(10))


def test_top1_keeps_a_uniformly_random_choice_of_tokens():
    torch.manual_seed(0)
    ids, weights = torch.zeros(16, 1, dtype=torch.long), torch.linspace(1, 0.5, 16)[:, None]
    kept = torch.stack([Capacity().drop(ids, weights, 4, None)[:, 0] == 0 for _ in range(600)]).float()
    assert (kept.sum(dim=1) == 4).all() and (kept.mean(dim=0) - 0.25).abs().max() < 0.06


def test_gumbel_noise_samples_the_softmax_and_leaves_the_weights_alone():
    torch.manual_seed(0)
    p = torch.tensor(EXAMPLE[0])
    weights, load = routed(p.expand(10_000, 3), 1, noise=1.0)
    assert_close(load.first / 10_000, p, atol=0.02, rtol=0)
    assert_close(weights, p * (weights > 0))


def test_random_routing_keeps_a_second_choice_with_twice_its_share():
    torch.manual_seed(0)
    weights, load = routed([[0.72, 0.18, 0.1]] * 10_000, 2, random_routing=True)
    assert (weights > 0).float().mean(dim=0).tolist() == pytest.approx([1, 0.4, 0], abs=0.02)
    assert load.dropped == (weights[:, 1] == 0).sum() and torch.allclose(weights.sum(dim=1), torch.tensor(1.0))


MODES = {
    "dropless": {},
    "order": {"capacity": Capacity(0.75, priority="order")},
    "weight": {"capacity": Capacity(0.75, priority="weight")},
    "minimum": {"capacity": Capacity(0.01, minimum=3, priority="order")},
    "global": {"capacity": Capacity(0.75, priority="order", across_ranks=True)},
    "global by weight": {"capacity": Capacity(0.75, priority="weight", across_ranks=True)},
    "padded": {"capacity": DynamicPadding(start=40)},
    "padded to the need": {"capacity": DynamicPadding(start=1)},
    "shared": {"shared_experts": 2},
    "gated shared": {"shared_experts": 1, "shared_gate": True, "capacity": Capacity(0.5, priority="order")},
    "swiglu": {"activation": "silu", "gated": True, "bias": False},
    "sub-LN": {"activation": "relu", "sub_norm": True, "capacity": Capacity(0.75, priority="order")},
    "context": {"router": "context"},
}


@pytest.mark.parametrize("top_k", [1, 2, 3])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("run", [run_in_turn, run_grouped])
def test_outputs_and_gradients_equal_the_one_hot_form(run, mode, top_k):
    layer = TokenMoE(WIDTH, INNER, 4, top_k, seed=0, **MODES[mode])
    layer.experts.forward = partial(run, list(layer.experts.values()))
    for index, parameter in enumerate(each for name, each in layer.named_parameters() if ".norm." in name):
        parameter.data += 0.1 * index
    x, real = tokens(3, 10).requires_grad_(), torch.arange(10) < torch.tensor([[10], [4], [7]])
    context = tokens(3, 1, seed=1).requires_grad_() if mode == "context" else None
    inputs, probe = [x] if context is None else [x, context], tokens(3, 10, seed=2)
    y, load = layer(x, real, context)
    flat = None if context is None else context.expand_as(x).flatten(0, 1)
    expected, losses = one_hot(layer, x.flatten(0, 1), real.flatten(), flat)
    assert_close(y, expected.view(x.shape))
    assert_close(load.balance_loss() + load.z_loss(), losses)
    assert_close(
        gradients((y * probe).sum() + load.balance_loss() + load.z_loss(), layer, *inputs),
        gradients((expected.view(x.shape) * probe).sum() + losses, layer, *inputs),
        atol=2e-5,
        rtol=1e-5,
    )
    assert (load.dropped > 0) == isinstance(layer.capacity, Capacity)


@pytest.mark.parametrize("top_k", [1, 2])
def test_random_choices_are_dispatched_and_replayed_under_recompute(top_k):
    options = {"noise": 1.0, "random_routing": top_k > 1, "capacity": Capacity(0.5, priority="random")}
    layer, x, found = TokenMoE(WIDTH, INNER, 4, top_k, seed=0, **options), tokens(30).requires_grad_(), []
    torch.manual_seed(0)
    ids, _, load = layer.route(x)
    pairs = [(token, expert) for token, row in enumerate(ids.tolist()) for expert in row if expert >= 0]
    expected, _ = one_hot(layer, x, pairs=pairs)
    for call in (layer, partial(checkpoint, layer, use_reentrant=False)):
        torch.manual_seed(0)
        y, again = call(x)
        found.append((y, gradients(y.square().sum(), layer, x), again))
    assert_close(found[0], (expected, gradients(expected.square().sum(), layer, x), load))
    assert_close(found[1], found[0], atol=0, rtol=0)


def test_survivors_fill_their_experts_slots_in_token_order():
    x, ids, seen = torch.arange(1.0, 6)[:, None], torch.tensor([[1], [0], [-1], [1], [1]]), []

    def experts(rows, counts):
        seen.append((rows.flatten().tolist(), counts.tolist()))
        return rows

    assert send_padded(x, ids, 2, 3, experts, None).flatten().tolist() == [1, 2, 0, 4, 5]
    send_sorted(x, ids, 2, experts, None)
    assert seen[0] == ([2, 0, 0, 1, 4, 5], [3, 3]) and (seen[1][0][:4], seen[1][1]) == ([2, 1, 4, 5], [1, 3])


def test_dynamic_padding_changes_at_the_end_of_a_period_and_resumes():
    needs, padding, sizes = [500] * 15 + [100, 104, 98, 110, 101], DynamicPadding(), []
    for need in needs:
        resumed = DynamicPadding()
        resumed.load_state_dict(padding.state_dict())
        padding = resumed
        padding.step(need)
        sizes.append(padding.size)
    assert sizes == [256] * 19 + [123]


def test_a_call_that_needs_more_is_padded_to_its_need_and_changes_nothing():
    layer, rows = TokenMoE(WIDTH, INNER, 4, seed=0, capacity=DynamicPadding(start=10)), []
    layer.experts.register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    before, (_, load) = layer.capacity.state_dict(), layer(tokens(40))
    layer(tokens(5))
    assert layer.eval()(tokens(5))[1].need == 0
    assert load.need == load.chosen.max() and rows == [4 * load.need, 4 * 10, 2 * 5]
    assert layer.capacity.state_dict() == before


@pytest.mark.parametrize("capacity", [None, Capacity(0.5, 1), Capacity(0.5, 1, across_ranks=True), DynamicPadding()])
def test_padding_takes_no_slot_and_no_part_in_the_losses(capacity):
    layer, x, real = TokenMoE(WIDTH, INNER, 4, seed=0, capacity=capacity), tokens(30), torch.arange(30) % 3 == 2
    (alone, load), (padded, padded_load) = layer(x[real]), layer(x, real)
    assert_close((padded[real], padded_load), (alone, load))
    assert load.first.sum() == 10 and load.chosen.sum() == 20 and not padded[~real].any()


@pytest.mark.parametrize("capacity", [None, Capacity(), Capacity(across_ranks=True), DynamicPadding()])
@pytest.mark.parametrize("count", [0, 5])
def test_no_real_tokens_give_zero_losses_and_gradients(count, capacity):
    layer = TokenMoE(WIDTH, INNER, 4, seed=0, capacity=capacity)
    y, load = layer(tokens(2, count), torch.zeros(2, count, dtype=torch.bool))
    loss = y.sum() + load.balance_loss() + load.z_loss()
    assert y.shape == (2, count, WIDTH) and loss == 0
    assert not any(each.any() for each in gradients(loss, layer).values())


def test_evaluation_drops_nothing_draws_nothing_and_ignores_the_batch():
    options = {"noise": 1.0, "random_routing": True, "capacity": Capacity(0.1, 1, "random")}
    layer, x = TokenMoE(WIDTH, INNER, 4, seed=0, dropout=0.5, activation_dropout=0.5, **options).eval(), tokens(30)
    state = torch.get_rng_state()
    with torch.no_grad():
        y, load = layer(x)
        assert_close(y, one_hot(TokenMoE(WIDTH, INNER, 4, seed=0), x)[0])
        assert_close(y[7], layer(x[7])[0])
    assert load.dropped == 0 and torch.get_rng_state().equal(state)


def test_the_loads_of_parts_add_up_to_that_of_the_whole():
    layer, x = TokenMoE(WIDTH, INNER, 4, seed=0), tokens(10)
    whole, parts = layer(x)[1], [layer(part)[1] for part in x.split([3, 7, 0])]
    assert_close(Load.total(parts), whole)
    assert_close(Load.total([whole.scaled(0.25), whole.scaled(0.75)]), whole)
    assert_close(sum(part.balance_loss(whole.first) for part in parts), whole.balance_loss())
    assert_close(sum(part.z_loss(whole.first) for part in parts), whole.z_loss())


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_router_learns_from_the_task_alone_and_from_each_loss_alone(top_k):
    layer = TokenMoE(WIDTH, INNER, 4, top_k, seed=0)
    y, load = layer(tokens(20))
    for loss in (y.square().sum(), load.balance_loss(), load.z_loss()):
        assert torch.autograd.grad(loss, layer.router.weight, retain_graph=True)[0].abs().max() > 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_router_stays_in_fp32_with_logits_that_half_precision_cannot_hold(dtype):
    layer, x = TokenMoE(WIDTH, INNER, 4, seed=0, capacity=Capacity(0.5)), tokens(20)
    layer.router.weight.data *= 1e5
    with torch.autocast("cpu", dtype):
        y, load = layer(x)
    expected, exact = layer(x)
    assert_close(load, exact, atol=0, rtol=0)
    assert_close(y, expected.to(dtype), atol=0.03, rtol=0)
    loss = y.float().sum() + load.balance_loss() + load.z_loss()
    assert all(each.isfinite().all() for each in gradients(loss, layer).values())
    y, load = TokenMoE(WIDTH, INNER, 4, seed=0).to(dtype)(x.to(dtype))
    assert y.dtype == dtype and load.probabilities.dtype == torch.float32


class Allocations(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self.total += sum(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        return result


@pytest.mark.parametrize("capacity", [None, Capacity(), Capacity(across_ranks=True), DynamicPadding(start=1)])
def test_memory_is_linear_in_the_tokens(capacity):
    layer, totals = TokenMoE(WIDTH, INNER, 4, seed=0, capacity=capacity), []
    for count in (256, 2048):
        with Allocations() as allocations:
            layer(tokens(count).requires_grad_())[0].sum().backward()
        totals.append(allocations.total)
    assert 6 < totals[1] / totals[0] < 8.5


def test_weights_follow_from_the_seed_the_name_and_the_index_alone():
    def build(experts=4, seed=0, **options):
        return TokenMoE(WIDTH, INNER, experts, seed=seed, **options).state_dict()

    state, first = torch.get_rng_state(), build(shared_experts=1, shared_gate=True)
    assert torch.get_rng_state().equal(state)
    torch.rand(1)
    assert all(value.equal(first[name]) for name, value in build(3).items() if name != "router.weight")
    layers = [first, build(seed=1), build(name="1"), build(name="2")]
    drawn = torch.stack([value for each in layers for name, value in each.items() if name.endswith("up.weight")])
    assert len(drawn.unique(dim=0)) == 17


def test_layers_with_no_seed_or_name_differ_and_follow_pytorchs_seed():
    torch.manual_seed(0)
    first, second = (TokenMoE(WIDTH, INNER, 2).state_dict() for _ in range(2))
    assert not any(value.equal(second[name]) for name, value in first.items())
    torch.manual_seed(0)
    assert_close(TokenMoE(WIDTH, INNER, 2).state_dict(), first, atol=0, rtol=0)
    assert_close(*(TokenMoE(WIDTH, INNER, 2, name="a", **seed).state_dict() for seed in ({}, {"seed": 0})))


def test_a_reset_gives_the_initial_weights_again():
    options = {"sub_norm": True, "shared_experts": 1, "shared_gate": True, "seed": 3, "name": "a"}
    with torch.device("meta"):
        layer = TokenMoE(WIDTH, INNER, 4, **options)
    state = torch.get_rng_state()
    layer.to_empty(device="cpu").reset_parameters()
    assert torch.get_rng_state().equal(state)
    assert_close(layer.state_dict(), TokenMoE(WIDTH, INNER, 4, **options).state_dict(), atol=0, rtol=0)
    assert_close(copy.deepcopy(layer)(tokens(5)), layer(tokens(5)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: TokenMoE(8, 8, 2, 3), "top_k is 3"),
        (lambda: TokenMoE(8, 0, 2), "widths"),
        (lambda: TokenMoE(8, 8, 2, noise=-1), "negative"),
        (lambda: TokenMoE(8, 8, 2, router="tokens"), "Did you mean token"),
        (lambda: TokenMoE(8, 8, 2, shared_gate=True), "needs shared experts"),
        (lambda: TokenMoE(8, 8, 2, 1, random_routing=True), "at least 2"),
        (lambda: TokenMoE(8, 8, 2, router="context")(tokens(3)), "needs a context"),
        (lambda: TokenMoE(8, 8, 2)(tokens(3), torch.ones(3)), "must be boolean"),
        (lambda: Capacity(0), "above 0"),
        (lambda: Capacity(priority="weights"), "Did you mean weight"),
        (lambda: DynamicPadding(period=0), "at least 1"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


TOKEN = "MOE.ROUTER token"
LIMITED = f"{TOKEN} MOE.TOKEN.CAPACITY factor MOE.TOKEN.CAPACITY_FACTOR 0.5"
# Padding changes no result but through dropout, whose draws follow the padded shape.
PADDED = f"{TOKEN} MOE.TOKEN.CAPACITY padded MODEL.DROPOUT_IN_MLP 0.5 MOE.TOKEN.PADDING_PERIOD 2"
EFFECTS = [
    ("MOE.TOKEN.Z_LOSS 0.1", TOKEN),
    ("MOE.TOKEN.MLP_RATIO 1", TOKEN),
    ("MOE.TOKEN.SHARED_EXPERTS 1", TOKEN),
    ("MOE.TOKEN.SHARED_GATE true", f"{TOKEN} MOE.TOKEN.SHARED_EXPERTS 1"),
    ("MOE.TOKEN.NOISE 1", TOKEN),
    ("MOE.TOKEN.RANDOM_ROUTING true", TOKEN),
    ("MOE.TOKEN.CAPACITY dropless", LIMITED),
    ("MOE.TOKEN.CAPACITY global", LIMITED),
    ("MOE.TOKEN.CAPACITY dropless", PADDED),
    ("MOE.TOKEN.CAPACITY_FACTOR 0.25", LIMITED),
    ("MOE.TOKEN.MIN_CAPACITY 1000", LIMITED),
    ("MOE.TOKEN.PRIORITY random", LIMITED),
    ("MOE.TOKEN.PRIORITY weight", LIMITED),
    ("MOE.TOKEN.PADDING_PERIOD 20", PADDED),
    ("MOE.TOKEN.PADDING_HISTORY 1", PADDED),
    ("MOE.BALANCE_LOSS 0", TOKEN),
    *(
        (change, f"MOE.ROUTER {router}")
        for change in ("MODEL.GATED_MLP true", "MODEL.SUB_NORM true", "MODEL.DROPOUT_IN_MLP 0.5")
        for router in ("none", "attribute", "token")
    ),
]


@pytest.fixture(scope="module")
def losses(data, tmp_path_factory):
    """Those of a short run with some overrides, in which every layer has experts."""
    found = {}

    def run(overrides):
        words = f"MODEL.DEPTH 1 SOLVER.MAX_ITER 3 {overrides}".split()
        merged = " ".join(f"{key} {value}" for key, value in dict(zip(words[::2], words[1::2], strict=True)).items())
        if merged not in found:
            folder = tmp_path_factory.mktemp("effect")
            projects.run(data, folder, ["text_classification", "masked_words"], f"{merged} SOLVER.TASKS_PER_STEP 0")
            UniPerceiver.from_pretrained(folder / "run/model")
            found[merged] = [line["loss"] for line in projects.logged(folder) if "loss" in line]
        return found[merged]

    return run


@pytest.mark.parametrize(("change", "base"), EFFECTS)
def test_a_key_changes_the_training_losses(losses, change, base):
    assert losses(f"{base} {change}") != pytest.approx(losses(base), abs=1e-5)


def test_every_token_key_is_tried_and_in_the_manual():
    keys, page = {key for key in KEYS if key.startswith("MOE.TOKEN.")}, MANUAL.read_text()
    assert keys <= {change.split()[0] for change, _ in EFFECTS}
    assert not [key for key in keys if f"{key.removeprefix('MOE.TOKEN.')}`" not in page]


MANUAL = Path(__file__).parents[2] / "docs/experts.md"


def run_manual():
    """The names that its examples define."""
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S):
        exec(example, names)
    return names


def test_the_examples_of_the_manual():
    names = run_manual()
    assert_close(names["y"], F.linear(names["x"], names["weight"], names["bias"]))
    assert names["load"].first.sum() == 16 and names["moe"].router.weight.grad.any()
    assert names["padding"].steps == 1 and isinstance(names["mlp"], MLP)
