from dataclasses import replace

import pytest
import tiny

from uniperceiver.checkpoint.upcycle import add_experts
from uniperceiver.model import ExpertConfig
from uniperceiver.model.separation import collapse_warning, route_weights, separations
from uniperceiver.segments import Route

IMAGE, TEXT = Route.of("a", "image", reads=("image",)), Route.of("a", "text", reads=("image",), target=True)
WORDS, GATE = Route.of_words("a"), ("mlp", 0)


def test_separation_worked_example():
    mixes = {IMAGE: [0.75, 0.25, 0], TEXT: [0.25, 0.75, 0], WORDS: [0, 0, 0.4], Route("b", WORDS.attributes): [0, 0, 1]}
    weights = {route: {GATE: mix} for route, mix in mixes.items()}
    assert separations(ExpertConfig("attribute"), weights) == pytest.approx({GATE: (0.5 + 1 + 1) / 3})


def test_a_gate_with_nothing_to_tell_apart_has_not_collapsed():
    weights = {TEXT: {GATE: [1.0]}, WORDS: {GATE: [1.0]}}
    assert collapse_warning(ExpertConfig("attribute"), weights)
    assert not collapse_warning(ExpertConfig("modality"), weights)
    assert not collapse_warning(ExpertConfig("attribute", num_experts=1), weights)


@pytest.mark.parametrize("top_k", [1, 2])
def test_tied_gates_are_named_and_table_gates_start_apart(top_k):
    dense, whole = tiny.model(tiny.VARIANTS["dense"]).train(), replace(tiny.CONFIG.experts, top_k=top_k)
    warning = collapse_warning(whole, route_weights(add_experts(dense, whole), [IMAGE, TEXT]))
    assert warning.startswith("4 of 4 gates have collapsed: attention in layer 0, mlp in layer 0, attention in layer 2")
    model = add_experts(dense, replace(whole, base=True))
    found = separations(model.config.experts, route_weights(model, [IMAGE, TEXT]))
    assert list(found.values()) == pytest.approx([1] * 4) and model.encoder.gates.training
