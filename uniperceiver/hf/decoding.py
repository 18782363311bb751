"""The `generate` of transformers, on our decoding loop."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.generation.reply import Reply
from uniperceiver.generation.rules import begin_with, rules_for
from uniperceiver.hf.chats import Chats, text_places
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import Decoding, TaskCard, captions
from uniperceiver.model.network import media_of_pixels
from uniperceiver.segments import Segment

_REPEATS = {"no_repeat_ngram_size": "no_repeat_ngram", "repetition_penalty": "repetition_penalty"}
_SEARCH = {"num_beams": "beams", "length_penalty": "length_penalty", "do_sample": "sample", **_REPEATS}
_SAMPLING = ("temperature", "top_k", "top_p")
_LIMITS = ("max_new_tokens", "max_length", "min_new_tokens", "min_length")
OPTIONS = (*_SEARCH, *_SAMPLING, *_LIMITS, "num_return_sequences", "return_dict_in_generate")

logger = logging.getLogger(__name__)


class Search:
    """One call of `generate`, with `count` replies for each row. Use it in evaluation mode, with gradients off."""

    def __init__(self, model: UniPerceiver, options: Mapping[str, Any], ids: Tensor | None, task: str | None) -> None:
        self.model, self.options, self.ids, self.task = model, options, ids, task
        self.config, self.count = model.config, options.get("num_return_sequences", 1)

    def about_tiles(self, chats: Chats, mask: Tensor | None) -> list[Reply]:
        ids, mask = chats.tokens(self.ids, mask)
        found: dict[int, list[Reply]] = {}
        for rows, card, tiles, prompts in chats.groups(self.config, ids, mask, self.task):
            if any(each[-1] != self.config.text.marker_id for each in prompts):
                raise InputError("To generate, end the conversation with the user's message, and give no suffix.")
            states = self.model.encoder.encode_tiles(tiles, card.route_name)
            prefix = captions.conversation_segments(self.config, card.route_name, states, prompts)
            found |= dict(zip(rows, self._run(card, prefix, [ids[at, mask[at]].tolist() for at in rows]), strict=True))
        return [reply for row in sorted(found) for reply in found[row]]

    def about_pixels(self, pixels: Tensor, mask: Tensor | None) -> list[Reply]:
        """A chat model answers the plain text, and any other begins its caption with it. One text serves all rows."""
        config, texts = self.config, [list[int]()]
        if self.ids is not None:
            rows = zip(self.ids.tolist(), text_places(self.ids, mask, config), strict=True)
            texts = [[row[at] for at in places if row[at] != config.text.end_id] for row, places in rows]
        if len(texts) not in (1, len(pixels)):
            raise InputError(f"There are {len(texts)} texts for {len(pixels)} images: give one, or one for each.")
        card, texts = config.card("caption", media_of_pixels(pixels), self.task), texts * (len(pixels) // len(texts))
        prefix = self.model.prefix(pixels, [text or card.prompt_ids for text in texts] if config.chat else None, card)
        return sum(self._run(card, prefix, texts), [])

    def _run(self, card: TaskCard, prefix: Sequence[Segment], texts: Sequence[Sequence[int]]) -> list[list[Reply]]:
        decoding = self._decoding(card.decoding)
        replies = [[self._reply(decoding, text) for _ in range(self.count)] for text in texts]
        rows = torch.arange(len(texts)).repeat_interleave(self.count)
        decoder = self.model.decoder(replace(card, decoding=decoding))
        decoder.add([each[rows].to(self.model.device) for each in prefix], sum(replies, []))
        decoder.finish()
        return replies

    def _decoding(self, stored: Decoding) -> Decoding:
        options, sample = self.options, self.options.get("do_sample", stored.sample)
        sampling = {name: options[name] for name in _SAMPLING if name in options}
        if sampling and not sample:
            logger.warning("Without do_sample=True, generate does not use %s.", ", ".join(sampling))
        if self.count < 1 or (self.count > 1 and not sample):
            raise InputError(f"num_return_sequences is {self.count}: it is 1, or more with do_sample=True.")
        changes = {ours: options[theirs] for theirs, ours in _SEARCH.items() if theirs in options}
        return replace(stored, **({"beams": 1} | sampling | changes if sample else changes))

    def _reply(self, decoding: Decoding, text: Sequence[int]) -> Reply:
        """`max_length` and `min_length` count `input_ids`. Only a caption's start is written by the search itself."""
        options, end, written = self.options, self.config.text.end_id, 0 if self.config.chat else len(text)
        given = self.ids.shape[1] if self.config.chat and self.ids is not None else written
        new = options.get("max_new_tokens", options.get("max_length", given + decoding.max_tokens) - given)
        least = max(options.get("min_length", 0) - given, options.get("min_new_tokens", 0))
        if (most := min(written + new, self.config.text.max_length)) <= written:
            raise InputError(f"A limit of {most + given - written} tokens leaves no room after a text of {given}.")
        decoding = replace(decoding, max_tokens=most, min_tokens=written + least)
        reply = Reply(decoding, end, [partial(begin_with, text)] if written else [])
        if self.config.chat and options.keys() & _REPEATS:  # The rules that a task stores judge its reply alone.
            reply.rules = rules_for(decoding, end, text)
        return reply
