"""A model's preprocessing, and its two files in a model folder."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.files import atomic_file, read_versioned_json, restore, write_json
from uniperceiver.model.storage import find_folder
from uniperceiver.processing.formats import ImageFormat, TextFormat
from uniperceiver.processing.images import ImageInput, load_image, prepare_image
from uniperceiver.processing.tokenizer import TextTokenizer

FORMAT_VERSION = 1
SETTINGS, TOKENIZER = "preprocessor_config.json", "tokenizer.json"


class UniPerceiverProcessor:
    """Turns images and texts into the arguments of `UniPerceiver`, and token ids back into text."""

    def __init__(self, image_format: ImageFormat, tokenizer: TextTokenizer) -> None:
        self.image_format, self.tokenizer = image_format, tokenizer

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str]) -> "UniPerceiverProcessor":
        folder = find_folder(model)
        stored = read_versioned_json(folder / SETTINGS, FORMAT_VERSION)
        try:
            backend = Tokenizer.from_file(str(folder / TOKENIZER))
        except Exception as error:  # `tokenizers` raises the bare class.
            raise InputError(f"{folder / TOKENIZER} is missing or damaged: {error}") from error
        tokenizer = TextTokenizer(backend, restore(TextFormat, stored.get("text"), f"{folder / SETTINGS}: text"))
        return cls(restore(ImageFormat, stored.get("image"), f"{folder / SETTINGS}: image"), tokenizer)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        with atomic_file(Path(folder) / TOKENIZER) as temporary:
            temporary.write_text(self.tokenizer.backend.to_str(), encoding="utf-8")
        formats = {"image": dataclasses.asdict(self.image_format), "text": dataclasses.asdict(self.tokenizer.format)}
        write_json(Path(folder) / SETTINGS, {"format_version": FORMAT_VERSION, **formats})

    def __call__(
        self,
        images: ImageInput | Sequence[ImageInput] | None = None,
        text: str | Sequence[str] | None = None,
        *,
        crop: float | None = None,
        max_length: int = 64,
    ) -> dict[str, Tensor]:
        """`pixel_values` [B, 3, S, S] for images; `input_ids` and `attention_mask` [B, L] for text."""
        result = {}
        if images is not None:
            each = images if isinstance(images, Sequence) and not isinstance(images, str) else [images]
            crop = self.image_format.crop if crop is None else crop
            result["pixel_values"] = torch.stack([prepare_image(load_image(x), self.image_format, crop) for x in each])
        if text is not None:
            rows = [self.tokenizer.encode(one) for one in ([text] if isinstance(text, str) else text)]
            ids, real = self.tokenizer.pad(rows, max_length)
            result.update(input_ids=ids, attention_mask=real.long())
        return result

    def batch_decode(self, sequences: Tensor | Iterable[Iterable[int]]) -> list[str]:
        rows = sequences.tolist() if isinstance(sequences, Tensor) else sequences
        return [self.tokenizer.decode(ids).strip() for ids in rows]
