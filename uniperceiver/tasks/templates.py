"""Prompts that put sentences around a marker, at which the prediction is read."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from uniperceiver.errors import InputError
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.segments import Route, Segment

_SLOT = re.compile(r"(\{(?:a|a_bare|b|mask|end)\})")


class Marked(NamedTuple):
    ids: list[int]
    marks: list[int]
    """The positions to read. The marker's id cannot tell them, since some tokenizers use it as the end token too."""


def fill_template(template: str, sentences: Sequence[str], tokenizer: TextTokenizer, max_length: int) -> Marked:
    """Tokenise a template. The longer sentence is cut to fit `max_length`, so the marker always stays.

    `{a}` and `{b}` are the sentences, `{a_bare}` the first without a final full stop, `{mask}` the marker and `{end}`
    the end token.
    """
    if template.count("{mask}") != 1 or not ("{a}" in template or "{a_bare}" in template):
        raise InputError(f"The template {template!r} needs one {{mask}}, and {{a}} for the sentence.")
    if ("{b}" in template) != (len(sentences) == 2):
        raise InputError(f"The template {template!r} does not fit an input of {len(sentences)} sentence(s).")
    form = tokenizer.format
    fillings = {"{a}": sentences[0], "{a_bare}": sentences[0].rstrip().removesuffix("."), "{b}": sentences[-1]}
    special = {"{mask}": form.marker_id, "{end}": form.end_id}
    parts = [part.strip() for part in _SLOT.split(template) if part.strip()]
    pieces = [
        [special[part]] if part in special else tokenizer.encode(" " * bool(index) + fillings.get(part, part).strip())
        for index, part in enumerate(parts)
    ]
    cuttable = [piece for part, piece in zip(parts, pieces, strict=True) if part in fillings]
    for _ in range(sum(map(len, pieces)) - tokenizer.room(max_length)):
        if not any(cuttable):
            raise InputError(f"The template {template!r} alone is longer than MAX_LENGTH, {max_length} tokens.")
        max(cuttable, key=len).pop()
    marks = [sum(map(len, pieces[:index])) for index, part in enumerate(parts) if part == "{mask}"]
    return Marked([token for piece in pieces for token in piece], marks)


def marked_texts(rows: Sequence[Marked], route: Route, tokenizer: TextTokenizer, max_length: int) -> Segment:
    """Whole texts that are read at their marks."""
    ids, real = tokenizer.pad([row.ids for row in rows], max_length)
    read = torch.zeros_like(real)
    for index, row in enumerate(rows):
        read[index, [mark + tokenizer.start_length for mark in row.marks]] = True
    return Segment(ids, route, real=real, read=read)
