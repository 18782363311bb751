"""Towers against small random instances of the real transformers and timm classes."""

import json
import logging
from dataclasses import replace

import pytest
import timm
import torch
import transformers as hf
from mock_hub import mock_hub
from safetensors.torch import load_file, save_file
from tiny import hidden_states
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from uniperceiver import UniPerceiver
from uniperceiver.checkpoint.towers import from_towers
from uniperceiver.errors import InputError
from uniperceiver.families.table import load_towers
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import captions
from uniperceiver.segments import Route, Segment

IMAGE = Route.of("retrieval", "image", reads=("image",))
TEXT = Route.of("retrieval", "text", reads=("image",), target=True)
SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
VISION = {**SHAPE, "image_size": 32, "patch_size": 8}
WORDS = {**SHAPE, "vocab_size": 60, "max_position_embeddings": 12, "bos_token_id": 58, "eos_token_id": 59}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 60, "bos_token_id": 59, "eos_token_id": 59}
TEXTS = ["A dog runs.", "a cat"]


def shaken(source):
    """With no weight at 0 or 1, so that one in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in source.named_parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.3 + ("norm" in name or "ln_" in name))
    return source.eval().requires_grad_(False)


def save(folder, kind, **settings):
    source = shaken(kind(kind.config_class(**settings)))
    source.save_pretrained(folder)
    return source


def save_timm(folder, architecture="vit_tiny_patch16_224", **settings):
    settings = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2, **settings}
    source = shaken(timm.create_model(architecture, num_classes=3, **settings))
    data = {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "crop_pct": 0.8}
    data |= {"interpolation": "bilinear", "first_conv": "patch_embed.proj", "classifier": "head", "num_classes": 3}
    folder.mkdir(exist_ok=True)
    described = {"architecture": architecture, "num_classes": 3, "model_args": settings, "pretrained_cfg": data}
    (folder / "config.json").write_text(json.dumps(described))
    save_file(source.state_dict(), folder / "model.safetensors")
    return source


def save_clip_tokenizer(folder):
    letters = [*"abcdefghijklmnopqrstuvwxyz.,!"]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_word_tokenizer(folder, **special):
    tokens = ["<pad>", "</s>", "<unk>", "<mask>", "A", "a", "dog", "cat", "runs", "."]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **special)
    tokenizer.save_pretrained(folder)
    return tokenizer


def build(**sources):
    start = load_towers(**{key: value if key == "image_size" else str(value) for key, value in sources.items()})
    return UniPerceiver(start.config, start.weights).eval().requires_grad_(False)


def pixels(size):
    return torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(1))


def ids():
    """Two texts that end in token 59, the second followed by padding."""
    tokens = torch.randint(3, 58, (2, 7), generator=torch.Generator().manual_seed(2))
    tokens[0, 6] = tokens[1, 3] = 59
    return tokens, torch.arange(7) < torch.tensor([[7], [4]])


def states(model, segment):
    return model.encoder.head(segment.modality).norm(hidden_states(model, [segment])[-1])


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [32, 16, 52])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViTModel", {"qkv_bias": False, "hidden_act": "relu", "layer_norm_eps": 0.1}),
        ("ViTForImageClassification", {}),
        ("Dinov2Model", {"mlp_ratio": 3}),
        ("Dinov2ForImageClassification", {}),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 3}),
        ("CLIPVisionModel", {}),
        ("CLIPVisionModelWithProjection", {"projection_dim": 10}),
        ("SiglipVisionModel", {}),
        ("SiglipVisionModel", {"vision_use_head": False}),
    ],
)
def test_an_image_tower_equals_its_transformers_source(tmp_path, kind, settings, size):
    source = save(tmp_path, getattr(hf, kind), **VISION, **settings)
    model, image = build(image=tmp_path, image_size=size), Segment(pixels(size), IMAGE)
    options = {} if "Dinov2" in kind else {"interpolate_pos_encoding": True}
    tower = source.vision_model if "Projection" in kind else source.base_model
    theirs = tower(image.data, **options)
    hidden = tower.post_layernorm(theirs.last_hidden_state) if "CLIP" in kind else theirs.last_hidden_state
    close(states(model, image), hidden)
    pooled = hidden[:, 0] if "ViT" in kind else theirs.pooler_output
    close(model.encode([image], project=False), hidden.mean(dim=1) if pooled is None else pooled)
    if "Projection" in kind:
        close(model.encode([image]), source(image.data, **options).image_embeds)


@pytest.mark.parametrize("size", [32, 24])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"global_pool": "avg"},
        {"global_pool": "avg", "fc_norm": False, "class_token": False},
        {"global_pool": "map", "class_token": False, "act_layer": "gelu_tanh", "mlp_ratio": 2.7},
        {"pre_norm": True, "act_layer": "quick_gelu", "qkv_bias": False, "proj_bias": False},
        {"no_embed_class": True, "reg_tokens": 2, "init_values": 1e-5},
        {"reg_tokens": 2, "global_pool": "avg"},
        {"pos_embed": "none", "fc_norm": True},
    ],
    ids=str,
)
def test_an_image_tower_equals_its_timm_source(tmp_path, settings, size):
    source = save_timm(tmp_path, **settings)
    source.set_input_size((size, size))
    model, image = build(image=tmp_path, image_size=size), Segment(pixels(size), IMAGE)
    hidden = source.forward_features(image.data)
    close(states(model, image), source.fc_norm(hidden))
    close(model.encode([image], project=False), source.forward_head(hidden, pre_logits=True))


@pytest.mark.parametrize(("kind", "tied"), [("GPT2Model", True), ("GPT2LMHeadModel", True), ("GPT2LMHeadModel", False)])
def test_gpt2_keeps_its_states_and_its_logits(tmp_path, kind, tied):
    source = save(tmp_path, getattr(hf, kind), **GPT2, n_inner=20, tie_word_embeddings=tied)
    model, (tokens, real) = build(text=tmp_path), ids()
    text, hidden = Segment(tokens, TEXT, real=real), source.base_model(tokens).last_hidden_state
    close(states(model, text)[real], hidden[real])
    close(model.encode([text], project=False), hidden[[0, 1], [6, 3]])
    words, _ = captions.teacher_forced(model.config, "caption", [[tokens[0].tolist()]])
    hidden = source.base_model(torch.tensor([[59, *tokens[0, :-1]]])).last_hidden_state[0]
    table = source.base_model.wte.weight if tied else source.lm_head.weight
    close(model.word_logits(words, model.config.card("caption")), hidden @ table.T)


@pytest.mark.parametrize("kind", ["CLIPTextModel", "CLIPTextModelWithProjection", "SiglipTextModel"])
def test_a_contrastive_text_tower_equals_its_source(tmp_path, kind):
    source = save(tmp_path, getattr(hf, kind), **WORDS, projection_dim=10)
    model, (tokens, real) = build(text=tmp_path), ids()
    real = real if "CLIP" in kind else torch.ones_like(real)
    text, theirs = Segment(tokens, TEXT, real=real), source(tokens)
    close(states(model, text)[real], theirs.last_hidden_state[real])
    pooled = theirs.text_embeds if "Projection" in kind else theirs.pooler_output
    close(model.encode([text], project=kind != "CLIPTextModel"), pooled)


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_a_whole_contrastive_model_keeps_its_similarities_through_saving(tmp_path, family):
    folder, kind = tmp_path / "source", hf.CLIPModel if family == "clip" else hf.SiglipModel
    source = save(folder, kind, vision_config=VISION, text_config={**WORDS, "num_hidden_layers": 1}, projection_dim=10)
    source.logit_scale.fill_(4.8)  # Above the usual limit, as SigLIP's is.
    source.save_pretrained(folder)
    if family == "clip":
        tokens = save_clip_tokenizer(folder)(TEXTS, padding=True, return_tensors="pt").input_ids
    else:
        tokenizer = save_word_tokenizer(folder, pad_token="</s>")
        tokens = tokenizer(
            [text.lower() for text in TEXTS], padding="max_length", max_length=12, return_tensors="pt"
        ).input_ids
    for part in from_towers(image=str(folder), text=f"{folder}/"):
        part.save_pretrained(tmp_path / "ours")
    model = UniPerceiver.from_pretrained(tmp_path / "ours")
    processor = UniPerceiverProcessor.from_pretrained(tmp_path / "ours")

    theirs, given = source(input_ids=tokens, pixel_values=pixels(32)), processor(text=TEXTS)
    images, texts = model.get_image_features(pixels(32)), model.get_text_features(**given)
    close(images @ texts.T, theirs.image_embeds @ theirs.text_embeds.T)
    for temperature in ("retrieval", "classification"):
        logits = model.similarity(images, texts, temperature) + getattr(source, "logit_bias", 0)
        torch.testing.assert_close(logits, theirs.logits_per_image, atol=1e-3, rtol=0)
    assert processor.batch_decode(given["input_ids"])[1] == "a cat"


@pytest.mark.parametrize(("image_depth", "text_depth"), [(3, 1), (1, 3)])
def test_the_shallower_tower_enters_later(tmp_path, image_depth, text_depth):
    vit = save(tmp_path / "vit", hf.ViTModel, **{**VISION, "num_hidden_layers": image_depth})
    gpt2 = save(tmp_path / "gpt2", hf.GPT2Model, **{**GPT2, "n_layer": text_depth})
    model, (tokens, _) = build(image=tmp_path / "vit", text=tmp_path / "gpt2"), ids()
    assert (model.config.image.first_layer, model.config.text.first_layer) == (3 - image_depth, 3 - text_depth)
    close(states(model, Segment(pixels(32), IMAGE)), vit(pixels(32)).last_hidden_state)
    close(states(model, Segment(tokens, TEXT)), gpt2(tokens).last_hidden_state)
    assert model.generate(pixels(32), max_new_tokens=4).equal(
        model.generate(pixels(32), max_new_tokens=4, use_cache=False)
    )


def test_only_what_the_sources_lack_is_new(tmp_path):
    save(tmp_path / "image", hf.SiglipVisionModel, **VISION)
    save(tmp_path / "text", hf.GPT2Model, **GPT2)
    start = load_towers(image=str(tmp_path / "image"), text=str(tmp_path / "text"))
    new = {name for name in UniPerceiver(start.config).state_dict() if name not in start.weights}
    assert {name for name in new if ".projection." not in name and "logit_scales" not in name} == {
        "encoder.embeddings.image.temporal"
    }
    assert len(new) == 1 + 4 + 3 and start.tokenizer is None


def test_projections_of_two_widths_keep_the_images(tmp_path, caplog):
    source = save(tmp_path / "image", hf.CLIPVisionModelWithProjection, **VISION, projection_dim=10)
    save(tmp_path / "text", hf.SiglipTextModel, **WORDS)
    model = build(image=tmp_path / "image", text=tmp_path / "text")
    close(model.encode([Segment(pixels(32), IMAGE)]), source(pixels(32)).image_embeds)
    assert model.get_text_features(ids()[0]).shape == (2, 10) and "new projection" in caplog.text


@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM", "RobertaForMaskedLM", "DistilBertForMaskedLM"])
def test_a_bert_like_model_gives_its_word_table(tmp_path, kind, caplog):
    save(tmp_path / "image", hf.Dinov2Model, **VISION)
    shape = {**SHAPE, "num_attention_heads": 4, "num_hidden_layers": 3}
    source = save(tmp_path / "text", getattr(hf, kind), **shape, vocab_size=60)
    save_word_tokenizer(tmp_path / "text", mask_token="<mask>")
    with caplog.at_level(logging.WARNING):
        model, processor = from_towers(image=str(tmp_path / "image"), text=str(tmp_path / "text"))
    config = model.config
    assert model.encoder.embeddings.text.words.equal(source.get_input_embeddings().weight)
    assert (config.text.tower, config.depth, config.heads) == (None, 2, 2)
    assert (config.text.end_id, config.text.marker_id) == (1, 3)
    assert processor(text="a cat")["input_ids"].tolist() == [[5, 7, 1]] and "only its word table" in caplog.text


def test_with_no_text_source_the_tokenizer_reads_bytes_and_the_seed_draws_the_rest(tmp_path):
    save_timm(tmp_path)
    model, processor = from_towers(image=str(tmp_path), seed=1)
    assert not model.training and model.config.text.vocab_size == len(processor.tokenizer) == 259
    assert processor.batch_decode(processor(text="café")["input_ids"]) == ["café"]
    assert processor.image_format == ImageFormat(32, (0.1, 0.2, 0.3), (0.4, 0.5, 0.6), "crop", "bilinear", 0.8)
    words = [from_towers(image=str(tmp_path), seed=seed)[0].encoder.embeddings.text.words for seed in (1, 2)]
    assert [each.equal(model.encoder.embeddings.text.words) for each in words] == [True, False]


HALF = ImageFormat(32, (0.5,) * 3, (0.5,) * 3, "squash", "bilinear")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (None, HALF),
        ({"size": 24}, replace(HALF, size=24)),
        ({"size": {"height": 16, "width": 16}, "resample": 3}, replace(HALF, size=16, interpolation="bicubic")),
        ({"size": {"shortest_edge": 40}, "do_center_crop": True, "crop_size": 32},
         replace(HALF, resize="crop", crop=0.8)),
        ({"do_normalize": False}, replace(HALF, mean=(0.0,) * 3, std=(1.0,) * 3)),
        ({"do_rescale": False, "image_mean": 127.5, "image_std": [51, 51, 51]}, replace(HALF, std=(0.2,) * 3)),
    ],
)  # fmt: skip
def test_the_image_format_follows_the_processor_settings(tmp_path, settings, expected):
    save(tmp_path, hf.ViTModel, **VISION)
    if settings is not None:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    start = load_towers(image=str(tmp_path))
    expected = replace(expected, crop_rounding="down") if settings else expected  # As transformers crops.
    assert (start.image_format, start.config.image.size) == (expected, expected.size)


@pytest.mark.parametrize("layout", ["shards", "bin", "half", "module_names"])
def test_other_layouts_of_the_weights(tmp_path, layout):
    source = save(tmp_path, hf.ViTModel, **VISION)
    tensors = load_file(tmp_path / "model.safetensors")
    if layout == "bin":
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    elif layout == "shards":
        source.save_pretrained(tmp_path, max_shard_size="8KB")
    else:
        (source.half() if layout == "half" else source).save_pretrained(tmp_path, save_original_format=False)
    if layout in ("bin", "shards"):
        (tmp_path / "model.safetensors").unlink(missing_ok=True)
    close(states(build(image=tmp_path), Segment(pixels(32), IMAGE)), source.float()(pixels(32)).last_hidden_state)


@pytest.mark.parametrize(
    ("image", "text", "reason"),
    [
        ({}, {"n_embd": 32}, "width 16 and the text side 32"),
        ({}, {"n_head": 4}, "2 heads and the text side 4"),
        ({}, {"model_type": "bert", "hidden_size": 32}, "width 16 and the text side 32"),
        ({"model_type": "dinov2", "use_swiglu_ffn": True}, {}, "SwiGLU"),
        ({"model_type": "dinov3_vit"}, {}, "rotary"),
        ({"model_type": "gpt2"}, {}, "cannot be the image tower"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, {}, "These types can: vit"),
        ({"hidden_act": "mish"}, {}, "activation is mish"),
        ({"num_channels": 1}, {}, "1 channels"),
        ({"patch_size": [8, 4]}, {}, "not square"),
        ({"hidden_size": "wide"}, {}, "not valid"),
        ({}, {"model_type": "openai-gpt"}, "post-norm"),
        ({}, {"scale_attn_by_inverse_layer_idx": True}, "attention scores"),
        ({}, {}, "has no model.safetensors"),
    ],
)
def test_unfit_sources_are_refused_from_their_configs_alone(tmp_path, image, text, reason):
    configs = {"image": {"model_type": "vit", **VISION, **image}, "text": {"model_type": "gpt2", **GPT2, **text}}
    for side, config in configs.items():
        (tmp_path / side).mkdir()
        (tmp_path / side / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=reason):
        build(image=tmp_path / "image", text=tmp_path / "text")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"qk_norm": True}, "qk-norm"),
        ({"scale_mlp_norm": True}, "mlp.norm"),
        ({"norm_layer": "rmsnorm"}, "not LayerNorm"),
        ({"global_pool": "max"}, "pools by max"),
        ({"global_pool": "map"}, "class and register tokens"),
        ({"global_pool": "avg", "pool_include_prefix": True}, "class and register tokens"),
        ({"final_norm": False}, "no final norm"),
        ({"architecture": "vit_base_patch16_rpn_224"}, "post-norm"),
        ({"architecture": "vit_giant_patch14_dinov2", "mlp_ratio": 4}, "SwiGLU"),
        ({"architecture": "deit_tiny_distilled_patch16_224"}, "not a plain VisionTransformer"),
    ],
    ids=str,
)
def test_unfit_timm_models_are_refused(tmp_path, settings, reason):
    save_timm(tmp_path, **settings)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match=reason):
        build(image=tmp_path)


@pytest.mark.parametrize(("name", "reason"), [("eva02_tiny_patch14_224", "rotary"), ("resnet18.a1_in1k", "a ResNet")])
def test_a_bare_timm_name_is_judged_without_a_download(name, reason):
    with pytest.raises(InputError, match=reason):
        load_towers(image=name)


def test_a_timm_model_is_read_at_its_revision(tmp_path, monkeypatch):
    source = save_timm(tmp_path / "source")
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.models["a/vit"] = {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()}
        model = build(image="a/vit@v1")
    assert [path.name for path in (tmp_path / "cache/models--a--vit/refs").iterdir()] == ["v1"]
    close(states(model, Segment(pixels(32), IMAGE)), source.forward_features(pixels(32)))


def test_damaged_and_missing_files_are_named(tmp_path):
    def refused(reason, **sources):
        with pytest.raises(InputError, match=reason):
            from_towers(**sources)

    folder, weights = str(tmp_path), tmp_path / "model.safetensors"
    refused("Name a source")
    refused("does not exist", image=f"{folder}/absent")
    refused("has no config.json", image=folder)
    save(tmp_path, hf.GPT2Model, **GPT2)
    refused("no tokenizer files", text=folder)
    save(tmp_path, hf.ViTModel, **VISION)
    refused("is a file", image=str(weights))
    refused("below the patch size", image=folder, image_size=4)
    save_file({name: x.clone() for name, x in load_file(weights).items() if name != "layernorm.bias"}, weights)
    refused("lack layernorm.bias", image=folder)
    weights.write_bytes(weights.read_bytes()[:100])
    refused("model.safetensors is damaged", image=folder)
    weights.unlink()
    torch.save({"layernorm.weight": HALF}, tmp_path / "pytorch_model.bin")
    refused("not safe to load", image=folder)
    (tmp_path / "config.json").write_text("{")
    refused("config.json is damaged", image=folder)
