"""Ways in which a model could give a wrong result without a word."""

import math
import threading
from dataclasses import replace

import pytest
import tiny
import torch

from uniperceiver import UniPerceiver
from uniperceiver.model.encoder import evaluating
from uniperceiver.model.weight_cache import WeightCache


def test_the_constructor_copies_the_weights_that_it_is_given():
    source = tiny.model()
    before = {name: value.clone() for name, value in source.state_dict().items()}
    with torch.no_grad():
        for parameter in UniPerceiver(source.config, source.state_dict()).parameters():
            parameter.zero_()
    torch.testing.assert_close(source.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("variant", ["dense", "late_text", "chat"])
def test_what_a_forward_hook_was_given_is_never_overwritten(variant):
    model, kept = tiny.model(tiny.VARIANTS[variant]), []
    for module in model.modules():
        module.register_forward_hook(lambda _, __, y: kept.append((y, y.clone())) if torch.is_tensor(y) else None)
    model.generate(tiny.pixels(2), max_new_tokens=2)
    assert kept and all(given.equal(copy) for given, copy in kept)


def test_a_logit_scale_comes_back_from_its_limit():
    model = UniPerceiver(replace(tiny.CONFIG, initial_temperature=0.01))
    scale = model.logit_scales["retrieval"]
    with torch.no_grad():
        scale += 1
    assert model.logit_scale("retrieval").item() == pytest.approx(100)
    model.limit_logit_scales()
    model.logit_scale("retrieval").backward()
    assert scale.item() == pytest.approx(math.log(100)) and scale.grad > 0


def test_a_training_model_stays_in_evaluation_until_the_last_thread_leaves():
    model, inside, left, modes = tiny.model().train(), threading.Event(), threading.Event(), []

    def slow():
        with evaluating(model):
            inside.set()
            left.wait(10)
            modes.append(model.encoder.training)

    with evaluating(model):
        thread = threading.Thread(target=slow)
        thread.start()
        inside.wait(10)
    left.set()
    thread.join(10)
    assert modes == [False] and model.encoder.training


def test_cached_values_expire_on_a_change_that_only_the_version_counter_shows():
    """The counter is private to PyTorch, so this fails if it changes."""
    layer, cache = torch.nn.Linear(8, 8), WeightCache()
    cache.valid_for(layer)["key"] = 1
    assert cache.valid_for(layer)
    with torch.no_grad():
        layer.weight[0, 1] += 1
    assert not cache.valid_for(layer)


def test_every_parameter_has_the_role_that_its_place_gives_it():
    roles = tiny.model(tiny.CHAT).roles
    assert list(roles) == [name for name, _ in tiny.model(tiny.CHAT).named_parameters()]
    assert roles["encoder.blocks.2.towers.text.mlp.down.experts.3.b"][:5] == ("blocks", "text", 2, "down", 3)
    assert roles["encoder.gates.1.mlp_1.scores"][:3] == ("gates", None, 1)
    assert roles["encoder.connector.projection.weight"].is_matrix and roles["encoder.heads.text.norm.weight"].is_norm
