"""The image towers ViT and DINOv2 of transformers."""

from dataclasses import replace

import torch

from uniperceiver.families import preprocessing
from uniperceiver.families.family import Family, ImageTower, block_config, refuse, sizes
from uniperceiver.families.weights import Checkpoint, Names, Weights
from uniperceiver.hub import Repository
from uniperceiver.inputs.formats import ImageFormat

_VIT_FORMAT = ImageFormat(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), resize="squash", interpolation="bilinear")
_DINO_FORMAT = ImageFormat(crop=0.875, crop_rounding="down")
_ENDS = {"embeddings.patches": "embeddings.patch_embeddings.projection", "head.norm": "layernorm"}
_VIT_BLOCK = {"norm1": "layernorm_before", "norm2": "layernorm_after"}
_DINO_BLOCK = {"norm1": "norm1", "norm2": "norm2", "scale1": "layer_scale1.lambda1", "scale2": "layer_scale2.lambda1"}


def _names(stored: Checkpoint, is_dino: bool, qkv_bias: bool) -> Names:
    """transformers has renamed these modules, and saves them under either name."""
    stack = "layers" if "layers.0.mlp.fc1.weight" in stored else "encoder.layer"
    parts = ("attention.query", "attention.key", "attention.value", "output.dense")
    if f"{stack}.0.attention.q_proj.weight" in stored:
        parts = ("q_proj", "k_proj", "v_proj", "o_proj")
    *qkv, out = (f"attention.{part}" for part in parts)
    is_renamed = f"{stack}.0.mlp.fc1.weight" in stored
    up, down = ("mlp.fc1", "mlp.fc2") if is_renamed else ("intermediate.dense", "output.dense")
    norms = _DINO_BLOCK if is_dino else _VIT_BLOCK
    block: dict[str, str | tuple[str, ...]] = {**norms, "qkv": tuple(qkv), "out": out, "mlp.up": up, "mlp.down": down}
    return Names("", stack, block, _ENDS, () if qkv_bias else ("qkv",))


def image_tower(repository: Repository, size: int | None) -> ImageTower:
    name, theirs = repository.name, repository.config()
    is_dino, has_registers = theirs.model_type != "vit", theirs.model_type == "dinov2_with_registers"
    refuse(name, {"its MLPs are gated (SwiGLU)": getattr(theirs, "use_swiglu_ffn", False)})
    if is_dino:  # Its config gives the size of the position table, which is larger than its usual input.
        theirs.image_size, theirs.intermediate_size = _DINO_FORMAT.size, int(theirs.hidden_size * theirs.mlp_ratio)
    config, format = preprocessing.image_config(repository, theirs, _DINO_FORMAT if is_dino else _VIT_FORMAT, size)
    tower = replace(block_config(name, theirs), layer_scale=float(theirs.layerscale_value or 1.0) if is_dino else 0.0)
    registers = theirs.num_register_tokens if has_registers else 0
    config = replace(config, tower=tower, lead_tokens=1 + registers, embed_norm=False)

    def read() -> Weights:
        stored = Checkpoint.of(repository, f"{theirs.model_type}.")
        # Our class token has no position, so its own is added to it. Registers never had one.
        positions = stored["embeddings.position_embeddings"][0]
        lead = stored["embeddings.cls_token"][0] + positions[:1]
        return stored.take(_names(stored, is_dino, theirs.qkv_bias), theirs.num_hidden_layers) | {
            "embeddings.lead": torch.cat([lead, stored["embeddings.register_tokens"][0]]) if registers else lead,
            "embeddings.spatial": stored.positions(positions[1:], config.size // config.patch, antialias=has_registers),
        }

    return ImageTower(*sizes(name, theirs), read, config, format)


TYPES = dict.fromkeys(("vit", "dinov2", "dinov2_with_registers"), Family(image=image_tower))
