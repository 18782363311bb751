"""`UniPerceiverProcessor` as a transformers processor."""

import os
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, Self, cast

import torch
from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from uniperceiver.errors import InputError
from uniperceiver.hf.chats import IGNORED, Request, encode_chats, read_messages
from uniperceiver.hf.hub import load_processor
from uniperceiver.hf.parts import ImageProcessor, Padding, Returned, Tokenizer, returned_as
from uniperceiver.inference.inputs import MediaInputs, listed, listed_texts
from uniperceiver.inputs.conversation import Conversation, Message
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.images import ImageInput
from uniperceiver.inputs.pages import pages_of
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading.processor import UniPerceiverProcessor, listed_sources
from uniperceiver.model import ModelConfig
from uniperceiver.model.cards import Media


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
        resolution: int | None = None,
        max_length: int | None = None,
        padding: Padding = True,
        truncation: bool = True,
        return_tensors: Returned = "pt",
    ) -> BatchFeature:
        """Unlike in transformers, texts are padded and cut, and the results are tensors, unless you say otherwise.

        `suffix` is the caption or answer to learn. It follows the `text`, and brings `labels`.
        """
        config, media = self.core.config, cast(Media, "image" if videos is None else "video")
        images = None if images is None else listed(listed_sources(images, "images", 4))
        videos = None if videos is None else listed(listed_sources(videos, "videos", 5))
        sources, texts, suffixes = images or videos or [], listed_texts(text), listed_texts(suffix)
        if len(texts) > 1 and suffixes and len(texts) != len(suffixes):
            raise InputError(f"There are {len(texts)} texts for {len(suffixes)} suffixes: give one, or one for each.")
        if resolution is not None and not config.chat:
            raise InputError("This model sees one view of each picture: only a chat model takes a resolution.")
        result = {}
        is_matching = any((card.name, card.kind) == (task, "retrieval") for card in config.tasks)
        if config.chat and (suffixes or not is_matching) and (asks := _requests(sources, texts, suffixes, media)):
            result = encode_chats(self.core, asks, task=task, crop=crop, resolution=resolution, max_length=max_length)
            if suffixes:
                return BatchFeature(returned_as(result, return_tensors))
            result["template_ids"], result["template_mask"] = result.pop("input_ids"), result.pop("attention_mask")
        if not result or all(len(pages_of(each)) == 1 for each in sources):
            result |= self.core(images, videos=videos, task=task or self._matcher(media), crop=crop)
        if suffixes:
            result |= self._labelled(texts or [""], suffixes, self.core.text_length(max_length, task))
        elif text is not None:
            result |= self.tokenizer(texts, task=task, max_length=max_length, padding=padding, truncation=truncation)
        return BatchFeature(returned_as(result, return_tensors))

    def _matcher(self, media: Media) -> str | None:
        """The task that a model which cannot caption uses unless it is told another, and whose crop it then needs."""
        kinds = {card.kind for card in self.core.config.tasks}
        matches = "caption" not in kinds and kinds & {"retrieval", "classification"}
        return self.core.config.cards("retrieval", media)[0].name if matches else None

    def _labelled(self, texts: list[str], suffixes: list[str], length: int) -> dict[str, Tensor]:
        own = self.core.tokenizer
        given = [own.encode(each) for each in texts] * (len(suffixes) // len(texts))
        if max(map(len, given)) >= own.room(length):
            raise InputError(f"A text leaves no room for its suffix in {length} tokens: pass a higher max_length.")
        ids, real = own.pad([start + own.encode(each) for start, each in zip(given, suffixes, strict=True)], length)
        starts = torch.tensor([own.start_length + len(each) for each in given])
        learned = real & (torch.arange(ids.shape[1]) >= starts[:, None])
        return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(learned, IGNORED)}

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        return_tensors: Returned = "pt",
        processor_kwargs: dict[str, Any] | None = None,
    ) -> BatchFeature | str | list[str]:
        """For a list of messages, or several lists. If the assistant has the last word, its turns bring `labels`.

        Without `tokenize` this gives just the user's text, since the processor applies the template to that.
        """
        is_chat, options = self.core.config.chat is not None, processor_kwargs or {}
        is_single = not conversation or not isinstance(conversation[0], list | tuple)
        chats = [read_messages(each, load=tokenize) for each in ([conversation] if is_single else conversation)]
        requests = list(map(_split, chats))
        if is_chat and continue_final_message:
            raise InputError("This model writes its whole answer: end the conversation with the user's message.")
        if is_chat and tokenize:
            own = {name: value for name, value in options.items() if name not in ("padding", "truncation")}
            result = BatchFeature(returned_as(encode_chats(self.core, requests, **own), return_tensors))
            return result if return_dict else result["input_ids"]
        if any([x.role for x in each.asked.messages] != ["user"] or len(each.asked.pictures) != 1 for each in requests):
            remedy = "use tokenize=True" if is_chat else "only a chat model reads more"
            raise InputError(f"Give one user's message with exactly one image or video, and no system turn: {remedy}.")
        texts, replies = [each.asked.messages[0].text for each in requests], [each.reply or "" for each in requests]
        if not is_chat and any(texts):
            raise InputError(
                "This model follows no instructions, so it would ignore the message's text. Send the picture alone for "
                "a caption, or ask the question with `Predictor.answer`."
            )
        texts, replies = (replies, []) if continue_final_message else (texts, replies)
        if not tokenize:
            if any(replies):
                raise InputError("Pass a reply to the processor as its suffix, or use tokenize=True.")
            return texts[0] if is_single else texts
        pictures = [each.asked.pictures[0] for each in requests]
        options = options | {"videos" if "video" in MediaInputs(pictures).places else "images": pictures}
        result = self(text=texts, suffix=replies if any(replies) else None, return_tensors=return_tensors, **options)
        return result if return_dict else result["input_ids"]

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


def _split(chat: Conversation) -> Request:
    *earlier, last = chat.messages
    is_taught = earlier and last.role == "assistant"
    return Request(Conversation(tuple(earlier)), reply=last.text) if is_taught else Request(chat)


def _requests(sources: Sequence[ImageInput], texts: list[str], suffixes: list[str], media: Media) -> list[Request]:
    """A question about each picture or, with no text, its caption. Other numbers of texts can only be matched."""
    count = len(sources) or len(texts)
    if suffixes and len(suffixes) != count:
        raise InputError(f"There are {len(suffixes)} suffixes for {count} images or texts: give one for each.")
    if len(texts) not in (0, 1, count):
        return []
    texts = texts if len(texts) == count else (texts or [""]) * count
    asked = (
        map(Conversation.about, sources, texts) if sources else (Conversation((Message("user", (x,)),)) for x in texts)
    )
    rows = zip_longest(asked, texts, suffixes)
    return [Request(each, "vqa" if text else "caption", media, reply) for each, text, reply in rows]
