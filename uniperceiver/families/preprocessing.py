"""A source's image preprocessing and tokenizer, in our formats."""

import logging
from dataclasses import replace
from typing import Any, Literal

from tokenizers import Regex, Tokenizer, decoders, models, normalizers

from uniperceiver.errors import InputError
from uniperceiver.families.repository import Repository
from uniperceiver.families.source import reason_of, side_of
from uniperceiver.inputs.formats import ImageFormat, TextFormat
from uniperceiver.inputs.tokenizer import TextTokenizer

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model")


def image_format(repository: Repository, usual: ImageFormat) -> ImageFormat:
    """What a transformers image processor does. Settings that it leaves out are the `usual` ones of its family."""
    stored = repository.json("preprocessor_config.json")
    if stored is None:
        stored = (repository.json("processor_config.json") or {}).get("image_processor")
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


def tokenizer(repository: Repository, family: str, max_length: int) -> TextTokenizer | None:
    """The source's tokenizer, framing whole texts as its `family` expects. None for a folder that has none."""
    if repository.is_local and not any(map(repository.file, _TOKENIZER_FILES)):
        return None
    if family == "siglip":
        return _siglip_tokenizer(repository, max_length)
    named = TextTokenizer.named(repository.name, repository.revision)
    if family != "clip":
        return named
    # transformers turns CLIP's end-of-word marks into spaces outside the backend.
    named.backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace("</w>", " ")])
    return TextTokenizer(named.backend, replace(named.format, start_id=named.format.marker_id))


def _siglip_tokenizer(repository: Repository, length: int) -> TextTokenizer:
    """SigLIP's own tokenizer class needs sentencepiece and has no `tokenizers` form, so read tokenizer.json."""
    from transformers import PreTrainedTokenizerFast

    if repository.file("tokenizer.json") is None:
        raise InputError(f"{repository.name} has no tokenizer.json. Copy it from the model that this was tuned from.")
    try:
        source = PreTrainedTokenizerFast.from_pretrained(repository.name, revision=repository.revision)
    except Exception as error:  # `tokenizers` raises the bare class.
        raise InputError(f"Could not load the tokenizer of {repository.name}: {reason_of(error)}") from error
    end, pad = source.eos_token_id, source.pad_token_id
    if end is None or pad is None:
        raise InputError(f"The tokenizer_config.json of {repository.name} must name an eos_token and a pad_token.")
    backend = Tokenizer.from_str(source.backend_tokenizer.to_str())
    if isinstance(backend.model, models.Unigram) and backend.normalizer is not None:
        # The sentencepiece class drops all punctuation, but the published tokenizer.json keeps these three marks.
        backend.normalizer = normalizers.Sequence([normalizers.Replace(Regex("[/<>]"), ""), backend.normalizer])
    # SigLIP 2 was trained on lower case, which its tokenizer.json does not say.
    theirs = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *theirs])
    return TextTokenizer(backend, TextFormat(end_id=end, marker_id=end, pad_to=length, pad_id=pad))
