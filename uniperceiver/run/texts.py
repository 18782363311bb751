"""What a task's data decide: how long its replies may be, and at what resolution it sees pictures."""

import heapq
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from uniperceiver.data.records import Record
from uniperceiver.data.splits import evenly_spaced
from uniperceiver.errors import InputError
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.images import load_image
from uniperceiver.inputs.pages import pages_of
from uniperceiver.inputs.tiles import tiles_across
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import ModelConfig, TaskCard
from uniperceiver.tasks import Task

LEAST_MAX_TOKENS = 24
FEW_CAPTIONS = 5000
_LEAST_CHAT_TOKENS = 256
_MEASURED = 200
"""Texts or pictures."""

logger = logging.getLogger(__name__)


def with_room_for(card: TaskCard, records: Sequence[Record], tokenizer: TextTokenizer, start: ModelConfig) -> TaskCard:
    """The card, able to write the longest of these replies. A chat model may go well beyond what it was taught."""
    texts = (text for each in records for text in (*each.captions, *each.answers, *_as_json(each)))
    lengths = (len(tokenizer.encode(text)) + 1 for text in heapq.nlargest(_MEASURED, texts, key=_size))
    longest = min(max(lengths, default=0), card.max_length)
    needed = max(2 * longest, _LEAST_CHAT_TOKENS) if start.chat else longest
    most = min(max(needed, card.decoding.max_tokens), card.max_length if not start.chat else start.text.max_length)
    return replace(card, decoding=replace(card.decoding, max_tokens=most, taught_tokens=longest))


def _as_json(record: Record) -> list[str]:
    return [] if record.fields is None else [json.dumps(record.fields, ensure_ascii=False)]


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def with_resolution_for(card: TaskCard, records: Sequence[Record], format: ImageFormat, limit: int) -> TaskCard:
    """The card, with a resolution that keeps the detail of nine pictures in ten, up to the model's `limit`."""
    files = list(dict.fromkeys(file for record in evenly_spaced(records, _MEASURED) for file in record.files))
    across = sorted(min(count * format.size, limit) for count in _tiles_across(files, format))
    if not across:
        return card
    resolution = across[len(across) * 9 // 10]
    # Where all fill that many tiles, a fixed size costs nothing, and other libraries can then be set to the same.
    return replace(card, resolution=resolution, enlarge=across[0] == resolution)


def _tiles_across(files: Sequence[Path], format: ImageFormat) -> Iterator[int]:
    for file in files:
        with suppress(InputError):  # A clip is not cut into tiles, and a bad file is reported when it is reached.
            yield tiles_across(load_image(pages_of(file)[0]), format)


def warn_of_few_captions(task: Task, samples: Sequence[Record]) -> None:
    """For a captioner that starts with a pretrained image tower but no pretrained text."""
    if 0 < (count := sum(len(record.captions) for record in samples)) < FEW_CAPTIONS:
        logger.warning(
            "%s has to learn the language itself, and %d captions are too few for that. The config adapt/captions "
            "starts from a model that can already write.",
            *(task.card.name, count),
        )


def warn_of_texts(task: Task, samples: Sequence[Record]) -> None:
    """If many are cut short, or are in a script that the tokenizer can only spell in bytes."""
    tokenizer, key = task.tokenizer, f"TASKS.{task.card.name}.MAX_LENGTH"
    some, room = evenly_spaced(samples, 300), tokenizer.room(task.card.max_length)
    cuttable = [each.answers if task.replies_in_words else [each.question] for each in some]
    cuttable += [(*each.captions, " ".join(each.texts)) for each in some]
    texts = [text for own in cuttable for text in own if text]
    rows = [tokenizer.encode(text) for text in texts]
    tokens = [token for row in rows for token in row]
    fragments = {token for token in set(tokens) if "\ufffd" in tokenizer.decode([token])}
    if sum(token in fragments for token in tokens) > len(tokens) / 5:
        logger.warning(
            "The tokenizer was not made for the language of %s, and spells it in bytes: %.1f tokens to a character. "
            "A model that knows the language will learn it faster.",
            *(task.card.name, len(tokens) / sum(map(len, texts))),
        )
    # Passages are made to fit.
    if task.need != "text" and (cut := sum(len(row) > room for row in rows)):
        logger.warning("%s cuts about %d%% of its texts at %d tokens.", key, max(100 * cut // len(rows), 1), room)
