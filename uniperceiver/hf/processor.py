"""`UniPerceiverProcessor` with the arguments and results of a transformers processor."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import torch.nn.functional as F
from torch import Tensor
from transformers import BatchFeature

from uniperceiver.errors import InputError
from uniperceiver.hf.hub import locate
from uniperceiver.processing.images import ImageInput
from uniperceiver.processing.processor import UniPerceiverProcessor


class Processor(UniPerceiverProcessor):
    """What `AutoProcessor` returns."""

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **hub_options: Any) -> Self:
        return super().from_pretrained(locate(model, hub_options, ["*.json"]))

    def __call__(
        self,
        images: ImageInput | Iterable[ImageInput] | None = None,
        text: str | Sequence[str] | None = None,
        *,
        videos: ImageInput | Iterable[ImageInput] | None = None,
        task: str | None = None,
        crop: float | None = None,
        max_length: int | None = None,
        padding: bool | Literal["longest", "max_length"] = True,
        truncation: bool = True,
        return_tensors: Literal["pt", "np"] | None = "pt",
    ) -> BatchFeature:
        """Unlike in transformers, texts are padded and cut, and the results are tensors, unless you say otherwise."""
        if return_tensors not in ("pt", "np", None):
            raise InputError(f"return_tensors is 'pt' or 'np', not {return_tensors!r}.")
        if padding not in (True, False, "longest", "max_length"):
            raise InputError(f"padding is True, False, 'longest' or 'max_length', not {padding!r}.")
        texts = None if text is None else [text] if isinstance(text, str) else list(text)
        result = super().__call__(images, texts, videos=videos, task=task, crop=crop, max_length=max_length)
        if texts is not None:
            length, form = self.text_length(max_length, task), self.tokenizer.format
            if not truncation and max(len(self.tokenizer.encode(each)) for each in texts) > self.tokenizer.room(length):
                raise InputError(f"A text has over {length} tokens: pass truncation=True, or a higher max_length.")
            if not padding and not result["attention_mask"].all():
                raise InputError("The texts differ in length: pass padding=True.")
            if padding == "max_length" and not form.pad_to:
                extra = (0, length - result["input_ids"].shape[1])
                result["input_ids"] = F.pad(result["input_ids"], extra, value=form.pad_id)
                result["attention_mask"] = F.pad(result["attention_mask"], extra)
        return BatchFeature({name: x.numpy() for name, x in result.items()} if return_tensors == "np" else result)

    def batch_decode(self, sequences: Tensor | Iterable[Iterable[int]], skip_special_tokens: bool = True) -> list[str]:
        if skip_special_tokens:
            return super().batch_decode(sequences)
        decode = self.tokenizer.backend.decode
        return [decode([int(token) for token in ids], skip_special_tokens=False).strip() for ids in sequences]

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        return self.batch_decode([token_ids], skip_special_tokens)[0]
