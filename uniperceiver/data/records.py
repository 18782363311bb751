"""What the readers understand from an annotation file."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from uniperceiver.inputs.conversation import Conversation

Need = Literal["captions", "label", "question", "fields", "text", "labelled_text"]
"""What a task needs of each record: a file with captions, a file with a label, a file with a question and its answers,
a file with the values of fields, plain text, or one or two sentences with a label."""


@dataclass(frozen=True)
class Source:
    """Where a set of records is, and how to read it."""

    path: Path
    """An annotation file, a folder with a folder per class, or shards: a tar, a pattern or a folder of tars."""
    media: Path | None = None
    """Where the files that it names are. By default they are looked for beside it."""
    split: str | None = None
    """The name of the split to keep, or a file that lists its members."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """For a field of `Record`, the column or key that holds it, where the usual names do not fit."""
    label_names: Path | None = None
    """A file that gives class names for folder names or indices."""
    encoding: str | None = None
    """Of those text files that are not Unicode. By default it is detected."""


@dataclass(frozen=True, slots=True)
class Record:
    """One captioned or labelled file, one question, or one text."""

    origin: str
    """The file and line or entry that it came from, for messages."""
    file: Path | None = None
    """It may lie in a shard, so use its own `is_file` and `open("rb")` rather than those of `os` and the builtin."""
    id: str | int | None = None
    """As typed: an int only where the JSON had one."""
    captions: tuple[str, ...] = ()
    label: str | None = None
    question: str | None = None
    answers: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()
    """A passage, a sentence or a pair of sentences."""
    split: str | None = None
    conversation: Conversation | None = None
    """For a question from a chat, all its messages up to and including that question. `file` is then the last
    picture shown, or None if there is none."""
    fields: dict[str, Any] | None = field(default=None, hash=False)
    """What the file shows, as a JSON object with its keys in order. A table's cells are texts, or None if empty."""

    @property
    def files(self) -> list[Path]:
        """Every file that it shows, in order."""
        return self.conversation.pictures if self.conversation else [] if self.file is None else [self.file]

    @property
    def key(self) -> str | int:
        """What a saved prediction calls it: its id, or else its file and that file's folder, or else its origin."""
        if self.id is not None:
            return self.id
        return self.origin if self.file is None else "/".join(self.file.parts[-2:])


def dominant_class(records: Iterable[Record]) -> tuple[str, float] | None:
    """The commonest label and its share, if that is at least half, and four times the mean of the other labels."""
    counts = Counter(record.label for record in records if record.label)
    if len(counts) < 2 or counts.total() < 20:
        return None
    ((label, count),) = counts.most_common(1)
    others = counts.total() - count
    return (label, count / counts.total()) if count >= max(others, 4 * others / (len(counts) - 1)) else None
