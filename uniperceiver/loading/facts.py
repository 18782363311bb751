"""A model in a few lines, as the model card and the report both give it."""

from uniperceiver.model.config import ModelConfig


def describe_model(config: ModelConfig, parameters: int) -> dict[str, str]:
    towers = [modality for modality in ("image", "text") if config.tower_name(modality) != "shared"]
    return {
        "Parameters": f"{parameters:,}",
        "Blocks": _blocks(config),
        "Towers": f"a separate one for {' and for '.join(towers)}" if towers else "one, shared by images and text",
        "Experts": _experts(config),
        "Images": f"{config.image.size} pixels a side, in patches of {config.image.patch}",
        "Text": f"{config.text.vocab_size:,} tokens, {config.text.max_length} positions",
    }


def format_score(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.1f}"


def _blocks(config: ModelConfig) -> str:
    sides = {}
    for side in ("image", "text"):
        count, shape = sum(side in config.modalities_in(at) for at in range(config.depth)), config.shape(side)
        sides[side] = f"{count} of width {shape.width}, with {shape.heads} heads"
    return sides["image"] if sides["image"] == sides["text"] else "; ".join(f"{k}: {v}" for k, v in sides.items())


def _experts(config: ModelConfig) -> str:
    experts, layers = config.experts, [str(layer) for layer in range(config.depth) if config.has_experts(layer)]
    if not layers:
        return "none"
    is_range = len(layers) > 3 and int(layers[-1]) - int(layers[0]) == len(layers) - 1
    where = f"layer{'s' * (len(layers) > 1)} " + (f"{layers[0]} to {layers[-1]}" if is_range else ", ".join(layers))
    if experts.folded:
        return f"folded into {len(experts.folded)} dense weights, picked by the {experts.router} router, in {where}"
    rank = f", of rank {experts.rank}" if experts.rank else ""
    return f"{experts.top_k} of {experts.total}{rank}, chosen by the {experts.router} router, in {where}"
