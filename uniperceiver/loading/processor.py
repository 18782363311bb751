"""A model's preprocessing, and its two files in a model folder."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.files import read_versioned_json, restore
from uniperceiver.hub import NO_OPTIONS, HubOptions
from uniperceiver.inputs.formats import ImageFormat, TextFormat
from uniperceiver.inputs.images import ImageInput, load_image, prepare_image
from uniperceiver.inputs.media_files import is_file
from uniperceiver.inputs.template import one_exchange
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.inputs.views import load_views
from uniperceiver.loading.locating import at_revision, find_folder, lineage
from uniperceiver.loading.storage import FORMAT_VERSION, SETTINGS, TOKENIZER, WEIGHTS, read_config, write_processor
from uniperceiver.model import Clips, Media, ModelConfig, TaskCard


class UniPerceiverProcessor:
    """Turns images and texts into the arguments of `UniPerceiver`, and token ids back into text.

    With the model's `config` it crops, samples frames and cuts texts as the model's tasks were trained to.
    """

    def __init__(self, image_format: ImageFormat, tokenizer: TextTokenizer, config: ModelConfig | None = None) -> None:
        self.image_format, self.tokenizer, self.config = image_format, tokenizer, config or ModelConfig()

    @classmethod
    def from_pretrained(
        cls, model: str | os.PathLike[str], *, revision: str | None = None, hub_options: HubOptions = NO_OPTIONS
    ) -> Self:
        folder = find_folder(at_revision(model, revision), hub_options)
        stored = read_versioned_json(folder / SETTINGS, FORMAT_VERSION)
        try:
            backend = Tokenizer.from_file(str(folder / TOKENIZER))
        except Exception as error:  # `tokenizers` raises the bare class.
            raise InputError(f"{folder / TOKENIZER} is missing or damaged: {error}") from error
        text, config = restore(TextFormat, stored.get("text"), f"{folder / SETTINGS}: text"), read_config(folder)
        if config.chat and text.chat is None:  # Stored before the template was.
            base = lineage(folder, hub_options)[-1] if (folder / WEIGHTS).is_file() else folder.resolve()
            chat = None if base == folder.resolve() else cls.from_pretrained(base).tokenizer.format.chat
            text = dataclasses.replace(text, chat=chat or one_exchange(config.chat, text.marker_id, backend))
        image = restore(ImageFormat, stored.get("image"), f"{folder / SETTINGS}: image")
        return cls(image, TextTokenizer(backend, text), config)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        write_processor(Path(folder), self.image_format, self.tokenizer)

    def __call__(
        self,
        images: ImageInput | Iterable[ImageInput] | None = None,
        text: str | Sequence[str] | None = None,
        *,
        videos: ImageInput | Iterable[ImageInput] | None = None,
        task: str | None = None,
        crop: float | None = None,
        max_length: int | None = None,
    ) -> dict[str, Tensor]:
        """`pixel_values` [B, 3, S, S] for images or [B, T, 3, S, S] for videos; ids and their mask [B, L] for text.

        An array with four dimensions is a batch of images, or one video. `task` names the trained task whose crop,
        frames and length to use. By default pixels follow the caption task, and texts the retrieval task.
        """
        if images is not None and videos is not None:
            raise InputError("Images and videos cannot share a batch: give one or the other.")
        result = {}
        if images is not None:
            crop = self._card("image", "caption", task).crop if crop is None else crop
            pixels = [
                prepare_image(load_image(each), self.image_format, crop) for each in listed_sources(images, "images", 4)
            ]
            result["pixel_values"] = torch.stack(pixels)
        if videos is not None:
            card = self._card("video", "caption", task)
            clips = [self._clip(each, card.clips, crop or card.crop) for each in listed_sources(videos, "videos", 5)]
            result["pixel_values"] = torch.stack(clips)
        if text is not None:
            texts = [text] if isinstance(text, str) else list(text)
            if not texts or not all(isinstance(each, str) for each in texts):
                raise InputError("text is a string, or a list of one or more strings.")
            rows = [self.tokenizer.encode(each) for each in texts]
            ids, real = self.tokenizer.pad(rows, self.text_length(max_length, task))
            result.update(input_ids=ids, attention_mask=real.long())
        return result

    def text_length(self, max_length: int | None = None, task: str | None = None) -> int:
        """The number of tokens that texts are cut to, with the start and end tokens."""
        if max_length is None:
            return self._card("image", "retrieval", task).max_length
        if not 2 <= max_length <= self.config.text.max_length:
            raise InputError(f"max_length is {max_length}, but must lie between 2 and {self.config.text.max_length}.")
        return max_length

    def batch_decode(self, sequences: Tensor | Iterable[Iterable[int]]) -> list[str]:
        rows = sequences.tolist() if isinstance(sequences, Tensor) else sequences
        return [self.tokenizer.decode(ids).strip() for ids in rows]

    def _card(self, media: Media, kind: str, name: str | None) -> TaskCard:
        if name is not None:
            return self.config.card(kind, media, name)
        untrained = TaskCard(kind, kind, media, crop=self.image_format.crop, max_length=self.config.text.max_length)
        visual = [card for card in self.config.tasks if card.media != "text"]
        return min(visual, key=lambda card: (card.media != media, card.kind != kind), default=untrained)

    def _clip(self, source: ImageInput, clips: Clips, crop: float) -> Tensor:
        """[T, 3, S, S]: the middle view, which is the one that gets captioned. A still lasts the whole clip."""
        views = load_views(source, self.image_format, clips, crop)
        return views[len(views) // 2].expand(clips.frames, -1, -1, -1)


def listed_sources(sources: ImageInput | Iterable[ImageInput], name: str, batch_dimensions: int) -> list[ImageInput]:
    if isinstance(sources, np.ndarray | Tensor) and sources.ndim != batch_dimensions:
        return [sources]
    listed: list[ImageInput]
    listed = [sources] if is_file(sources) or not isinstance(sources, Iterable) else list(sources)  # type: ignore[arg-type]
    if not listed:
        raise InputError(f"The list of {name} is empty.")
    return listed
