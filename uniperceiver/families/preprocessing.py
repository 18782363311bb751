"""A source's image preprocessing and tokenizer, in our formats."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from uniperceiver.errors import InputError
from uniperceiver.families.family import block_config, refuse, side_of
from uniperceiver.files import read_json, write_json
from uniperceiver.hub import Repository
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import ImageConfig, TaskCard, TextConfig, TowerConfig

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model")
_NESTED, _PLAIN = "processor_config.json", "preprocessor_config.json"


def image_config(
    repository: Repository, theirs: Any, usual: ImageFormat, size: int | None
) -> tuple[ImageConfig, ImageFormat]:
    """A tower with a class token and a norm after its embeddings, from the config `theirs`, at `size` if given."""
    name = repository.name
    refuse(name, {f"it reads {theirs.num_channels} channels, not 3": theirs.num_channels != 3})
    format = _image_format(repository, replace(usual, size=side_of(name, "image size", theirs.image_size)))
    format = format if size is None else replace(format, size=size)
    patch = side_of(name, "patch size", theirs.patch_size)
    return ImageConfig(format.size, patch, tower=block_config(name, theirs)), format


def _image_format(repository: Repository, usual: ImageFormat) -> ImageFormat:
    """What a transformers image processor does. Settings that it leaves out are the `usual` ones of its family."""
    stored = (repository.json(_NESTED) or {}).get("image_processor") or repository.json(_PLAIN)
    if stored is None:
        logger.warning("%s has no preprocessor_config.json; using the usual settings of its family.", repository.name)
        return usual
    try:
        return _translate(repository.name, {key: value for key, value in stored.items() if value is not None}, usual)
    except InputError:
        raise
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"The image processor settings of {repository.name} are not valid: {error!r}.") from error


def _translate(name: str, stored: dict[str, Any], usual: ImageFormat) -> ImageFormat:
    def side(size: Any) -> int:
        if isinstance(size, dict):
            size = size.get("shortest_edge") or (size["height"], size["width"])
        return side_of(name, "image size", size)

    def channels(key: str, default: tuple[float, ...], neutral: float) -> tuple[float, ...]:
        values = stored.get(key, default) if stored.get("do_normalize", True) else neutral
        # Our pixels always lie in [0, 1], so any other scale moves into the mean and the deviation.
        scale = 255 * (stored.get("rescale_factor", 1 / 255) if stored.get("do_rescale", True) else 1)
        return tuple(round(x / scale, 10) for x in ([values] * 3 if isinstance(values, int | float) else values))

    resized, longest_edge = stored.get("size", round(usual.size / usual.crop)), 0
    if usual.longest_edge:  # Idefics3 resizes the long side, and then squashes the picture to one tile.
        longest_edge = stored.get("size", {}).get("longest_edge", usual.longest_edge) * stored.get("do_resize", True)
        resized = stored.get("max_image_size", {}).get("longest_edge", usual.size)
    keeps_shape = bool(resized.get("shortest_edge")) if isinstance(resized, dict) else usual.resize == "crop"
    cropped = stored.get("do_center_crop", usual.resize == "crop")
    size = side(stored.get("crop_size", usual.size) if cropped else resized)
    method = stored.get("resample", usual.interpolation)
    return ImageFormat(
        size=size,
        mean=channels("image_mean", usual.mean, 0.0),
        std=channels("image_std", usual.std, 1.0),
        resize="crop" if keeps_shape else "squash",
        interpolation=interpolation(name, {1: "lanczos", 2: "bilinear", 3: "bicubic"}.get(method, method)),
        crop=min(size / side(resized), 1.0),
        crop_rounding="down",
        longest_edge=longest_edge,
    )


def interpolation(name: str, method: object) -> Literal["bicubic", "bilinear", "lanczos"]:
    if method in ("bicubic", "bilinear", "lanczos"):
        return method  # type: ignore[return-value]
    logger.warning("%s resizes images by method %s; bicubic is used instead.", name, method)
    return "bicubic"


def set_image_settings(folder: Path, changes: dict[str, Any]) -> None:
    """Change the image processor of a folder in transformers' layout, in each file that describes it."""
    for path in (folder / name for name in (_NESTED, _PLAIN) if (folder / name).is_file()):
        stored = read_json(path)
        (stored if path.name == _PLAIN else stored.get("image_processor", {})).update(changes)
        write_json(path, stored)


def export_view(folder: Path, card: TaskCard, format: ImageFormat, _: TextTokenizer) -> list[str]:
    """For a model that sees one square of a picture: the task's crop."""
    if card.crop != format.crop:
        side, square = int(format.size / card.crop), {"height": format.size, "width": format.size}
        size = {"shortest_edge": side} if format.resize == "crop" else {"height": side, "width": side}
        set_image_settings(folder, {"size": size, "do_center_crop": True, "crop_size": square})
    return [f"A clip is {card.clips.views} evenly spaced frames, whose results are averaged."] * (card.media == "video")


def has_tokenizer(repository: Repository) -> bool:
    return any(map(repository.file, _TOKENIZER_FILES))


def tokenizer(repository: Repository) -> TextTokenizer | None:
    return TextTokenizer.named(str(repository.settings)) if has_tokenizer(repository) else None


def text_config(theirs: Any, tower: TowerConfig | None) -> TextConfig:
    """A causal tower that is pooled at its last token, or a word table alone. Its end and marker tokens are those of
    the config `theirs`, which a tokenizer overrules."""
    last = theirs.vocab_size - 1
    end, start = getattr(theirs, "eos_token_id", None), getattr(theirs, "bos_token_id", None)
    end = end if isinstance(end, int) and 0 <= end <= last else last
    config = TextConfig(last + 1, end_id=end, marker_id=start if isinstance(start, int) and 0 <= start <= last else end)
    if tower is None:
        return config
    length = theirs.max_position_embeddings
    return replace(config, max_length=length, causal=True, tower=tower, lead_tokens=0, embed_norm=False, pool="last")
