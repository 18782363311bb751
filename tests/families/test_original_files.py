"""The published tokenizer, checkpoints and label sets, as files."""

import argparse
import gzip
import json
import logging
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import regex
import torch
from mock_hub import mock_hub

from uniperceiver import UniPerceiver
from uniperceiver.errors import InputError
from uniperceiver.families.original.labels import read_label_set
from uniperceiver.families.original.preprocessing import original_image_format, original_tokenizer
from uniperceiver.families.original.weights import read_original_weights
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import ExpertConfig, ImageConfig, ModelConfig, PromptConfig, TowerConfig

MOE = ModelConfig(
    width=32,
    depth=4,
    heads=4,
    shared=TowerConfig(layer_scale=1e-3),
    image=ImageConfig(size=32, patch=8),
    experts=ExpertConfig("attribute", layers=(0, 2)),
    lead="marker",
    share_embed_norm=True,
)
PATCH_BIAS = "encoder.embeddings.image.patches.bias"


@pytest.fixture(scope="module")
def tokenizer(shared):
    return original_tokenizer(shared / "data/clip_bpe")


@pytest.fixture(scope="module")
def merges(shared):
    return gzip.decompress((shared / "data/clip_bpe/bpe_simple_vocab_16e6.txt.gz").read_bytes()).decode().split("\n")


@pytest.fixture(scope="module")
def moe(shared):
    return shared / "reference/moe/checkpoint.pth"


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=1e-6, rtol=0)


def test_tokenizer_examples_survive_saving(shared, tokenizer, tmp_path):
    UniPerceiverProcessor(original_image_format(32), tokenizer).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"format_version": 1, "architecture": {}}')
    loaded = UniPerceiverProcessor.from_pretrained(tmp_path).tokenizer
    for each in (tokenizer, loaded):
        assert (len(each), each.format.end_id, each.format.marker_id) == (49411, 49407, 49410)
        for example in json.loads((shared / "reference/dense/expected.json").read_text())["tokenizer"]:
            assert each.encode(example["text"]) == example["ids"]
            assert each.backend.decode(example["ids"]) == example["decoded"]
        assert each.decode([49408, 320, 49407, 320]) == "<|mask|>a "


def test_tokenizer_splits_from_left_to_right(tokenizer):
    markers = {"<|startoftext|>": 49406, "<|endoftext|>": 49407, "<|gen|>": 49409, "<|spe|>": 49410}
    pieces = "|".join(map(regex.escape, markers)) + r"|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
    parts = [*markers, "<|SPE|>", "<|mask|>", "<|", "|>", "spe", ".", "'", "s", "ll", " ", "42", "é", "猫", " ΟΔΟΣ "]
    draw = random.Random(0)
    for _ in range(2000):
        text = "".join(draw.choices(parts, k=draw.randint(1, 7)))
        split = regex.findall(pieces, text.lower())
        expected = [[markers[piece]] if piece in markers else tokenizer.encode(piece) for piece in split]
        assert tokenizer.encode_words(text) == expected, text


def test_merges_come_from_the_hub_by_default(merges, tokenizer, tmp_path, monkeypatch):
    content = "\n".join(["#version: 0.2", *merges[1:48895], ""]).encode()
    with mock_hub(monkeypatch, tmp_path) as hub:
        with pytest.raises(InputError, match="--bpe.*TOKENIZER.BPE"):
            original_tokenizer()
        hub.models["openai/clip-vit-base-patch32"] = {"merges.txt": content}
        assert original_tokenizer().backend.get_vocab() == tokenizer.backend.get_vocab()


@pytest.mark.parametrize(
    "content", [None, b"", b"a b\n", b"\x1f\x8b cut", b"\xff\xfe", b"ab cd\n" * 48894], ids=range(6)
)
def test_bad_merges_name_the_flag(tmp_path, content):
    if content is not None:
        (tmp_path / "merges.txt").write_bytes(content)
    with pytest.raises(InputError, match="--bpe"):
        original_tokenizer(tmp_path)


def test_raw_file_gets_the_visual_type_row(shared, moe):
    raw = shared / "reference/moe_ds/checkpoint.pth"
    expected = read_original_weights(moe, MOE)
    assert expected.keys() == UniPerceiver(MOE).state_dict().keys()
    assert_same(read_original_weights(raw, MOE), expected)
    row = torch.load(raw, weights_only=True)["module"]["video_embed.embeddings_type.weight"][0]
    assert_same(read_original_weights(raw, MOE, add_visual_type=False)[PATCH_BIAS], expected[PATCH_BIAS] - row)
    assert_same(read_original_weights(moe, MOE, add_visual_type=True)[PATCH_BIAS], expected[PATCH_BIAS] + row)


@pytest.mark.parametrize("zipped", [True, False])
def test_wrappers_training_state_and_half_precision(moe, tmp_path, zipped):
    weights = {f"module.{key}": value.half() for key, value in torch.load(moe, weights_only=True)["model"].items()}
    state = {"best": np.float64(0.5), "rng": np.arange(3), "args": argparse.Namespace(lr=1)}
    for content in (weights, {"model": weights, **state}):
        torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=zipped)
        loaded = read_original_weights(tmp_path / "old.pth", MOE)
        torch.testing.assert_close(loaded, read_original_weights(moe, MOE), atol=4e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"text": replace(MOE.text, vocab_size=49412)},
            r"token_embed.embeddings.weight .*\[49411, 32\].*\[49412, 32\]",
        ),
        ({"depth": 3}, r"fused_encoder.layers.3.\S+ is not part"),
        ({"depth": 5}, r"fused_encoder.layers.4.\S+ is missing"),
        ({"experts": ExpertConfig()}, "layers.0.self_attn.qkv_proj.weight is missing"),
        ({"experts": replace(MOE.experts, num_experts=4)}, r"gate.wg.weight .*\[8, 32\].*\[4, 32\]"),
        ({"experts": replace(MOE.experts, gate_activation=True)}, "tag_transform.2.weight is missing"),
        ({"shared": TowerConfig()}, "gamma_1 is not part"),
        ({"prompts": PromptConfig(marker=True)}, "s_token_bias is missing"),
        ({"lead": "learned"}, "the original has nothing like .*lead"),
    ],
)
def test_mismatches_name_the_key(moe, change, message):
    with pytest.raises(InputError, match=message):
        read_original_weights(moe, replace(MOE, **change))


def test_tuned_prompts_and_untied_norms_are_not_dropped(shared, moe, tmp_path):
    with pytest.raises(InputError, match="s_token_bias is not part"):
        read_original_weights(shared / "reference/moe_prompt/checkpoint.pth", MOE)
    weights = torch.load(moe, weights_only=True)["model"]
    torch.save(weights | {"video_embed.embeddings_norm.bias": torch.zeros(32)}, tmp_path / "old.pth")
    with pytest.raises(InputError, match="video_embed.embeddings_norm.bias differs"):
        read_original_weights(tmp_path / "old.pth", MOE)


def test_new_prompts_and_another_image_size_are_left_out(moe, caplog):
    prompts = PromptConfig(input_length=2, target_tokens=1, classes=3, fc=True, marker=True)
    config = replace(MOE, prompts=prompts, image=replace(MOE.image, size=48))
    weights = read_original_weights(moe, config, allow_new=True)
    assert read_original_weights(moe, MOE).keys() - weights.keys() == {"encoder.embeddings.image.spatial"}
    assert "48 px" in caplog.text
    assert UniPerceiver(config, weights).similarity_prompt == 1


class Touches:
    """Makes a file if it is unpickled freely."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class NestsTouches(Touches):
    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(Touches(self.path), protocol=2),)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "old.pth"
    with pytest.raises(InputError, match="does not exist"):
        read_original_weights(path, MOE)
    for content, message in [
        ({"model": {}, "extra": Touches(tmp_path / "ran")}, "open, which is not safe"),
        ({"model": {"weight": torch.zeros(1)}}, "not a Uni-Perceiver checkpoint"),
        ([1], "not a Uni-Perceiver checkpoint"),
    ]:
        torch.save(content, path)
        with pytest.raises(InputError, match=message):
            read_original_weights(path, MOE)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="cut off"):
        read_original_weights(path, MOE)
    assert not (tmp_path / "ran").exists()


def test_label_sets(tokenizer, tmp_path, caplog):
    names = ["kite (bird of prey)", "potter's wheel", "jack-o'-lantern", "crane", "crane"]
    ids = [torch.tensor([*tokenizer.encode(name), 49407]) for name in names]
    (tmp_path / "set.pkl").write_bytes(pickle.dumps({"data": [*ids[:4], [ids[4], ids[0]]], "modality": "text"}))
    with caplog.at_level(logging.INFO):
        read = read_label_set(tmp_path / "set.pkl", tokenizer)
    assert [tokenizer.encode(name) for name in read] == [tokenizer.encode(name) for name in names]
    assert "1 classes have several names" in caplog.text and "other tokens" not in caplog.text
    (tmp_path / "set.txt").write_text("\r\n".join(names) + "\r\n\r\n", encoding="utf-8-sig")
    assert read_label_set(tmp_path / "set.txt", tokenizer) == names


def test_bad_label_sets_are_refused(tokenizer, tmp_path):
    for content, message in [
        (pickle.dumps({"data": [Touches(tmp_path / "ran")]}), "not safe"),
        (pickle.dumps({"data": [NestsTouches(tmp_path / "ran")]}), "cannot be read"),
        (pickle.dumps({"data": [torch.tensor([50000])]}), "entry 0"),
        (pickle.dumps([1]), "no `data`"),
        (b"cat\n\ndog\n", "line 2"),
        (b"", "empty"),
    ]:
        (tmp_path / "set").write_bytes(content)
        with pytest.raises(InputError, match=message):
            read_label_set(tmp_path / "set", tokenizer)
    assert not (tmp_path / "ran").exists()
