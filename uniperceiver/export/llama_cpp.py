"""One task of an Idefics3 or SmolVLM model as GGUF files for llama.cpp, with a Modelfile for Ollama."""

import json
import math
import re
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.families import idefics3
from uniperceiver.families.weights import Weights
from uniperceiver.hub import Repository
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.template import render
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading.adapters import Updates
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import TaskCard

MODEL, PROJECTOR = "model.gguf", "mmproj.gguf"
_PRE_TOKENIZERS = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}
_MARKERS = ("\n", "\n\n", "<fake_token_around_image>", "<global-img>")
"""llama.cpp puts these around tiles, and looks each up as one token."""

# Both programs put a marker for each picture into a message's text. The source's template would take such a message
# for one that starts with words, and add a space that training never saw.
_JINJA = (
    "{{ START }}{% for message in messages %}{% set text = message.content %}"
    "{{ message.role | capitalize }}:{{ '' if text.startswith('<__media') else ' ' }}{{ text }}"
    "{% if message.role == 'user' %}"
    "{{ ALONE if text.startswith('<__media') and text.endswith('__>') else AFTER }}{% endif %}"
    "{{ END }}{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
_GO = (
    "{{ START }}{{ range .Messages }}"
    '{{ if eq .Role "user" }}User{{ else if eq .Role "system" }}System{{ else }}Assistant{{ end }}:'
    '{{ if ne (printf "%.5s" .Content) "[img-" }} {{ end }}{{ .Content }}{{ if eq .Role "user" }}'
    '{{ if eq (printf "%.5s%d" .Content (len .Content)) "[img-7" }}{{ ALONE }}{{ else }}{{ AFTER }}{{ end }}{{ end }}'
    "{{ END }}{{ end }}Assistant:"
)


def write_gguf(
    folder: Path, base: Repository, updates: Updates, card: TaskCard, processor: UniPerceiverProcessor, *, int8: bool
) -> None:
    """Matrices are stored as f16, or with `int8` as q8_0."""
    config, tensors = base.config(), base.tensors()
    for name, (a, b) in updates.items():
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].float().addmm(b, a)
    image = {name: tensors.pop(name) for name in list(tensors) if ".vision_model." in name or ".connector." in name}

    writer = gguf.GGUFWriter(folder / MODEL, "llama")
    _add_tokenizer(writer, processor.tokenizer, config.text_config.vocab_size)
    writer.add_chat_template(_template(_JINJA, card, processor.tokenizer))
    writer.add_sampling_temp(0.0)
    _finish(writer, card, _add_text_model(writer, config.text_config, tensors), int8)

    writer = gguf.GGUFWriter(folder / PROJECTOR, "clip")
    _finish(writer, card, _add_projector(writer, config, image, processor.image_format, card.resolution), int8)

    lines = [f"FROM ./{MODEL}", f"FROM ./{PROJECTOR}", f'TEMPLATE """{_template(_GO, card, processor.tokenizer)}"""']
    # Ollama's own defaults sample, and penalise the digits and keys that a document repeats.
    settings = {"temperature": 0, "repeat_penalty": 1, "num_predict": card.decoding.max_tokens}
    lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _add_text_model(writer: gguf.GGUFWriter, text: Any, tensors: Weights) -> Weights:
    """Returns the tensors as llama.cpp names and lays them out."""
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    _require(text.hidden_act == "silu", f"its language model's activation is {text.hidden_act}")
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_block_count(text.num_hidden_layers)
    writer.add_context_length(text.max_position_embeddings)
    writer.add_embedding_length(text.hidden_size)
    writer.add_feed_forward_length(text.intermediate_size)
    writer.add_head_count(text.num_attention_heads)
    writer.add_head_count_kv(text.num_key_value_heads)
    writer.add_key_length(text.head_dim)
    writer.add_value_length(text.head_dim)
    writer.add_rope_dimension_count(text.head_dim)
    writer.add_rope_freq_base(theta := text.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(text.rms_norm_eps)
    writer.add_vocab_size(text.vocab_size)
    plain = {name.replace("text_model.", ""): value for name, value in tensors.items()}
    renamed = _renamed(plain, gguf.MODEL_ARCH.LLAMA, text.num_hidden_layers)
    # llama.cpp rotates neighbouring values of a head, and transformers its two halves.
    for name in (name for name in renamed if ".attn_q." in name or ".attn_k." in name):
        renamed[name] = renamed[name].unflatten(0, (-1, 2, text.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if (rotary := LlamaRotaryEmbedding(text)).rope_type != "default":
        unscaled = theta ** -(torch.arange(0, text.head_dim, 2) / text.head_dim)
        renamed["rope_freqs.weight"] = unscaled / rotary.inv_freq
    return renamed


def _add_projector(writer: gguf.GGUFWriter, config: Any, tensors: Weights, format: ImageFormat, long: int) -> Weights:
    vision = config.vision_config
    _require(vision.hidden_act.startswith("gelu"), f"its image tower's activation is {vision.hidden_act}")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config.text_config.hidden_size)
    writer.add_vision_projector_scale_factor(config.scale_factor)
    writer.add_vision_image_size(format.size)
    writer.add_vision_preproc_image_size(math.ceil(long / format.size) * format.size)
    writer.add_vision_image_mean(format.mean)
    writer.add_vision_image_std(format.std)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_block_count(vision.num_hidden_layers)
    writer.add_vision_head_count(vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_use_gelu(True)
    renamed = _renamed(tensors, gguf.MODEL_ARCH.MMPROJ, vision.num_hidden_layers)
    places = idefics3.position_ids(vision.image_size // vision.patch_size, format.size // vision.patch_size)
    return renamed | {"v.position_embd.weight": renamed["v.position_embd.weight"][places]}


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: TextTokenizer, size: int) -> None:
    described, added = json.loads(tokenizer.backend.to_str()), tokenizer.backend.get_added_tokens_decoder()
    first = described["pre_tokenizer"] or {"type": None}
    steps = tuple(each["type"] for each in first.get("pretokenizers", [first]))
    _require(steps in _PRE_TOKENIZERS and not described["normalizer"], "its tokenizer splits texts in another way")
    spellings = {tokenizer.backend.decode([index], skip_special_tokens=False) for index in range(len(tokenizer))}
    _require(spellings >= set(_MARKERS), f"its tokenizer lacks one of the tokens {_MARKERS}")
    kinds = [gguf.TokenType.NORMAL] * len(tokenizer) + [gguf.TokenType.UNUSED] * (size - len(tokenizer))
    for index, token in added.items():
        kinds[index] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[steps])
    writer.add_token_list([tokenizer.backend.id_to_token(index) or f"[PAD{index}]" for index in range(size)])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.format.start_id or 0)
    writer.add_eos_token_id(tokenizer.format.end_id)
    writer.add_add_bos_token(False)  # The template has it.


def _template(source: str, card: TaskCard, tokenizer: TextTokenizer) -> str:
    """A picture alone is followed by the task's prompt, and a question by its instruction."""
    assert tokenizer.format.chat is not None
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "PROMPT"}]}
    start, found, rest = render(tokenizer.format.chat, [question], prompt=True).partition("User:<image>PROMPT")
    _require(bool(found) and rest.endswith("Assistant:"), "its chat template is not that of SmolVLM")
    after = f"\n{card.prompt}" if card.kind == "vqa" and card.prompt else ""
    texts = {"START": start, "END": rest.removesuffix("Assistant:"), "ALONE": card.prompt, "AFTER": after}
    return re.sub("|".join(texts), lambda name: json.dumps(texts[name[0]], ensure_ascii=False), source)


def _renamed(tensors: Weights, architecture: gguf.MODEL_ARCH, depth: int) -> Weights:
    names = gguf.get_tensor_name_map(architecture, depth)
    renamed = {name: names.get_name(name, try_suffixes=(".weight", ".bias")) for name in tensors}
    return {str(new): tensors[name] for name, new in renamed.items() if new is not None}


def _finish(writer: gguf.GGUFWriter, card: TaskCard, tensors: Weights, int8: bool) -> None:
    writer.add_name(card.name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if int8 else gguf.LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, value in tensors.items():
        kind = _stored_type(name, value, int8)
        writer.add_tensor(name, gguf.quantize(value.float().contiguous().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _stored_type(name: str, value: Tensor, int8: bool) -> gguf.GGMLQuantizationType:
    kinds = gguf.GGMLQuantizationType
    if value.ndim != 2 or name == "v.position_embd.weight":
        return kinds.F32
    return kinds.Q8_0 if int8 and value.shape[1] % gguf.GGML_QUANT_SIZES[kinds.Q8_0][0] == 0 else kinds.F16


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise InputError(f"This model has no form in GGUF: {otherwise}. Export it with --format transformers.")
