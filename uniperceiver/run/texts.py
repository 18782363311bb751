"""How a task's training texts fit its tokenizer and its limits."""

import heapq
import logging
from collections.abc import Sequence
from dataclasses import replace

from uniperceiver.data.records import Record
from uniperceiver.data.splits import evenly_spaced
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import TaskCard
from uniperceiver.tasks import Task

LEAST_MAX_TOKENS = 24
FEW_CAPTIONS = 5000

logger = logging.getLogger(__name__)


def with_room_for(card: TaskCard, records: Sequence[Record], tokenizer: TextTokenizer) -> TaskCard:
    """The card, able to write the longest of these captions or answers as training cuts it, and its end token."""
    longest = heapq.nlargest(200, (text for each in records for text in (*each.captions, *each.answers)), key=len)
    needed = min(max((len(tokenizer.encode(text)) + 1 for text in longest), default=0), card.max_length)
    return replace(card, decoding=replace(card.decoding, max_tokens=max(needed, card.decoding.max_tokens)))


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
    texts = [text for each in some for text in (*each.captions, each.question, " ".join(each.texts)) if text]
    rows = [tokenizer.encode(text) for text in texts]
    tokens = [token for row in rows for token in row]
    fragments = {token for token in set(tokens) if "\ufffd" in tokenizer.decode([token])}
    # Passages are made to fit.
    cut = 0 if task.need == "text" or not rows else 100 * sum(len(row) > room for row in rows) / len(rows)
    if sum(token in fragments for token in tokens) > len(tokens) / 5:
        logger.warning(
            "The tokenizer was not made for the language of %s, and spells it in bytes: %.1f tokens to a character. "
            "About %d%% of its texts are cut short at %d tokens. Raise %s, or start from a model that knows the "
            "language.",
            *(task.card.name, len(tokens) / sum(map(len, texts)), cut, room, key),
        )
    elif cut > 5:
        logger.warning("%s cuts about %d%% of its texts at %d tokens.", key, cut, room)
