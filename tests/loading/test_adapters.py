"""PEFT LoRA adapters as models and as starts for training, against PEFT itself."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from outside_models import chat_inputs, cosines
from PIL import Image
from run.test_adapt import adapt
from safetensors.torch import load_file, save_file
from tiny import log_likelihoods
from torch.testing import assert_close

from uniperceiver import InputError, Predictor, export_task
from uniperceiver.loading.locating import find_folder

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), dtype=np.uint8))
TEXTS = ["a red wall", "blue"]
VARIANTS = {
    "some_layers": {"target_modules": r"model\.text_model\.layers\.[12]\.self_attn\.[qv]_proj"},
    "both_towers": {"target_modules": ["k_proj", "up_proj", "down_proj", "fc2"], "use_rslora": True},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "gate_proj", "o_proj"],
        "rank_pattern": {"v_proj": 5, r"layers\.0\.mlp\.gate_proj": 1},
        "alpha_pattern": {"o_proj": 1, r"1\.self_attn\.v_proj": 9},
    },
    "all_linear": {"target_modules": "all-linear"},
}


def source(folder):
    is_chat = "chat_template.jinja" in (path.name for path in folder.iterdir())
    return (hf.AutoModelForImageTextToText if is_chat else hf.AutoModel).from_pretrained(folder)


def save_adapter(base, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 4, "init_lora_weights": False} | settings)
    model = peft.get_peft_model(source(base), config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def their_logits(model, base):
    inputs = chat_inputs(hf.Idefics3Processor.from_pretrained(base, backend="pil"), [IMAGE], "what?")
    return model(**inputs).logits[0, -1].log_softmax(0)[20:60].log_softmax(0)


@torch.no_grad()
def our_logits(model, task=None):
    ours = Predictor.from_pretrained(model)
    pixels, prompt = ours.processor(images=IMAGE)["pixel_values"], ours.processor.tokenizer.encode("what?")
    card = ours.model.config.card("vqa", name=task)
    return log_likelihoods(ours.model, pixels, [[i] for i in range(20, 60)], card, [prompt])[0].log_softmax(0)


def our_cosines(model, **options):
    return torch.tensor([list(Predictor.from_pretrained(model).match(IMAGE, TEXTS, **options)[0].values())])


def close(ours, theirs):
    assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_adapter_to_a_chat_model_gives_the_logits_of_peft(outside, tmp_path, variant):
    base = outside["idefics3"]
    expected, untouched = their_logits(save_adapter(base, tmp_path, **VARIANTS[variant]), base), our_logits(base)
    assert (expected - untouched).abs().max() > 0.01
    close(our_logits(tmp_path), expected)
    if variant != "all_linear":
        assert our_logits(tmp_path, "base").equal(untouched)
        return
    with pytest.raises(InputError, match="no task called 'base'"):  # Its connector is merged.
        our_logits(tmp_path, "base")


@pytest.mark.parametrize(("family", "targets"), [("clip", "all-linear"), ("siglip", ["q_proj", "fc1", "fc2"])])
def test_an_adapter_to_a_contrastive_model_gives_the_cosines_of_peft(outside, tmp_path, family, targets):
    model = save_adapter(outside[family], tmp_path, target_modules=targets)
    close(our_cosines(tmp_path), cosines(model, outside[family], [IMAGE], TEXTS))


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"bias": "all"}, {"init_lora_weights": "pissa"}]
    + [{"peft_type": "IA3"}, {"a_later_variant": True}, {"base_model_name_or_path": "/no/such/folder"}],
    ids=str,
)
def test_what_is_not_plain_lora_is_refused_by_name(outside, tmp_path, settings):
    plain = {"peft_type": "LORA", "base_model_name_or_path": str(outside["clip"])}
    (tmp_path / "adapter_config.json").write_text(json.dumps(plain | settings))
    with pytest.raises(InputError, match=next(iter(settings))):
        find_folder(tmp_path)


def test_weights_that_do_not_fit_are_named(outside, tmp_path):
    save_adapter(outside["clip"], tmp_path, target_modules=["q_proj"])
    file, layer = tmp_path / "adapter_model.safetensors", "base_model.model.text_model.encoder.layers"
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    for change, message in (
        ({f"{layer}.0.self_attn.q_proj.lora_A.weight": torch.zeros(3, 5)}, "does not fit.*0.self_attn.q_proj"),
        ({f"{layer}.9.mlp.fc1.lora_{x}.weight": torch.zeros(3, 3) for x in "AB"}, "changes.*9.mlp.fc1"),
        ({"base_model.model.text_model.embeddings.lora_embedding_A": torch.zeros(3, 3)}, "lora_embedding_A"),
    ):
        save_file(tensors | change, file)
        with pytest.raises(InputError, match=message):
            find_folder(tmp_path)


@pytest.mark.parametrize(("variant", "name"), [("patterns", None), ("all_linear", "mine")])
def test_training_starts_as_the_adapter_and_its_result_stands_alone(
    outside, data, tmp_path, monkeypatch, variant, name
):
    base, adapter, keys = outside["idefics3"], tmp_path / "adapter", f"NAME {name}" if name else ""
    start = their_logits(save_adapter(base, adapter, **VARIANTS[variant]), base)
    close(our_logits(adapt("answers", adapter, data, tmp_path / "still", f"{keys} SOLVER.MAX_ITER 0"), name), start)
    result = adapt("answers", adapter, data, tmp_path / "run", keys)
    for folder in (find_folder(adapter), find_folder(base), adapter):
        shutil.rmtree(folder)
    trained = our_logits(result, name)
    assert not trained.allclose(start, atol=1e-3)
    export_task(result, tmp_path / "out", task=name or "vqa", format="peft")
    monkeypatch.chdir(tmp_path / "out")  # PEFT reads the path of a local base from here.
    close(their_logits(peft.AutoPeftModel.from_pretrained(tmp_path / "out"), base), trained)
    close(our_logits(tmp_path / "out"), trained)


def test_our_own_export_keeps_its_classes_and_moves_with_its_base(outside, data, tmp_path):
    here, photo = tmp_path / "here", data / "classes/red/7.png"
    shutil.copytree(outside["clip"], here / "clip")
    result = adapt("classes", here / "clip", data, tmp_path / "run")
    export_task(result, here / "adapter", format="peft")
    expected = Predictor.from_pretrained(result).classify(photo)[0]
    here.rename(tmp_path / "there")
    assert Predictor.from_pretrained(tmp_path / "there/adapter").classify(photo)[0] == pytest.approx(expected, abs=1e-5)
