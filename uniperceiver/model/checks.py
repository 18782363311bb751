"""Which values of a `ModelConfig` fit together."""

import re
from typing import TYPE_CHECKING

from uniperceiver.errors import InputError

if TYPE_CHECKING:
    from uniperceiver.model.config import ModelConfig


def check(config: "ModelConfig") -> None:
    image, text, experts, prompts = config.image, config.text, config.experts, config.prompts
    sizes = [config.width, config.heads, image.size, image.patch, image.max_frames, text.vocab_size, text.max_length]
    lengths = [config.feature_width, image.lead_tokens, text.lead_tokens, text.end_id, text.marker_id, text.lead_id]
    lengths += [prompts.input_length, prompts.target_length, prompts.target_tokens, prompts.classes]
    counts = [config.depth, experts.num_experts, experts.top_k]
    if min(sizes + counts) < 1 or min(lengths) < 0 or max(sizes + lengths) > 2**22 or max(counts) > 1024:
        raise InputError("Impossible model: one of its sizes is below 1, or far too large.")
    towers = [config.tower("image"), config.tower("text")]
    if any(not 0 <= size <= 2**22 for t in towers for size in (t.width, t.heads, t.kv_heads, t.head_width)):
        raise InputError("Impossible model: one of a tower's sizes is negative, or far too large.")
    shapes, rotary = [config.shape("image"), config.shape("text")], any(tower.rotary for tower in towers)
    rules = [
        (all(0 < config.tower(side).mlp_ratio < 1000 for side in ("image", "text")), "an MLP has no usable width"),
        (all(re.fullmatch(r"[\w-]+", name) for name in config.temperatures),
         "the name of a TEMPERATURE may hold only letters, digits, _ and -"),
        *((tower.head_width or shape.width % shape.heads == 0,
           f"the width {shape.width} is not a multiple of the {shape.heads} heads")
          for tower, shape in zip(towers, shapes, strict=True)),
        (all(shape.heads % shape.kv_heads == 0 for shape in shapes), "the key-value heads do not divide the heads"),
        (not towers[0].rotary and 2 * len(towers[1].rotary) in (0, shapes[1].head_width),
         "rotary positions belong to a text tower, with a frequency for each pair of a head's values"),
        (not rotary or (config.captions == "next_token" and config.lead == "learned"),
         "rotary positions need CAPTIONS next_token and LEAD learned"),
        (not image.connector or (image.tower and text.tower and image.first_layer < text.first_layer
                                 and image.size // image.patch % image.connector == 0),
         f"a connector needs two towers, and a side of patches that {image.connector} divides"),
        (config.chat is None or image.connector, "a chat template needs a connector"),
        (shapes[0] == shapes[1] and shapes[0].width == config.width and not image.connector
         or not (prompts.input_length or prompts.target_length or config.share_embed_norm or config.lead != "learned"),
         "deep prompts, a shared embedding norm and LEAD need towers of one shape that share attention"),
        (experts.router != "context" or all(shape.qkv[2] == shape.width for shape in shapes),
         "the context router needs values as wide as the model"),
        (not (experts.by_token and (experts.rank or experts.towers != ("shared",))),
         f"the {experts.router} router works in the shared tower only, with RANK 0"),
        (0 <= experts.rank <= 4096 and (experts.rank or experts.folded or not experts.stages),
         f"experts cannot have the rank {experts.rank}"),
        (image.size >= image.patch, f"the image size {image.size} is below the patch size {image.patch}"),
        (experts.router == "none" or experts.top_k <= experts.num_experts,
         f"top-k is {experts.top_k}, with only {experts.num_experts} experts"),
        (not (experts.merges and experts.has_base and experts.gate_activation),
         "MOE.GATE_ACTIVATION belongs to the paper's gate, which needs MOE.BASE false and no MOE.RANK"),
        (not (experts.by_token and (experts.folded or not experts.mlp)),
         f"the {experts.router} router needs MLP experts, and cannot be folded"),
        (0 <= experts.token.mlp_ratio < 1000 and 0 <= experts.token.shared_experts <= 1024,
         "a token expert has no usable width"),
        (all(0 <= layer < config.depth for layer in experts.layers),
         f"the expert layers {list(experts.layers)} must lie between 0 and {config.depth - 1}"),
        (0 <= image.first_layer < config.depth and 0 <= text.first_layer < config.depth,
         f"a modality's first layer must lie between 0 and {config.depth - 1}"),
        (text.target_first_layer <= config.depth, f"targets cannot enter after layer {config.depth}"),
        (max(text.end_id, text.marker_id, text.lead_id) < text.vocab_size,
         "the end, marker or lead token is not in the vocabulary"),
        (text.pool not in ("lead_mean", "attention"), f"text cannot be pooled by {text.pool}"),
        (image.tower is not None or (image.pool not in ("lead_mean", "attention") and not image.normalize_memory),
         "pooling by lead_mean or attention, and normalised memory, need an image tower of its own"),
        (all(side.lead_tokens or "lead" not in side.pool for side in (image, text)),
         "a modality with no lead token cannot be pooled at its lead"),
        (not (text.causal or text.target_first_layer == config.depth) or text.pool != "lead",
         "the lead does not see a text that is causal or skips every layer; pool by last or mean"),
        (not config.share_embed_norm or (image.embed_norm and text.embed_norm),
         "sharing the embedding norm needs both modalities to have one"),
        (not (config.prompts.label or config.prompts.fc) or config.prompts.classes > 0,
         "label and FC prompts need a classification task"),
    ]  # fmt: skip
    for modality in ("text",) if image.connector else ("image", "text"):
        fits = config.tower(modality).projection or config.pooled_width(modality) == config.features
        rules.append((fits, f"{modality} features need a projection to reach the feature width"))
    for holds, problem in rules:
        if not holds:
            raise InputError(f"Impossible model: {problem}.")
