"""What each of our parameters is called in the original's three layouts."""

import re
from typing import Literal

from uniperceiver.model import ModelConfig

Layout = Literal["dense", "moe", "deepspeed"]

# These take the names that our own tasks look for, so that our configs can tune a converted model.
_TEMPERATURES = {"img_cls": "classification", "retrieve": "retrieval", "text_mlm": "masked_words"}

TEXT_TYPE = "token_embed.embeddings_token_type.weight"
VISUAL_TYPE = "video_embed.embeddings_type.weight"

# Without experts, with them, and raw from DeepSpeed. A part that ends in a separator is followed by weight or bias.
_LAYER_PARTS = {
    "qkv.": ("self_attn.in_proj_", "self_attn.qkv_proj.", "attention.self.qkv_proj."),
    "out.": ("self_attn.out_proj.", "self_attn.dense.", "attention.output.dense."),
    "mlp.up.": ("linear1.", "linear1.", "ffn.dense."),
    "mlp.down.": ("linear2.", "linear2.", "ffn.dense2."),
    "norm1.": ("norm1.", "norm1.", "LayerNormModules.0."),
    "norm2.": ("norm2.", "norm2.", "LayerNormModules.1."),
    "scale1": ("gamma_1", "gamma_1", "attention_output.residual_scale"),
    "scale2": ("gamma_2", "gamma_2", "ffn_output.residual_scale"),
}
_GATE_OWNERS = {"attention": "qkv.", "mlp": "mlp.up.", "mlp_down": "mlp.down."}
_PREFIXES = {
    "encoder.embeddings.text.words": "token_embed.embeddings.weight",
    "encoder.embeddings.text.positions": "token_embed.embeddings_pos.position_embeddings.weight",
    "encoder.embeddings.text.norm.": "token_embed.embeddings_norm.",
    "encoder.embeddings.text.marker_prompt": "s_token_bias",
    "encoder.embeddings.image.patches.": "video_embed.embeddings.",
    "encoder.embeddings.image.spatial": "video_embed.embeddings_st_pos.spatial_pos_embed.weight",
    "encoder.embeddings.image.temporal": "video_embed.embeddings_st_pos.temporal_pos_embed.weight",
    "encoder.embeddings.image.norm.": "video_embed.embeddings_norm.",
    "encoder.embeddings.label_prompt": "prompt_embed.target_embedding",
    "encoder.embeddings.target_prompt": "prompt_embed.target_embedding.weight",
    "encoder.heads.shared.norm.": "loss_prepare.ln_post.",
    "encoder.heads.shared.projection.": "loss_prepare.proj.",
    "fc_prompt.": "fc_prompt.",
    "similarity_prompt": "similarity_weight",
}


def temperature_name(key: str) -> str:
    """Our name for a temperature such as `logit_scale_img_cls`."""
    name = key.rpartition("logit_scale_")[2]
    return _TEMPERATURES.get(name, name)


def original_name(name: str, config: ModelConfig, layout: Layout = "moe") -> str | None:
    """The key of our parameter `name` in an original checkpoint, or None if that has no such parameter."""
    head = "predictor." if layout == "deepspeed" else "loss_prepare."
    if name.startswith("logit_scales."):
        ours = name.removeprefix("logit_scales.")
        return f"{head}logit_scale_{next((theirs for theirs, each in _TEMPERATURES.items() if each == ours), ours)}"
    for prefix, replacement in _PREFIXES.items():
        if name.startswith(prefix):
            return replacement.replace("loss_prepare.", head) + name.removeprefix(prefix)
    if found := re.fullmatch(r"encoder\.blocks\.(\d+)\.prompts\.(input|target)", name):
        table = "embedding" if found[2] == "input" else "target_embedding"
        return f"{_layer(found[1], layout)}deep_prompt_embedding.{table}.weight"
    if found := re.fullmatch(r"encoder\.gates\.(\d+)\.(\w+)\.(\w+)\.(weight|bias)", name):
        layer, gate, module, kind = found.groups()
        norm = f"tag_transform.{2 if config.experts.gate_activation else 1}"
        modules = {"embed": "tag_transform.0", "norm": norm, "score": "wg"}
        return f"{_mixture(layer, _GATE_OWNERS[gate], layout)}gate.{modules[module]}.{kind}"
    if found := re.fullmatch(r"encoder\.blocks\.(\d+)\.towers\.shared\.(.+?)(?:experts\.(\d+)\.)?(weight|bias|)", name):
        layer, part, expert, kind = found.groups()
        if expert is None:
            return _part(layer, part, layout) + kind
        return f"{_mixture(layer, part, layout)}experts.deepspeed_experts.{expert}.{kind}"
    return None


def idle_gates(config: ModelConfig, layout: Layout) -> tuple[str, ...]:
    """The key prefixes of the gates that are stored though their projection follows another's decision."""
    experts = config.experts
    parts = ["out."] * experts.attention + ["mlp.down."] * (experts.mlp and experts.share_mlp_decision)
    layers = filter(config.has_experts, range(config.depth))
    return tuple(f"{_mixture(str(layer), part, layout)}gate." for layer in layers for part in parts)


def _layer(layer: str, layout: Layout) -> str:
    return f"{'encoder' if layout == 'deepspeed' else 'fused_encoder'}.layers.{layer}."


def _part(layer: str, part: str, layout: Layout) -> str:
    return _layer(layer, layout) + _LAYER_PARTS[part][("dense", "moe", "deepspeed").index(layout)]


def _mixture(layer: str, part: str, layout: Layout) -> str:
    """The prefix of a projection that has experts. The dense layout has none, so it borrows the other's name."""
    return _part(layer, part, layout) + "deepspeed_moe." if layout == "deepspeed" else _part(layer, part, "moe")
