from dataclasses import replace

import pytest
import tiny
import torch
import torch.nn.functional as F
from tiny import hidden_states
from torch.testing import assert_close

from uniperceiver import InputError, UniPerceiver
from uniperceiver.layers.attention import attend
from uniperceiver.model import captions
from uniperceiver.segments import Route, Segment

variants = pytest.mark.parametrize("config", tiny.VARIANTS.values(), ids=tiny.VARIANTS)
QUESTION = Route.of("caption", "text", reads=("image", "text"))


def naive_states(model, segments):
    """One concatenated sequence, explicit attention, and each expert applied by itself before the outputs are mixed."""
    encoder = model.encoder
    embedded = sum(encoder.begin(segments).segments, [])
    x = torch.cat([each.data for each in embedded], dim=1)
    routes = [each.route for each in embedded for _ in range(each.length)]
    causal = torch.tensor([each.attend == "causal" for each in embedded for _ in range(each.length)])
    allowed = ~causal[None] | (causal[:, None] & torch.ones(len(routes), len(routes)).tril().bool())
    for layer, block in enumerate(encoder.blocks):
        branch = block.branch("text")

        def apply(projection, gate, x, layer=layer):
            if str(layer) not in encoder.gates:
                return F.linear(x, projection.weight, projection.bias)
            rows = []
            for position, route in enumerate(routes):
                decision = encoder.gates[str(layer)][gate](route)
                outputs = [projection.experts[str(index)](x[:, position]) for index in decision.experts]
                rows.append(sum(weight * output for weight, output in zip(decision.weights, outputs, strict=True)))
            return torch.stack(rows, dim=1)

        q, k, v = (
            part.unflatten(2, (2, 8)) for part in apply(branch.qkv, "attention", branch.norm1(x)).chunk(3, dim=2)
        )
        scores = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5).masked_fill(~allowed, -torch.inf)
        x = x + apply(branch.out, "attention", torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v).flatten(2))
        x = x + apply(branch.mlp.down, "mlp", F.gelu(apply(branch.mlp.up, "mlp", branch.norm2(x))))
    return x


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(("router", "top_k"), [("attribute", 2), ("attribute", 1), ("modality", 2), ("task", 3)])
def test_merged_experts_equal_the_weighted_sum_of_their_outputs(count, router, top_k):
    model = tiny.model(replace(tiny.CONFIG, experts=replace(tiny.CONFIG.experts, router=router, top_k=top_k)))
    segments = [
        Segment(tiny.pixels(2), captions.image_route("caption")),
        Segment(tiny.words(2, 3), QUESTION),
        Segment(tiny.words(2, 4, seed=1), captions.word_route("caption"), "causal"),
    ][:count]
    results = []
    for states in (hidden_states(model, segments)[-1], naive_states(model, segments)):
        gradients = torch.autograd.grad(states.sin().mean(), list(model.parameters()), allow_unused=True)
        results.append((states, gradients))
    assert_close(results[0], results[1], atol=2e-5, rtol=1e-4)


@variants
def test_last_layer_shortcut_reads_the_same_states(config):
    model = tiny.model(config)
    image = Segment(tiny.pixels(2), captions.image_route("caption"))
    words, _ = captions.teacher_forced(config, "caption", [[[3, 4, 5, 1]], [[6, 1]]])
    states = hidden_states(model, [image, *words])[-1][:, -4:]
    assert_close(model.encode([image, *words], project=False), model.encoder.head("text").norm(states[words[-1].read]))


def caption_features(model, images, rows):
    words, _ = captions.teacher_forced(model.config, "caption", rows)
    return model.encode([Segment(images, captions.image_route("caption")), *words])


@variants
def test_no_caption_position_sees_its_own_word_or_a_later_one(config):
    model, ids = tiny.model(config), [3, 4, 5, 6, 1]
    before = caption_features(model, tiny.pixels(1), [[ids]])
    for changed in range(len(ids)):
        after = caption_features(model, tiny.pixels(1), [[[*ids[:changed], 9, *ids[changed + 1 :]]]])
        # A token expert's products round differently when other tokens come and go.
        assert_close(after[: changed + 1], before[: changed + 1], atol=1e-5 * config.experts.by_token, rtol=0)
        assert (after[changed + 1 :] != before[changed + 1 :]).any(dim=1).all()


@variants
def test_packed_and_padded_captions_equal_each_one_alone(config):
    model, images = tiny.model(config), tiny.pixels(2)
    rows = [[[3, 4, 5, 1], [1], [7, 1]], [[8, 9, 1]]]
    alone = [caption_features(model, images[[b]], [[ids]]) for b, row in enumerate(rows) for ids in row]
    assert_close(caption_features(model, images, rows), torch.cat(alone), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("pool", "causal"), [("lead", False), ("mean", False), ("last", True)])
def test_padding_does_not_change_a_text(pool, causal):
    model = tiny.model(replace(tiny.CONFIG, text=replace(tiny.CONFIG.text, pool=pool, causal=causal)))
    ids, mask = tiny.words(2, 6), torch.tensor([[1, 1, 1, 0, 0, 0], [1] * 6])
    assert_close(model.get_text_features(ids, mask)[:1], model.get_text_features(ids[:1, :3]))


def test_targets_that_skip_every_block_are_a_mean_of_their_words():
    model = tiny.model(replace(tiny.CONFIG, text=replace(tiny.CONFIG.text, pool="mean", target_first_layer=3)))
    ids, head = tiny.words(2, 5), model.encoder.head("text")
    expected = head.projection(head.norm(model.encoder.embeddings.text(ids, model.dtype)).mean(dim=1))
    assert_close(model.get_text_features(ids), F.normalize(expected, dim=1))


def test_an_encoded_image_stands_in_for_its_pixels():
    model, images = tiny.model(tiny.VARIANTS["late_text"]), tiny.pixels(2)
    image = Segment(images, captions.image_route("caption"))
    encoded = model.encoder.encode_image(image)
    rows = [[[3, 4, 1]], [[5, 1]]]
    assert encoded.keys_values.shape == (2, 2, 2, 2, 5, 8)
    assert_close(caption_features(model, encoded, rows), caption_features(model, images, rows))
    assert_close(model.get_image_features(encoded), model.get_image_features(images))
    assert model.generate(encoded, num_beams=2).equal(model.generate(images, num_beams=2))


def test_initial_weights_depend_on_seed_and_name_alone():
    state = torch.get_rng_state()
    small, deep = UniPerceiver(tiny.CONFIG, seed=1), UniPerceiver(replace(tiny.CONFIG, depth=4), seed=1)
    assert torch.get_rng_state().equal(state)
    name = "encoder.blocks.0.towers.shared.qkv.experts.{}.weight"
    assert small.get_parameter(name.format(1)).equal(deep.get_parameter(name.format(1)))
    assert not small.get_parameter(name.format(1)).equal(small.get_parameter(name.format(2)))


def test_pixels_of_another_size_are_refused():
    with pytest.raises(InputError, match=r"\[1, 3, 24, 24\].*16, 16"):
        tiny.model().get_image_features(tiny.pixels(1, size=24))


@pytest.mark.parametrize(("length", "kv_heads"), [(5, 4), (5, 2), (250, 2)])
def test_bf16_training_attention_matches_the_fused_kernel(length, kv_heads):
    generator = torch.Generator().manual_seed(0)
    parts = [torch.randn(8, heads, length, 8, generator=generator).bfloat16() for heads in (4, kv_heads, kv_heads)]
    mask = torch.ones(length, length, dtype=torch.bool).tril()[None, None]
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        q, k, v = (each.detach().to(dtype).requires_grad_() for each in parts)
        output = attend(q, (k, v), mask).float()
        results.append([output, *(each.float() for each in torch.autograd.grad(output.sum(), (q, k, v)))])
    assert_close(results[0], results[1], atol=0.05, rtol=0.02)


def test_long_bf16_sequences_avoid_the_fused_kernel_where_it_is_slow(monkeypatch):
    q, k, v = torch.randn(3, 1, 3, 700, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = attend(q.float(), (k.float(), v.float()), None)
    monkeypatch.setattr("uniperceiver.layers.attention._BF16_WITHOUT_AMX", True)
    monkeypatch.delattr("torch.nn.functional.scaled_dot_product_attention")
    assert_close(attend(q, (k, v), None).float(), expected, atol=0.01, rtol=0)
