"""Llama-style language models, such as SmolLM2: RMSNorm, rotary positions, grouped keys and values, and SwiGLU."""

from typing import Any

import torch

from uniperceiver.families.conversion import Checkpoint
from uniperceiver.families.source import Weights, activation, refuse
from uniperceiver.model import TextConfig, TowerConfig

PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "mlp.up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down": ("mlp.down_proj",),
}
"""The layers that each of our projections packs, in order."""


def text_config(name: str, theirs: Any, *, tied: bool) -> TextConfig:
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    rotary = LlamaRotaryEmbedding(theirs)
    unusual = rotary.rope_type not in ("default", "linear", "llama3")
    refuse(name, {f"its rotary positions are of the type {rotary.rope_type}": unusual})
    tower = TowerConfig(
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
    return TextConfig(
        vocab_size=theirs.vocab_size,
        max_length=theirs.max_position_embeddings,
        causal=True,
        tower=tower,
        lead_tokens=0,
        embed_norm=False,
        pool="mean",
        untied=not tied,
    )


def weights(stored: Checkpoint, config: TextConfig, depth: int) -> Weights:
    assert config.tower is not None
    result = {"embeddings.words": stored["embed_tokens.weight"], "head.norm.weight": stored["norm.weight"]}
    if config.untied:
        result["output_words"] = stored["lm_head.weight"]
    for index in range(depth):
        ours, theirs = f"blocks.{index}", f"layers.{index}"
        result[f"{ours}.norm1.weight"] = stored[f"{theirs}.input_layernorm.weight"]
        result[f"{ours}.norm2.weight"] = stored[f"{theirs}.post_attention_layernorm.weight"]
        for part, names in PROJECTIONS.items():
            layers = [stored.layer(f"{ours}.{part}", f"{theirs}.{name}", bias=False) for name in names]
            kept = [key for key in layers[0] if config.tower.bias or key.endswith(".weight")]
            result |= {key: torch.cat([layer[key] for layer in layers]) for key in kept}
    return result
