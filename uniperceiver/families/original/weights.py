"""From a checkpoint of the original to our parameters."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.families.original.names import (
    TEXT_TYPE,
    VISUAL_TYPE,
    Layout,
    idle_gates,
    original_name,
    temperature_name,
)
from uniperceiver.families.original.unpickling import load_checkpoint
from uniperceiver.model import ModelConfig, Network
from uniperceiver.model.network import describe_mismatches, mismatches

logger = logging.getLogger(__name__)

_TEMPERATURES = ("loss_prepare.logit_scale_", "predictor.logit_scale_")
_SPATIAL = "encoder.embeddings.image.spatial"
_POSITIONS = "encoder.embeddings.text.positions"
_PATCH_BIAS = "encoder.embeddings.image.patches.bias"


def read_original_weights(
    path: Path, config: ModelConfig, *, add_visual_type: bool | None = None, allow_new: bool = False
) -> dict[str, Tensor]:
    """The fp32 weights of a dense, MoE, prompt-tuned or raw DeepSpeed file, under our names.

    Args:
        add_visual_type: add the visual type row to every patch. By default only a raw DeepSpeed file gets it.
        allow_new: leave out prompts and temperatures that the file lacks, so that they start from initial values.
    """
    stored, outline = _tensors(path), Network.outline(config).state_dict()
    layout, problems = _layout(stored, path), _untie(stored, config)
    keys, new = {}, []
    for name, like in outline.items():
        if (key := original_name(name, config, layout)) is None:
            raise InputError(f"{path} cannot be loaded into this model: the original has nothing like {name}.")
        found = stored.get(key, like).shape
        if key not in stored and allow_new and ("prompt" in name or name.startswith("logit_scales.")):
            new.append(key)
        elif name == _SPATIAL and found != like.shape and found[1:] == like.shape[1:]:
            del stored[key]
        else:
            keys[name] = key

    # The original adds a type row to every token and, optionally, to every patch. Both fold into other terms.
    add_visual_type = layout == "deepspeed" if add_visual_type is None else add_visual_type
    folds = {TEXT_TYPE: _POSITIONS} | ({VISUAL_TYPE: _PATCH_BIAS} if add_visual_type else {})
    wanted = {key: _as_stored(name, outline[name], layout) for name, key in keys.items()}
    for key in folds:  # It may have any number of rows.
        wanted[key] = torch.empty(*(stored[key].shape[:1] if key in stored else ()), config.width)
    problems |= mismatches(wanted, {key: stored[key] for key in wanted if key in stored})
    # These need no parameter of their own, and the config chooses among the temperatures.
    ignored = VISUAL_TYPE, "visual_embed.", *_TEMPERATURES, *_ties(config), *idle_gates(config, layout)
    problems |= {key: "is not part of the model" for key in stored if key not in wanted and not key.startswith(ignored)}
    if problems:
        raise InputError(
            f"{path} does not fit the config: {describe_mismatches(problems)}. "
            "Use the config that the checkpoint was trained with."
        )
    weights = {
        name: stored[key].reshape(outline[name].shape).to(torch.float32, copy=True) for name, key in keys.items()
    }
    for key, name in folds.items():
        weights[name] += stored[key][0].float()
    if _SPATIAL not in weights:
        logger.warning(
            "%s was trained at another image size. As in the original, its table of patch positions is replaced by the "
            "sine table for %d px.",
            path,
            config.image.size,
        )
    if new:
        logger.info("%s lacks %d parameters, such as %s; they start from initial values.", path, len(new), new[0])
    return weights


def stored_temperatures(path: Path) -> tuple[str, ...]:
    """Our names for the temperatures in an original checkpoint."""
    return tuple(temperature_name(key) for key in _tensors(path) if key.startswith(_TEMPERATURES))


def _tensors(path: Path) -> dict[str, Tensor]:
    """The weights of a file, without the training state around them or a wrapper's prefix."""
    if isinstance(content := load_checkpoint(path), Mapping):
        entries = [content.get("model"), content.get("module"), content]
        found = next(entry for entry in entries if isinstance(entry, Mapping))
        tensors = {str(key): value.detach() for key, value in found.items() if isinstance(value, Tensor)}
        wrapped = all(key.startswith("module.") for key in tensors)
        return {key.removeprefix("module." * wrapped): value for key, value in tensors.items()}
    raise InputError(f"{path} is not a Uni-Perceiver checkpoint: it holds no named weights.")


def _layout(stored: Mapping[str, Tensor], path: Path) -> Layout:
    if any(key.startswith("fused_encoder.layers.") for key in stored):
        return "dense" if any(key.endswith(".self_attn.in_proj_weight") for key in stored) else "moe"
    if any(key.startswith("encoder.layers.") for key in stored):
        return "deepspeed"
    raise InputError(f"{path} is not a Uni-Perceiver checkpoint: it has no fused_encoder.layers or encoder.layers.")


def _ties(config: ModelConfig) -> dict[str, str]:
    """For each second name of a tensor, the name that we read."""
    ties = {"token_embed.s_token_bias": "s_token_bias"} if config.prompts.marker else {}
    for kind in ("weight", "bias") if config.share_embed_norm else ():
        ties[f"video_embed.embeddings_norm.{kind}"] = f"token_embed.embeddings_norm.{kind}"
    return ties


def _untie(stored: dict[str, Tensor], config: ModelConfig) -> dict[str, str]:
    """Put each tied tensor under the name that we read. Returns what is wrong with the pairs that differ."""
    problems = {}
    for second, first in _ties(config).items():
        if second in stored and not stored.setdefault(first, stored[second]).equal(stored[second]):
            problems[second] = f"differs from {first}, but the config makes them one tensor"
    return problems


def _as_stored(name: str, parameter: Tensor, layout: Layout) -> Tensor:
    if name.endswith(".marker_prompt"):
        return parameter[None]
    if name.endswith(".label_prompt"):
        return parameter[:, None]
    return parameter[None, None] if name.endswith((".scale1", ".scale2")) and layout == "deepspeed" else parameter
