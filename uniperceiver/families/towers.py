"""Puts an image tower and a text tower into the blocks of one model, and names their weights as it does."""

import logging
import math
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from uniperceiver.errors import InputError
from uniperceiver.families.family import ImageTower, Pretrained, TextTower, Whole
from uniperceiver.families.weights import Weights
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.model import BASE, Clips, ImageConfig, ModelConfig, TaskCard

logger = logging.getLogger(__name__)

_PROJECTION = "head.projection.weight"


def join_towers(seeing: ImageTower | None, reading: TextTower | None, image_size: int | None = None) -> Pretrained:
    """Read the weights of one or two sources, and name them as one model does."""
    format = seeing.format if seeing else ImageFormat() if image_size is None else ImageFormat(size=image_size)
    reading = reading and _with_tokenizer(reading)
    config = _one_stack(seeing, reading, format.size)
    config.check()
    if reading and reading.config.tower is None:
        logger.warning(
            "%s has post-norm blocks, so only its word table and tokenizer are used. Text runs in the shared tower, "
            "which starts untrained.",
            reading.name,
        )

    towers = {"image": seeing.read() if seeing else {}, "text": reading.read() if reading else {}}
    scale = towers["text"].pop("logit_scale", None)
    config = replace(config, text=replace(config.text, untied="output_words" in towers["text"]))
    if config.image.connector:  # It takes the place of the image tower's pooling and projection.
        unused = ("head.attention.", "head.projection.")
        towers["image"] = {name: value for name, value in towers["image"].items() if not name.startswith(unused)}
    config = _keep_projections(config, towers)
    weights = {
        _model_name(config, modality, name): value
        for modality, tower in towers.items()
        for name, value in tower.items()
    }
    if seeing and reading and seeing.name == reading.name and scale is not None:
        # Both towers of one contrastive model already meet in one space, which a new projection would undo.
        assert config.image.tower is not None
        tower = replace(config.image.tower, projection=_PROJECTION in towers["image"])
        limit = max(config.max_logit_scale, float(math.ceil(scale.exp().item())))
        config = replace(config, image=replace(config.image, tower=tower), max_logit_scale=limit)
        weights |= {f"logit_scales.{name}": scale.reshape(()).clone() for name in ("retrieval", "classification")}
    return Pretrained(config, weights, format, reading.tokenizer if reading else None)


def contrastive_model(image: ImageTower, text: TextTower) -> Pretrained:
    if text.tokenizer is None:
        raise InputError(f"{text.name} has no tokenizer files. Save the model's processor into that folder.")
    start = join_towers(image, text)
    cards = contrastive_cards(start)
    return replace(start, config=replace(start.config, tasks=cards, temperatures=tuple(card.kind for card in cards)))


def contrastive_cards(start: Pretrained) -> tuple[TaskCard, ...]:
    """Its tower has seen only stills, so the features of a clip's frames are averaged."""
    length, crop, clips = start.config.text.max_length, start.image_format.crop, Clips(views=4)
    return (
        TaskCard(BASE, "retrieval", max_length=length, crop=crop, clips=clips),
        TaskCard(BASE, "classification", template="This is a photo of {}.", max_length=length, crop=crop, clips=clips),
    )


def _with_tokenizer(text: TextTower) -> TextTower:
    if text.tokenizer is None:
        return text
    ids, count = text.tokenizer.format, len(text.tokenizer)
    if count > text.config.vocab_size:
        raise InputError(f"The tokenizer of {text.name} has {count} tokens, but its model {text.config.vocab_size}.")
    return replace(text, config=replace(text.config, end_id=ids.end_id, marker_id=ids.marker_id))


def _one_stack(image: ImageTower | None, text: TextTower | None, image_size: int) -> ModelConfig:
    """One stack of blocks for both sources.

    A language model with rotary positions comes after the image tower, and reads it through a connector. Other towers
    lie side by side and end in the same block, so the shallower enters later.
    """
    tower = text.config.tower if text else None
    if image and text and tower and tower.rotary:
        grid = image.config.size // image.config.patch
        seeing = replace(_with_sizes(image), connector=image.config.connector or 2 - grid % 2, pool="mean")
        reading = replace(text.config, first_layer=image.depth)
        return ModelConfig(text.width, image.depth + text.depth, text.heads, image=seeing, text=reading)
    first = image or text
    assert first is not None
    config = ModelConfig(first.width, first.depth, first.heads, image=ImageConfig(size=image_size))
    if text and tower:
        depth = max(config.depth, text.depth)
        own = text.config if (text.width, text.heads) == (first.width, first.heads) else _with_sizes(text)
        shared = replace(config.shared, kv_heads=tower.kv_heads, head_width=tower.head_width)
        config = replace(config, depth=depth, shared=shared, text=replace(own, first_layer=depth - text.depth))
    elif text:
        config = replace(config, text=text.config)
    if image and text and image.name != text.name:  # The two towers of one contrastive model need never meet.
        _check_shared_attention(image, text)
    return replace(config, image=replace(image.config, first_layer=config.depth - image.depth)) if image else config


def _with_sizes(source: ImageTower | TextTower) -> Any:
    """Its config, for a tower whose sizes are not those of the model."""
    assert source.config.tower is not None
    return replace(source.config, tower=replace(source.config.tower, width=source.width, heads=source.heads))


def _check_shared_attention(image: ImageTower, text: TextTower) -> None:
    if image.width != text.width:
        raise InputError(
            f"{image.name} and {text.name} cannot share blocks: the image side has width {image.width} and the "
            f"text side {text.width}. Choose sources of one width, or only one of them."
        )
    if text.config.tower and image.heads != text.heads:
        raise InputError(
            f"{image.name} and {text.name} cannot share attention: the image side has {image.heads} heads and the "
            f"text side {text.heads}. Choose sources with as many heads, or only one of them."
        )


def _keep_projections(config: ModelConfig, towers: dict[str, Weights]) -> ModelConfig:
    """Take the feature width from the first tower that has a projection, and drop one that leads elsewhere."""
    widths = {modality: len(tower[_PROJECTION]) for modality, tower in towers.items() if _PROJECTION in tower}
    width = next(iter(widths.values()), 0)
    if widths.get("text", width) != width:
        logger.warning("The text tower gets a new projection: its own has width %d, not %d.", widths["text"], width)
        del towers["text"][_PROJECTION], towers["text"]["head.projection.bias"]
    return replace(config, feature_width=width)


def _model_name(config: ModelConfig, modality: str, name: str) -> str:
    """Where a weight that is named within its tower lies in the model."""
    part, _, rest = name.partition(".")
    if part in ("connector", "output_words"):
        return f"encoder.{name}"
    if part == "head" and modality == "image" and config.image.connector:
        return f"encoder.connector.{rest}"
    if part == "blocks":
        layer, _, rest = rest.partition(".")
        return f"encoder.blocks.{int(layer) + config.side(modality).first_layer}.towers.{modality}.{rest}"
    return f"encoder.{'heads' if part == 'head' else part}.{modality}.{rest}"


def source_layers(config: ModelConfig, family: Whole) -> dict[str, dict[str, slice]]:
    """For each of our layers, the source's layers that it packs, and the rows of its weight that each has."""
    layers = {}
    for modality, names in family.names.items():
        depth = sum(modality in config.modalities_in(layer) for layer in range(config.depth))
        inner = round(config.shape(modality).width * config.tower(modality).mlp_ratio)
        for ours, theirs in names.table(depth).items():
            rows = config.shape(modality).qkv if ours.endswith(".qkv") else (inner, inner)
            starts = [0, *accumulate(rows[: len(theirs) - 1]), None]
            layers[_model_name(config, modality, ours).removesuffix(".weight")] = {
                name.removesuffix(".weight"): slice(*span) for name, span in zip(theirs, pairwise(starts), strict=True)
            }
    return layers
