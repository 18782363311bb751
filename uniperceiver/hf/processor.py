"""`UniPerceiverProcessor` as a transformers processor."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from uniperceiver.errors import InputError
from uniperceiver.hf.chats import Conversation, read_conversation
from uniperceiver.hf.hub import load_processor
from uniperceiver.hf.losses import IGNORED
from uniperceiver.hf.parts import ImageProcessor, Padding, Returned, Tokenizer, returned_as
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.images import ImageInput
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import ModelConfig

logger = logging.getLogger(__name__)


class Processor(ProcessorMixin):
    """What `AutoProcessor` returns. `core` is the `UniPerceiverProcessor` itself."""

    def __init__(self, image_format: ImageFormat, tokenizer: TextTokenizer, config: ModelConfig | None = None) -> None:
        self.core = UniPerceiverProcessor(image_format, tokenizer, config)
        super().__init__(ImageProcessor(image_format), Tokenizer(self.core))

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["image_processor", "tokenizer"]

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **hub_options: Any) -> Self:
        core = load_processor(model, hub_options)
        return cls(core.image_format, core.tokenizer, core.config)

    def save_pretrained(self, folder: str | os.PathLike[str], max_shard_size: object = None) -> None:
        """`push_to_hub` passes `max_shard_size` to everything that it saves."""
        self.core.save_pretrained(folder)

    def __call__(
        self,
        images: ImageInput | Iterable[ImageInput] | None = None,
        text: str | Sequence[str] | None = None,
        *,
        videos: ImageInput | Iterable[ImageInput] | None = None,
        suffix: str | Sequence[str] | None = None,
        task: str | None = None,
        crop: float | None = None,
        max_length: int | None = None,
        padding: Padding = True,
        truncation: bool = True,
        return_tensors: Returned = "pt",
    ) -> BatchFeature:
        """Unlike in transformers, texts are padded and cut, and the results are tensors, unless you say otherwise.

        `suffix` is the caption or answer to learn. It follows the `text`, and brings `labels`.
        """
        result = self.core(images, videos=videos, task=task, crop=crop)
        if suffix is not None:
            result |= self._labelled(text, suffix, self.text_length(max_length, task))
        elif text is not None:
            result |= self.tokenizer(text, task=task, max_length=max_length, padding=padding, truncation=truncation)
        return BatchFeature(returned_as(result, return_tensors))

    def _labelled(
        self, text: str | Sequence[str] | None, suffix: str | Sequence[str], length: int
    ) -> dict[str, Tensor]:
        own, chat = self.core.tokenizer, self.core.config.chat
        suffixes = [suffix] if isinstance(suffix, str) else list(suffix)
        texts = [text or ""] * len(suffixes) if text is None or isinstance(text, str) else list(text)
        if len(texts) != len(suffixes):
            raise InputError(f"There are {len(texts)} texts for {len(suffixes)} suffixes: give one, or one for each.")
        given = [own.encode(each) for each in texts]
        if max(map(len, given)) >= own.room(length):
            raise InputError(f"A text leaves no room for its suffix in {length} tokens: pass a higher max_length.")
        wanted = [own.encode((chat.reply_prefix if chat else "") + each) for each in suffixes]
        ids, real = own.pad([a + b for a, b in zip(given, wanted, strict=True)], length)
        starts = torch.tensor([own.start_length + len(each) for each in given])
        learned = real & (torch.arange(ids.shape[1]) >= starts[:, None])
        return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(learned, IGNORED)}

    def apply_chat_template(
        self,
        conversation: Conversation | Sequence[Conversation],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        return_tensors: Returned = "pt",
        processor_kwargs: dict[str, Any] | None = None,
    ) -> BatchFeature | str | list[str]:
        """For conversations of one picture and a user's message, and perhaps the assistant's reply.

        The model applies its template itself, so without `tokenize` this gives just the text for the processor.
        """
        single = isinstance(conversation[0], dict)
        turns = [read_conversation(each) for each in ([conversation] if single else conversation)]  # type: ignore[list-item, arg-type]
        texts, replies = [each.text for each in turns], [each.reply for each in turns]
        if self.core.config.chat is None and any(texts):
            logger.warning("This model follows no instructions, so it writes a caption whatever the message says.")
            texts = [""] * len(texts)
        if continue_final_message:
            if self.core.config.chat is not None:
                raise InputError("This model writes its whole answer: end the conversation with the user's message.")
            texts, replies = replies, []
        if not tokenize:
            if any(replies):
                raise InputError("Pass a reply to the processor as its suffix, or use tokenize=True.")
            return texts[0] if single else texts
        options = {**(processor_kwargs or {}), turns[0].argument: [each.picture for each in turns]}
        result = self(text=texts, suffix=replies if any(replies) else None, return_tensors=return_tensors, **options)
        return result if return_dict else result["input_ids"]

    def text_length(self, max_length: int | None = None, task: str | None = None) -> int:
        """The number of tokens that texts are cut to, with the start and end tokens."""
        return self.core.text_length(max_length, task)

    def batch_decode(self, sequences: Tensor | Iterable[Iterable[int]], skip_special_tokens: bool = True) -> list[str]:
        if skip_special_tokens:
            return [self.tokenizer.words(ids) for ids in sequences]
        decode = self.core.tokenizer.backend.decode
        return [decode([int(token) for token in ids], skip_special_tokens=False).strip() for ids in sequences]

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        return self.batch_decode([token_ids], skip_special_tokens)[0]

    def post_process_image_text_to_text(
        self, generated_outputs: Tensor, skip_special_tokens: bool = True, **_ignored: Any
    ) -> list[str]:
        return self.batch_decode(generated_outputs, skip_special_tokens)
