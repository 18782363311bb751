"""The two halves of a processor, which some pipelines load by themselves."""

import os
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from itertools import dropwhile
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import BaseImageProcessor, BatchEncoding, BatchFeature, PreTrainedTokenizerFast

from uniperceiver.errors import InputError
from uniperceiver.files import restore
from uniperceiver.hf.hub import load_processor
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.images import ImageInput, load_image, prepare_image
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.loading.storage import SETTINGS

Padding = bool | Literal["longest", "max_length"]
Returned = Literal["pt", "np"] | None
Uncropped = Callable[[float | None], Tensor]
"""From a crop, or None for the usual one, to pixels [B, 3, S, S]."""


def returned_as(tensors: dict[str, Tensor], kind: Returned) -> dict[str, Any]:
    if kind not in ("pt", "np", None):
        raise InputError(f"return_tensors is 'pt' or 'np', not {kind!r}.")
    return {name: x.numpy() for name, x in tensors.items()} if kind == "np" else tensors


class ImageProcessor(BaseImageProcessor):
    """What `AutoImageProcessor` returns. It is not told the model's tasks, so in a pipeline the model crops."""

    def __init__(self, image_format: ImageFormat, in_pipeline: bool = False) -> None:
        super().__init__()
        self.image_format, self.in_pipeline = image_format, in_pipeline

    @classmethod
    def from_dict(cls, image_processor_dict: dict[str, Any], **hub_options: Any) -> Self:
        stored = restore(ImageFormat, image_processor_dict.get("image"), f"{SETTINGS}: image")
        return cls(stored, in_pipeline="_from_pipeline" in hub_options)

    def to_dict(self) -> dict[str, Any]:
        return {"image": asdict(self.image_format)}

    def preprocess(self, images: ImageInput | list[ImageInput], return_tensors: Returned = "pt") -> BatchFeature:
        uncropped = partial(self._pixels, images if isinstance(images, list) else [images])
        if self.in_pipeline:
            return BatchFeature({"uncropped": uncropped})
        return BatchFeature(returned_as({"pixel_values": uncropped(None)}, return_tensors))

    def _pixels(self, images: Sequence[ImageInput], crop: float | None) -> Tensor:
        form = self.image_format
        return torch.stack([prepare_image(load_image(each), form, crop or form.crop) for each in images])

    def save_pretrained(self, save_directory: str | os.PathLike[str], **_options: Any) -> None:
        raise InputError(f"{SETTINGS} also describes the text, so save the whole processor, from AutoProcessor.")


class Tokenizer(PreTrainedTokenizerFast):
    """What `AutoTokenizer` returns. Calling it prepares texts as the model was trained to read them."""

    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, core: UniPerceiverProcessor) -> None:
        backend = deepcopy(core.tokenizer.backend)
        end = backend.id_to_token(core.tokenizer.format.end_id)
        super().__init__(
            tokenizer_object=backend,
            eos_token=end,
            pad_token=end,
            model_max_length=core.config.text.max_length,
            split_special_tokens=True,
        )
        self.core = core

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **hub_options: Any) -> Self:
        return cls(load_processor(model, hub_options))

    def save_pretrained(self, save_directory: str | os.PathLike[str], max_shard_size: object = None) -> None:
        self.core.save_pretrained(save_directory)

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        task: str | None = None,
        max_length: int | None = None,
        padding: Padding = True,
        truncation: bool = True,
        return_tensors: Returned = "pt",
    ) -> BatchEncoding:
        if padding not in (True, False, "longest", "max_length"):
            raise InputError(f"padding is True, False, 'longest' or 'max_length', not {padding!r}.")
        own, texts = self.core.tokenizer, [text] if isinstance(text, str) else list(text)
        result = self.core(text=texts, task=task, max_length=max_length)
        length = self.core.text_length(max_length, task)
        if not truncation and max(len(own.encode(each)) for each in texts) > own.room(length):
            raise InputError(f"A text has over {length} tokens: pass truncation=True, or a higher max_length.")
        if not padding and not result["attention_mask"].all():
            raise InputError("The texts differ in length: pass padding=True.")
        if padding == "max_length" and not own.format.pad_to:
            result = {name: F.pad(x, (0, length - x.shape[1])) for name, x in result.items()}
        result["input_ids"] = result["input_ids"].where(result["attention_mask"].bool(), own.format.end_id)
        return BatchEncoding(returned_as(result, return_tensors))

    def words(self, ids: Iterable[int]) -> str:
        """A text without its padding and special tokens. Those in a chat model's reply are tags, and stay."""
        own, chat, end = self.core.tokenizer, self.core.config.chat, self.core.tokenizer.format.end_id
        if chat is None or own.format.chat is None:
            return own.decode(dropwhile(end.__eq__, map(int, ids))).strip()  # Pipelines pad on the left.
        tokens = [token for token in map(int, ids) if token != end]
        cut = int(tokens[:1] == list(chat.opening[:1]))
        closing = [own.backend.token_to_id(own.format.chat.image_token), *chat.after_image]
        cut = max([cut, *(at + len(closing) for at in range(len(tokens)) if tokens[at : at + len(closing)] == closing)])
        return (own.backend.decode(tokens[:cut], skip_special_tokens=True) + own.decode(tokens[cut:])).strip()
