"""From the options of `generate` in transformers to a task's decoding."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from uniperceiver.errors import InputError
from uniperceiver.model import Decoding, TaskCard

_DECODING = {
    "num_beams": "beams",
    "length_penalty": "length_penalty",
    "do_sample": "sample",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "repetition_penalty": "repetition_penalty",
}
_SAMPLING = ("temperature", "top_k", "top_p")
_LIMITS = ("max_new_tokens", "max_length", "min_new_tokens", "min_length")
OPTIONS = (*_DECODING, *_SAMPLING, *_LIMITS, "num_return_sequences", "return_dict_in_generate")

logger = logging.getLogger(__name__)


def decoding_for(stored: Decoding, options: Mapping[str, Any]) -> Decoding:
    sample, count = options.get("do_sample", stored.sample), options.get("num_return_sequences", 1)
    if not sample and (unused := [name for name in _SAMPLING if name in options]):
        logger.warning("Without do_sample=True, generate does not use %s.", ", ".join(unused))
    if count < 1 or (count > 1 and not sample):
        raise InputError(f"num_return_sequences is {count}: it is 1, or more with do_sample=True.")
    changes = {ours: options[theirs] for theirs, ours in _DECODING.items() if theirs in options}
    sampling = {"beams": 1} | {name: options[name] for name in _SAMPLING if name in options}
    return replace(stored, **(sampling | changes if sample else changes))


def limited(card: TaskCard, options: Mapping[str, Any], text: int, longest: int, written: int) -> TaskCard:
    """With the limits that follow a `text` of so many tokens, of which the search itself writes `written`."""
    new = options.get("max_new_tokens", options.get("max_length", text + card.decoding.max_tokens) - text)
    least = max(options.get("min_length", 0) - text, options.get("min_new_tokens", 0))
    if (most := min(written + new, longest)) <= written:
        raise InputError(f"A limit of {most + text - written} tokens leaves no room after a text of {text}.")
    return replace(card, decoding=replace(card.decoding, max_tokens=most, min_tokens=written + least))
