from dataclasses import replace

import projects
import pytest
import tiny
import torch

from uniperceiver.checkpoint.upcycle import add_experts, upcycle
from uniperceiver.errors import InputError
from uniperceiver.model import ExpertConfig, TowerConfig, captions
from uniperceiver.model.config import TokenConfig
from uniperceiver.segments import Route, Segment

DENSE, EXPERTS = tiny.VARIANTS["dense"], tiny.CONFIG.experts
CHANGES = [
    {},
    {"top_k": 1},
    {"top_k": 1, "num_experts": 3, "router": "task"},
    {"top_k": 3, "router": "modality", "share_mlp_decision": False},
    {"top_k": 4, "mlp": False, "gate_activation": True},
    {"attention": False},
]


def outputs(model):
    """Features along the routes of retrieval and of captions."""
    image = Segment(tiny.pixels(2), Route.of("retrieval", "image", reads=("image",)))
    text = Segment(tiny.words(2, 5), Route.of("retrieval", "text", reads=("image",), target=True))
    words, _ = captions.teacher_forced(model.config, "caption", [[[4, 5, tiny.END]], [[6, tiny.END]]])
    captioned = [Segment(tiny.pixels(2), captions.image_route("caption")), *words]
    return torch.cat([model.encode(segments) for segments in ([image], [text], captioned)])


@pytest.mark.parametrize("changes", [*CHANGES, {"base": True}, {"base": True, "top_k": 1}, {"rank": 2}], ids=str)
def test_every_route_keeps_the_dense_outputs(changes):
    dense = tiny.model(DENSE)
    model = add_experts(dense, replace(EXPERTS, **changes))
    torch.testing.assert_close(outputs(model), outputs(dense), atol=1e-5, rtol=0)
    assert upcycle(dense.state_dict(), model.config).keys() == model.state_dict().keys()


@pytest.mark.parametrize("changes", CHANGES, ids=str)
def test_the_gates_then_learn_from_the_task_alone(changes):
    dense = tiny.model(DENSE)
    expected = outputs(dense).detach()
    model = add_experts(dense, replace(EXPERTS, **changes, noise=0.0)).train()
    gates = dict(model.encoder.gates.named_parameters())
    before = {name: value.detach().clone() for name, value in gates.items()}
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(3):
        optimizer.zero_grad()
        (outputs(model) - expected.flip(0)).square().mean().backward()
        if step == 0:
            assert all(value.grad.abs().max() > 1e-6 for name, value in gates.items() if "score" in name)
        optimizer.step()
    assert gates and not [name for name, value in gates.items() if value.equal(before[name])]
    assert outputs(dense).equal(expected)


@pytest.mark.parametrize("tower", [TowerConfig(), TowerConfig(gated_mlp=True, sub_norm=True)])
@pytest.mark.parametrize(
    "changes",
    [
        {"router": "token"},
        {"router": "token", "top_k": 1, "num_experts": 3},
        {"router": "context", "top_k": 4},
        {"router": "context", "top_k": 1, "token": TokenConfig(shared_experts=1)},
        {"router": "token", "token": TokenConfig(shared_experts=2, shared_gate=True)},
    ],
)
def test_token_experts_keep_the_dense_outputs_and_then_all_learn(changes, tower):
    dense = tiny.model(replace(DENSE, shared=tower))
    model, expected = add_experts(dense, replace(EXPERTS, **changes)), outputs(dense).detach()
    torch.testing.assert_close(outputs(model), expected, atol=1e-5, rtol=0)
    assert upcycle(dense.state_dict(), model.config).keys() == model.state_dict().keys()
    layer, optimizer = model.encoder.blocks[0].towers["shared"].mlp, torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        (outputs(model.train()) - expected.flip(0)).square().mean().backward()
        optimizer.step()
    assert all(each.grad.abs().max() > 1e-7 for name, each in layer.named_parameters() if "experts" not in name)
    experts = torch.stack([expert.up.weight for expert in layer.experts.values()])
    assert len(experts.unique(dim=0)) == len(experts) and outputs(dense).equal(expected)


def test_a_config_turns_a_dense_run_into_token_experts_with_its_scores(data, tmp_path):
    before = projects.run(data, tmp_path / "dense", ["masked_words"], "MOE.ROUTER none")
    experts = "MOE.ROUTER token MOE.TOP_K 1 MOE.TOKEN.SHARED_EXPERTS 1 SOLVER.BASE_LR 1e-12"
    start = ["MODEL.WEIGHTS", str(tmp_path / "dense/run/model")]
    after = projects.run(data, tmp_path, ["masked_words"], [*experts.split(), *start])
    assert after["masked_words"] == pytest.approx(before["masked_words"], rel=1e-4)
    assert all(projects.logged(tmp_path)[0][f"load/masked_words/0/{expert}"] > 0 for expert in range(3))


def test_a_tower_of_its_own_stays_dense():
    dense = tiny.model(replace(DENSE, image=replace(DENSE.image, tower=TowerConfig())))
    model = add_experts(dense, EXPERTS)
    assert {name.split(".")[4] for name in model.state_dict() if ".experts." in name} == {"shared"}
    torch.testing.assert_close(outputs(model), outputs(dense), atol=1e-5, rtol=0)


def test_what_needs_no_experts_passes_through():
    routed, dense = tiny.model().state_dict(), tiny.model(DENSE).state_dict()
    words = {name: value for name, value in dense.items() if name.endswith(".words")}
    for weights, config in ((routed, tiny.CONFIG), (dense, DENSE), (words, tiny.CONFIG)):
        result = upcycle(weights, config)
        assert result.keys() == weights.keys() and all(result[name] is weights[name] for name in weights)


def test_experts_are_seeded_distinct_and_near_the_dense_weights():
    weights, stem = tiny.model(DENSE).state_dict(), "encoder.blocks.0.towers.shared.qkv"
    first, again, other = (
        torch.stack([upcycle(weights, tiny.CONFIG, seed)[f"{stem}.experts.{index}.weight"] for index in range(4)])
        for seed in (0, 0, 1)
    )
    assert first.equal(again) and not first.equal(other) and len(first.unique(dim=0)) == 4
    dense = weights[f"{stem}.weight"]
    assert (first - dense).flatten(1).norm(dim=1).max() < 0.02 * dense.norm()


def test_the_copy_keeps_the_precision_and_the_mode():
    model = add_experts(tiny.model(DENSE).bfloat16().train(), EXPERTS)
    assert model.dtype == torch.bfloat16 and model.training


def test_settings_that_add_nothing_are_refused():
    with pytest.raises(InputError, match="already has"):
        add_experts(tiny.model(), EXPERTS)
    with pytest.raises(InputError, match="add no experts"):
        add_experts(tiny.model(DENSE), ExpertConfig("attribute"))
    with pytest.raises(InputError, match="copies of the dense MLP"):
        add_experts(tiny.model(DENSE), replace(EXPERTS, router="token", token=TokenConfig(mlp_ratio=2)))
