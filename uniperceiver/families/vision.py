"""Image towers from transformers: ViT, DINOv2, CLIP and SigLIP."""

from dataclasses import replace

import torch

from uniperceiver.families import preprocessing
from uniperceiver.families.conversion import Checkpoint
from uniperceiver.families.repository import Repository
from uniperceiver.families.source import ImageSource, Weights, activation, refuse, side_of
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.layers.head import Pool
from uniperceiver.model import ImageConfig, TowerConfig

_FAMILIES = {
    "vit": "vit",
    "dinov2": "dinov2",
    "dinov2_with_registers": "dinov2",
    "clip": "clip",
    "clip_vision_model": "clip",
    "siglip": "siglip",
    "siglip_vision_model": "siglip",
}
_HALF = (0.5, 0.5, 0.5)
_USUAL_FORMATS = {
    "vit": ImageFormat(mean=_HALF, std=_HALF, resize="squash", interpolation="bilinear"),
    "dinov2": ImageFormat(crop=0.875, crop_rounding="down"),
    "clip": ImageFormat(
        mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711), crop_rounding="down"
    ),
    "siglip": ImageFormat(mean=_HALF, std=_HALF, resize="squash"),
}


def vision_source(repository: Repository, size: int | None) -> ImageSource:
    whole = repository.config("image", _FAMILIES)
    name, kind, theirs = repository.name, whole.model_type, getattr(whole, "vision_config", whole)
    family, width, depth = _FAMILIES[kind], theirs.hidden_size, theirs.num_hidden_layers
    refuse(
        name,
        {
            "its MLPs are gated (SwiGLU)": getattr(theirs, "use_swiglu_ffn", False),
            f"it reads {theirs.num_channels} channels, not 3": theirs.num_channels != 3,
        },
    )
    usual = _USUAL_FORMATS[family]
    if family != "dinov2":  # Its config gives the size of the position table, which is larger than its usual input.
        usual = replace(usual, size=side_of(name, "image size", theirs.image_size))
    format = preprocessing.image_format(repository, usual)
    format = format if size is None else replace(format, size=size)

    inner = int(width * theirs.mlp_ratio) if family == "dinov2" else theirs.intermediate_size
    pool: Pool = "lead"
    if family == "siglip":
        pool = "attention" if getattr(theirs, "vision_use_head", True) else "mean"
    registers = theirs.num_register_tokens if kind == "dinov2_with_registers" else 0
    config = ImageConfig(
        size=format.size,
        patch=side_of(name, "patch size", theirs.patch_size),
        tower=TowerConfig(
            mlp_ratio=inner / width,
            activation=activation(name, theirs.hidden_act),
            norm_eps=theirs.layer_norm_eps,
            layer_scale=float(theirs.layerscale_value or 1.0) if family == "dinov2" else 0.0,
        ),
        lead_tokens=0 if family == "siglip" else 1 + registers,
        embed_norm=family == "clip",
        pool=pool,
    )

    def read() -> Weights:
        stored = Checkpoint(name, repository.tensors(), kind if family in ("vit", "dinov2") else "vision_model")
        blocks = stored.blocks(depth, layer_scale=family == "dinov2", qkv_bias=getattr(theirs, "qkv_bias", True))
        grid = config.size // config.patch
        if family == "clip":
            return blocks | _clip(stored, grid)
        if family == "siglip":
            return blocks | siglip_ends(stored, grid) | (_attention_pool(stored, width) if pool == "attention" else {})
        return blocks | _vit(stored, grid, registers=registers > 0, antialias=kind == "dinov2_with_registers")

    return ImageSource(name, width, depth, theirs.num_attention_heads, read, config, format)


def _vit(stored: Checkpoint, grid: int, *, registers: bool, antialias: bool) -> Weights:
    # Our leads have no positions, so the class token's is added to it. Registers never had one.
    positions = stored["embeddings.position_embeddings"][0]
    lead = stored["embeddings.cls_token"][0] + positions[:1]
    return {
        "embeddings.lead": torch.cat([lead, stored["embeddings.register_tokens"][0]]) if registers else lead,
        "embeddings.spatial": stored.positions(positions[1:], grid, antialias=antialias),
        **stored.layer("embeddings.patches", "embeddings.patch_embeddings.projection"),
        **stored.layer("head.norm", "layernorm"),
    }


def _clip(stored: Checkpoint, grid: int) -> Weights:
    positions = stored["embeddings.position_embedding.weight"]
    return {
        "embeddings.lead": stored["embeddings.class_embedding"] + positions[:1],
        "embeddings.spatial": stored.positions(positions[1:], grid, antialias=False),
        **stored.layer("embeddings.patches", "embeddings.patch_embedding", bias=False),
        **stored.layer("embeddings.norm", "pre_layrnorm"),
        **stored.layer("head.norm", "post_layernorm"),
        **stored.contrastive_head("visual_projection"),
    }


def siglip_ends(stored: Checkpoint, grid: int) -> Weights:
    """What comes before and after the blocks."""
    return {
        "embeddings.spatial": stored.positions(stored["embeddings.position_embedding.weight"], grid, antialias=False),
        **stored.layer("embeddings.patches", "embeddings.patch_embedding"),
        **stored.layer("head.norm", "post_layernorm"),
    }


def _attention_pool(stored: Checkpoint, width: int) -> Weights:
    weights = {
        "query": stored["head.probe"][0],
        **stored.layer("out", "head.attention.out_proj"),
        **stored.layer("norm", "head.layernorm"),
        **stored.layer("mlp.up", "head.mlp.fc1"),
        **stored.layer("mlp.down", "head.mlp.fc2"),
    }
    for kind in ("weight", "bias"):
        packed = stored[f"head.attention.in_proj_{kind}"]
        weights |= {f"q.{kind}": packed[:width], f"kv.{kind}": packed[width:]}
    return {f"head.attention.{name}": value for name, value in weights.items()}
