import itertools
from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

from uniperceiver import InputError
from uniperceiver.generation.reply import Generation, Reply
from uniperceiver.layers import attention
from uniperceiver.model import Decoding, captions
from uniperceiver.moe import FusedExperts
from uniperceiver.segments import Segment


def logprobs(model, image, ids):
    """[len(ids), V] by teacher forcing."""
    words, _ = captions.teacher_forced(model.config, "caption", [[ids]])
    inputs = [Segment(image[None], captions.image_route("caption")), *words]
    return model.word_logits(inputs, model.config.card("caption")).log_softmax(dim=1).detach()


@pytest.mark.parametrize("beams", [1, 3, 5])
@pytest.mark.parametrize("config", tiny.VARIANTS.values(), ids=tiny.VARIANTS)
def test_a_caption_depends_on_neither_cache_nor_batch(config, beams):
    model, images = tiny.model(config), tiny.pixels(3)
    options = {"num_beams": beams, "max_new_tokens": 6, "return_dict_in_generate": True}
    cached = model.generate(images, **options)
    assert_close(model.generate(images, use_cache=False, **options), cached, atol=1e-4, rtol=0)
    for index in range(3):
        assert model.generate(images[[index]], **options).sequences.equal(cached.sequences[[index]])


@pytest.mark.parametrize("variant", ["next_token", "probe_encoded"])
def test_one_beam_is_greedy(variant):
    model, image, ids = tiny.model(tiny.VARIANTS[variant]), tiny.pixels(1)[0], []
    while len(ids) < 6:
        ids.append(tiny.END if tiny.END in ids else int(logprobs(model, image, [*ids, 0])[-1].argmax()))
    assert model.generate(image[None], num_beams=1, max_new_tokens=6)[0].tolist() == ids


@pytest.mark.parametrize("penalty", [0.0, 1.0, 3.0])
def test_enough_beams_find_the_best_caption(penalty):
    model, image = tiny.model(), tiny.pixels(1)[0]
    scores = {}
    for first, second in itertools.product(range(tiny.WORDS), repeat=2):
        ids = [first] if first == tiny.END else [first, second]
        total = logprobs(model, image, ids)[range(len(ids)), ids].sum()
        scores[(*ids, tiny.END)[:2]] = total / (sum(token != tiny.END for token in ids) + 1) ** penalty
    found = model.generate(image[None], num_beams=tiny.WORDS**2, max_new_tokens=2, length_penalty=penalty)
    assert tuple(found[0].tolist()) == max(scores, key=scores.get)


def eager_to_end(strength):
    model = tiny.model()
    with torch.no_grad():
        model.encoder.embeddings.text.words[tiny.END] += strength * model.encoder.head("text").norm.bias
    return model


def test_search_stops_early_merges_once_and_honours_the_minimum(monkeypatch):
    model, passes, merges = eager_to_end(100), [], []
    model.encoder.register_forward_hook(lambda *_: passes.append(1))
    merge = FusedExperts.merge
    monkeypatch.setattr(FusedExperts, "merge", lambda *arguments: merges.append(1) or merge(*arguments))
    ids = model.generate(tiny.pixels(2), min_new_tokens=3, max_new_tokens=20)
    assert (ids[:, :3] != tiny.END).all() and (ids[:, 3:] == tiny.END).all()
    assert len(passes) == 4
    assert len(merges) == 2 * 2 * 4  # Routes, expert layers, projections.


def test_captions_that_end_at_different_steps_leave_the_batch():
    model, images = eager_to_end(1), tiny.pixels(12) * 3
    together = model.generate(images, num_beams=2, max_new_tokens=8)
    assert len(set((together != tiny.END).sum(dim=1).tolist())) > 1
    assert together.equal(torch.cat([model.generate(image[None], num_beams=2, max_new_tokens=8) for image in images]))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.6}])
def test_sampling_follows_the_filtered_distribution(options):
    model, image = tiny.model(), tiny.pixels(1)
    shares, order = (logprobs(model, image[0], [0])[0] / options.get("temperature", 1)).softmax(0).sort(descending=True)
    kept = min(options.get("top_k", tiny.WORDS), int((shares.cumsum(0) < options.get("top_p", 2)).sum()) + 1)
    expected = torch.zeros(tiny.WORDS).index_put((order[:kept],), shares[:kept] / shares[:kept].sum())
    generator = torch.Generator().manual_seed(0)
    drawn = model.generate(
        image.expand(3000, -1, -1, -1), do_sample=True, max_new_tokens=1, generator=generator, **options
    )
    observed = drawn[:, 0].bincount(minlength=tiny.WORDS) / 3000
    assert_close(observed, expected, atol=0.03, rtol=0)
    assert (observed[expected == 0] == 0).all()


def test_encoded_vocabulary_expires_when_a_weight_changes():
    model = tiny.model(tiny.VARIANTS["probe_encoded"])
    before = model.vocabularies.get("caption")
    assert model.vocabularies.get("caption") is before
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(model.parameters(), fused=True).step()
    assert model.vocabularies.current() == {}
    model.vocabularies.get("caption")
    model.load_state_dict(tiny.model(model.config, seed=1).state_dict())
    assert_close(model.vocabularies.get("caption"), tiny.model(model.config, seed=1).vocabularies.get("caption"))


@pytest.mark.parametrize(
    "options", [{"num_beams": 0}, {"top_k": 3}, {"do_sample": True, "num_beams": 2}, {"max_new_tokens": 99}]
)
def test_impossible_options_are_refused(options):
    with pytest.raises(InputError):
        tiny.model().generate(tiny.pixels(1), **options)


@pytest.mark.parametrize("variant", ["next_token", "probe_encoded", "chat"])
def test_prompts_of_any_length_share_a_batch_and_a_cache(variant):
    model, images, prompts = tiny.model(tiny.VARIANTS[variant]), tiny.pixels(3), [[3, 4, 5, 9], [], [10]]
    options = {"num_beams": 2, "max_new_tokens": 5, "return_dict_in_generate": True}
    together = model.generate(images, prompt_ids=prompts, **options)
    assert_close(model.generate(images, prompt_ids=prompts, use_cache=False, **options), together, atol=1e-4, rtol=0)
    for row, prompt in enumerate(prompts):
        alone = model.generate(images[[row]], prompt_ids=[prompt], **options)
        assert_close(alone.logprobs, together.logprobs[[row]], atol=1e-4, rtol=0)
    assert not together.logprobs[0].allclose(model.generate(images, **options).logprobs[0])


def test_repetition_rules_equal_those_of_transformers():
    from transformers import NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

    model, image = tiny.model(), tiny.pixels(1)
    rules = {
        "no_repeat_ngram_size": (NoRepeatNGramLogitsProcessor, [1, 2]),
        "repetition_penalty": (RepetitionPenaltyLogitsProcessor, [3.0]),
    }
    plain = model.generate(image, min_new_tokens=9, max_new_tokens=9)[0].tolist()
    for option, value, rule in [(name, x, kind(x)) for name, (kind, values) in rules.items() for x in values]:
        ids = []
        while len(ids) < 9:
            words, _ = captions.teacher_forced(model.config, "caption", [[[*ids, 0]]])
            inputs = [Segment(image, captions.image_route("caption")), *words]
            logits = rule(
                torch.tensor([ids]).long(), model.word_logits(inputs, model.config.card("caption"))[-1:].detach()
            )
            ids.append(int(logits.index_fill(1, torch.tensor(tiny.END), -torch.inf).argmax()))
        assert model.generate(image, min_new_tokens=9, max_new_tokens=9, **{option: value})[0].tolist() == ids != plain


def test_many_beams_read_only_the_keys_that_they_see(monkeypatch):
    model, keys, attend = tiny.model(), [], attention.attend
    options = {"num_beams": 500, "max_new_tokens": 6, "min_new_tokens": 6, "return_dict_in_generate": True}
    monkeypatch.setattr(attention, "attend", lambda q, kv, mask: keys.append(kv[0].shape[2]) or attend(q, kv, mask))
    sparse = model.generate(tiny.pixels(1), **options)
    assert 0 < max(keys) <= 5 + 64 * 6
    monkeypatch.setattr("uniperceiver.layers.cache.BEAMS_AT_ONCE", 500)
    assert_close(sparse, model.generate(tiny.pixels(1), **options))


@pytest.mark.parametrize(
    ("options", "flag"),
    [({"num_beams": 100_000}, "--beams"), ({"do_sample": True, "temperature": 1e-45}, "--temperature")],
)
def test_options_past_their_limits_are_refused_by_name(options, flag):
    with pytest.raises(InputError, match=flag):
        tiny.model().generate(tiny.pixels(1), **options)


@pytest.mark.parametrize("name", tiny.VARIANTS)
@pytest.mark.parametrize("beams", [1, 2])
@torch.no_grad()
def test_replies_that_join_late_are_those_of_a_batch_of_their_own(name, beams, monkeypatch):
    monkeypatch.setattr("uniperceiver.generation.loop._FIRST_ROOM", 2)  # So that the cache must grow.
    model, images = tiny.model(tiny.VARIANTS[name]), tiny.pixels(3)
    card = replace(model.config.card("caption"), decoding=Decoding(beams, max_tokens=7, min_tokens=5))
    decoder, replies = model.decoder(card), [Reply(card.decoding, tiny.END) for _ in images]
    for row, reply in enumerate(replies):
        decoder.add(model.prefix(images[[row]], [[4] * (3 - row)], card), [reply])
        decoder.step()
    decoder.finish()
    for row, reply in enumerate(replies):
        alone = model.generate(images[[row]], prompt_ids=[[4] * (3 - row)], task=card, return_dict_in_generate=True)
        assert_close(Generation.of([reply], tiny.END, 7, model.device), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("script", "taught", "length"),
    [
        ([5] * 400, 0, 96),
        ([3, 4, 5] * 200, 0, 144),
        ([*range(2, 22)] * 50, 0, 768),
        ([3, 4, 5, 6, 6, 6, 7] * 40, 0, None),  # A table of forty equal rows.
        ([token for row in range(150) for token in (8 + row % 7, 8 + row // 7, 3, 3, 4)], 0, None),
        ([5] * 400, 401, None),
    ],
)
def test_a_loop_is_ended_and_a_table_is_not(script, taught, length):
    reply = Reply(Decoding(max_tokens=2000, taught_tokens=taught), end=1)
    for token in [*script, 1]:
        if reply.finish_reason is None:
            reply.extend([0], [token], [0.0])
    assert (reply.finish_reason, len(reply.tokens)) == (("length", length) if length else ("stop", len(script) + 1))
