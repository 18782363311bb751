"""The original's model, expert and prompt keys as ours."""

import re
from typing import Any

from uniperceiver.config.original.keys import OldKeys
from uniperceiver.config.schema import expert_layers, with_model_keys
from uniperceiver.errors import InputError
from uniperceiver.families.original.names import original_name
from uniperceiver.model import ExpertConfig, ModelConfig, Network, PromptConfig

_SPE_AS_A_WORD = 36676
_LOCATIONS = {"all": "all", "odd": "every_other", "four": "every_fourth"}
_FIXED: dict[str, bool | int | str] = {
    "MODEL.VOCAB_SIZE": 49411,
    "MODEL.PRED_USE_NORM": True,
    "MODEL.LEARN_TEMP": True,
    "MODEL.BERT.HIDDEN_ACT": "gelu",
    "MODEL.TOKEN_EMBED.USE_NORM": True,
    "MODEL.TOKEN_EMBED.ACTIVATION": "none",
    "MODEL.VIDEO_EMBED.USE_NORM": True,
    "MODEL.VIDEO_EMBED.ACTIVATION": "none",
    "MODEL.VIDEO_EMBED.DIVIDE_ST_POS": True,
    "MODEL.VIDEO_EMBED.PATCH_SIZE_T": 1,
    "MODEL.PROMPT_EMBED.INPUT_PROMPT": False,
    **{
        f"MODEL.{section}{name}": value
        for section in ("", "BERT.", "VIDEO_EMBED.")
        for name, value in (("POS_BEFORE", True), ("QKV_BIAS", True), ("SKIP_TARGET_ENCODE", False))
    },
}


def model_keys(old: OldKeys) -> dict[str, Any]:
    for name, value in _FIXED.items():
        old.require(name, value)
    width, depth = old.get("MODEL.BERT.HIDDEN_SIZE", 768, low=1), old.get("MODEL.BERT.NUM_HIDDEN_LAYERS", 12, low=1)
    marker_leads, projected = old.get("MODEL.OLD_CHECKPONT", True), old.get("MODEL.OUTPUT_PROJ", False)
    # A scale of 0 would mean that there is none.
    layer_scale = max(old.get("MODEL.LAYER_SCALE_INIT", 1e-3), 1e-12)
    keys = {
        "TOKENIZER.NAME": "original",
        "MODEL.WIDTH": width,
        "MODEL.DEPTH": depth,
        "MODEL.HEADS": old.get("MODEL.BERT.NUM_ATTENTION_HEADS", 12, low=1),
        "MODEL.MLP_RATIO": old.get("MODEL.BERT.INTERMEDIATE_SIZE", 4 * width, low=1) / width,
        "MODEL.LAYER_SCALE": layer_scale * old.get("MODEL.LAYER_SCALE", False),
        "MODEL.FINAL_NORM": projected,
        "MODEL.PROJECTION": projected,
        "MODEL.LEAD": "marker" if marker_leads else "token",
        "MODEL.TEXT.LEAD_ID": 0 if marker_leads else _SPE_AS_A_WORD,
        "MODEL.TEXT.MAX_LENGTH": text_positions(old),
        "MODEL.SHARE_EMBED_NORM": old.get("MODEL.SHARE_LAYERNORM", False),
        "MODEL.CAPTIONS": "probe",
        "MODEL.VOCABULARY": "encoded",
        "MODEL.TEMPERATURE": old.get("MODEL.PRED_TEMPERATURE", 0.07),
        "MODEL.DROPOUT": old.get("MODEL.BERT.HIDDEN_DROPOUT_PROB", 0.0),
        "MODEL.DROP_PATH": old.get("MODEL.BERT.DROP_PATH_PROB", 0.0),
        "MODEL.CONSTANT_DROP_PATH": old.get("MODEL.BERT.DROP_PATH_PROB_FIXED", False),
        "MODEL.IMAGE.SIZE": old.get("MODEL.IMG_INPUT_SIZE", 224, low=1),
        "MODEL.IMAGE.PATCH": old.get("MODEL.PATCH_SIZE", 16, low=1),
        "MODEL.IMAGE.MAX_FRAMES": frame_positions(old),
        "MODEL.IMAGE.POSITION_SCALE": old.fraction("MODEL.POSEMBED_SCALE"),
        # A raw DeepSpeed file needs the row even where the flag is off, so only "on" is passed along.
        "MODEL.ADD_VISUAL_TYPE": old.get("MODEL.VIDEO_EMBED.ADD_TYPE_EMBED", False) or None,
        "MODEL.FREEZE": ["embeddings.image.spatial"] * old.get("MODEL.POSEMBEDFIX", False),
        **_expert_keys(old, depth),
    }
    old.accept("MODEL.MAEParamsInit", "True", "true")
    tuning, trained = old.get("MODEL.PROMPT", False), old.get("MODEL.PROMPT_PARAM", [])
    keys |= {f"PROMPT.{name.upper()}": value for name, value in vars(_prompts(old, tuning, trained)).items()}
    if tuning:
        keys["MODEL.TRAIN_ONLY"] = _trained_parts(keys, trained)
        if not keys["MODEL.TRAIN_ONLY"]:
            raise InputError(f"{old.nodes['MODEL.PROMPT'].where}: MODEL.PROMPT_PARAM names no parameter to train.")
    return keys


def text_positions(old: OldKeys) -> int:
    return old.get("MODEL.TOKEN_EMBED.POSITION_MAX_LEN", 512, low=2)


def frame_positions(old: OldKeys) -> int:
    return old.get("MODEL.VIDEO_EMBED.MAX_FRAMES", 8, low=1)


def _expert_keys(old: OldKeys, depth: int) -> dict[str, Any]:
    if not old.get("MOE.MOE", False):
        return {"MOE.ROUTER": "none"}
    old.require("MOE.MOE_TYPE", "attribute")
    old.require("MOE.TAG_Transform", True)
    old.require("MOE.ATTRIBUTE_LENGTH", 8)
    location = old.get("MOE.MOE_EXPERT_LOCATION", "odd", choices=(*_LOCATIONS, "none"))
    if location == "none":
        return {"MOE.ROUTER": "none"}
    parts = {part.strip() for part in old.get("MOE.MOE_EXPERT_TYPE", "FFN").split(",")}
    if not parts <= {"FFN", "SA"}:
        raise InputError(f"{old.nodes['MOE.MOE_EXPERT_TYPE'].where}: MOE.MOE_EXPERT_TYPE takes FFN, SA or FFN,SA.")
    start, end = old.get("MOE.MOE_LAYER_START_IDX", -1, low=-1), old.get("MOE.MOE_LAYER_END_IDX", 999)
    listed = [layer for layer in expert_layers(_LOCATIONS[location], min(depth, end)) if layer >= start]
    noise = old.get("MOE.NOISE_STD", 1.0)
    old.accept("MOE.NOISY_GATE_POLICY", "vmoe")
    return {
        "MOE.ROUTER": "attribute",
        "MOE.BASE": False,
        # The word stays right if the depth is overridden.
        "MOE.LAYERS": _LOCATIONS[location] if start <= 0 and end >= depth else listed,
        "MOE.ATTENTION": "SA" in parts,
        "MOE.MLP": "FFN" in parts,
        "MOE.SHARE_MLP_DECISION": old.get("MOE.FFN_SHARE_GATE_DECISION", False),
        "MOE.GATE_ACTIVATION": old.get("MOE.TAG_Transform_ACT", False),
        "MOE.NOISE": noise if "MOE.NOISY_GATE_POLICY" in old.asked else 0.0,
    }


def _prompts(old: OldKeys, tuning: bool, trained: list[str]) -> PromptConfig:
    flags = ("DEEP_PROMPT", "TARGET_DEEP_PROMPT", "SHARE_DEEP_PROMPT", "TARGET_PROMPT", "LABLE_PROMPT")
    deep, deep_targets, shared, targets, by_label = (old.get(f"MODEL.PROMPT_EMBED.{name}", False) for name in flags)
    separate, targets = deep and deep_targets and not shared, tuning and targets
    label, fc = targets and by_label, old.get("MODEL.FC_PROMPT", False) and tuning
    if targets:
        old.require("MODEL.PROMPT_EMBED.USE_NORM", False)
        old.require("MODEL.PROMPT_EMBED.WITH_POS", False)
        old.require("MODEL.PROMPT_EMBED.ACTIVATION", "none")
    sizes = {"MODEL.FC_PROMPT_OUT": fc, "MODEL.PROMPT_EMBED.LABEL_SIZE": label}
    return PromptConfig(
        input_length=old.get("MODEL.PROMPT_EMBED.INPUT_DEEP_PROMPT_LENGTH", 10) if deep else 0,
        target_length=old.get("MODEL.PROMPT_EMBED.TARGET_DEEP_PROMPT_LENGTH", 10) if separate else 0,
        shared=deep and not separate,
        target_tokens=old.get("MODEL.PROMPT_EMBED.TARGET_PROMPT_LENGTH", 1) if targets and not label else 0,
        classes=max([0, *(old.get(name, 0, low=-1) for name, used in sizes.items() if used)]),
        label=label,
        fc=fc,
        marker=tuning and "s_token_bias" in trained,
    )


def _trained_parts(keys: dict[str, Any], entries: list[str]) -> list[str]:
    """`PROMPT_PARAM` holds parts of the original's parameter names. These parts of ours select the same parameters."""
    experts = ExpertConfig(layers=expert_layers(keys.get("MOE.LAYERS", []), keys["MODEL.DEPTH"]), num_experts=2)
    # Sizes change no name, and may not fit together until the overrides are applied.
    naming = {
        name: value for name, value in keys.items() if re.search("DEPTH|LAYER_SCALE|NORM|PROJ|^MOE|^PROMPT", name)
    }
    config = with_model_keys(ModelConfig(experts=experts, lead="marker"), naming | {"PROMPT.CLASSES": 1})
    names = list(Network.outline(config).state_dict())
    theirs = {name: original_name(name, config, "moe" if config.experts.layers else "dense") or "" for name in names}
    chosen = {name for name in names if any(entry in theirs[name] for entry in entries)}

    def shortened(name: str) -> str:
        """As little of the name as selects nothing else, so that it holds for any depth and number of experts."""
        part = re.sub(r"^encoder\.(blocks\.\d+\.)?", "", name)
        for candidate in (re.sub(r"(experts\.\d+\.)?(weight|bias)$|(?<=^logit_scales\.).*", "", part), part):
            if all(other in chosen for other in names if candidate in other):
                return candidate
        return name

    return list(dict.fromkeys(shortened(name) for name in names if name in chosen))
