"""Llama-style language models, such as SmolLM2: RMSNorm, rotary positions, grouped keys and values, and SwiGLU."""

from dataclasses import replace
from typing import Any

from uniperceiver.families import preprocessing
from uniperceiver.families.family import Family, TextTower, activation, refuse, sizes
from uniperceiver.families.weights import Checkpoint, Names, Weights
from uniperceiver.hub import Repository
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import TowerConfig

_BLOCK: dict[str, str | tuple[str, ...]] = {
    "norm1.weight": "input_layernorm.weight",
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": "self_attn.o_proj",
    "norm2.weight": "post_attention_layernorm.weight",
    "mlp.up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down": "mlp.down_proj",
}


def names(prefix: str) -> Names:
    ends = {"embeddings.words": f"{prefix}embed_tokens.weight", "head.norm.weight": f"{prefix}norm.weight"}
    return Names(prefix, "layers", _BLOCK, ends, unbiased=("",))


def tower(
    repository: Repository, theirs: Any, names: Names, tokenizer: TextTokenizer | None, *, tied: bool
) -> TextTower:
    """The Llama with the config `theirs`, which may be part of a larger model."""
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    name, rotary = repository.name, LlamaRotaryEmbedding(theirs)
    unusual = rotary.rope_type not in ("default", "linear", "llama3")
    refuse(name, {f"its rotary positions are of the type {rotary.rope_type}": unusual})
    block = TowerConfig(
        mlp_ratio=theirs.intermediate_size / theirs.hidden_size,
        activation=activation(name, theirs.hidden_act),
        norm_eps=theirs.rms_norm_eps,
        projection=False,
        gated_mlp=True,
        kv_heads=theirs.num_key_value_heads,
        head_width=theirs.head_dim,
        norm="rms",
        bias=theirs.attention_bias or theirs.mlp_bias,
        rotary=tuple(rotary.inv_freq.tolist()),
    )

    def read() -> Weights:
        stored = Checkpoint.of(repository, names.prefix)
        weights = stored.take(names, theirs.num_hidden_layers)
        weights = {key: value for key, value in weights.items() if block.bias or not key.endswith(".bias")}
        return weights | stored.output_words(weights["embeddings.words"], tied=tied)

    config = replace(preprocessing.text_config(theirs, block), pool="mean")
    return TextTower(*sizes(name, theirs), read, config, tokenizer)


def text_tower(repository: Repository) -> TextTower:
    theirs, tokenizer = repository.config(), preprocessing.tokenizer(repository)
    return tower(repository, theirs, names("model."), tokenizer, tied=theirs.tie_word_embeddings)


TYPES = {"llama": Family(text=text_tower)}
