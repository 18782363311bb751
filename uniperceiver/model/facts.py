"""A model in a few lines, as the model card and the report both give it."""

from uniperceiver.model.config import ModelConfig


def describe_model(config: ModelConfig, parameters: int) -> dict[str, str]:
    towers = [modality for modality in ("image", "text") if config.tower_name(modality) != "shared"]
    return {
        "Parameters": f"{parameters:,}",
        "Blocks": f"{config.depth} of width {config.width}, with {config.heads} heads",
        "Towers": f"a separate one for {' and for '.join(towers)}" if towers else "one, shared by images and text",
        "Experts": _experts(config),
        "Images": f"{config.image.size} pixels a side, in patches of {config.image.patch}",
        "Text": f"{config.text.vocab_size:,} tokens, {config.text.max_length} positions",
    }


def format_score(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.1f}"


def _experts(config: ModelConfig) -> str:
    experts, layers = config.experts, [str(layer) for layer in range(config.depth) if config.has_experts(layer)]
    if not layers:
        return "none"
    where = f"layer{'s' * (len(layers) > 1)} {', '.join(layers)}"
    if experts.folded:
        return f"folded into {len(experts.folded)} dense weights, picked by the {experts.router} router, in {where}"
    return f"{experts.top_k} of {experts.num_experts}, chosen by the {experts.router} router, in {where}"
