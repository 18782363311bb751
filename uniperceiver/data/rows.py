"""What every format gives: rows, whose files are yet to be found and whose captions are yet to be grouped."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from uniperceiver.data.records import Need
from uniperceiver.errors import InputError
from uniperceiver.inputs.media_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES

MEDIA_SUFFIX = r"\.(?i:" + "|".join(sorted(suffix[1:] for suffix in {*IMAGE_SUFFIXES, *VIDEO_SUFFIXES})) + ")"
"""A regular expression for the suffix of an image or a video."""
MEDIA_KINDS = ("captions", "label", "question")

_MEDIA_END = re.compile(MEDIA_SUFFIX + r"\Z")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Where JSON has an object in place of a text, as Karpathy's sentences and VQA's answers do, one of these holds it.
_TEXT_KEYS = ("raw", "caption", "answer", "sentence", "text", "label", "path", "filename", "name")


@dataclass(slots=True)
class Row:
    """The fields of a `Record` for one row. Texts are trimmed, and empty ones are still there."""

    origin: str
    name: str = ""
    """The media file as the row names it."""
    folder: str = ""
    """The folder that the row says it is in."""
    file: Path | None = None
    id: str | int | None = None
    captions: tuple[str, ...] = ()
    label: str | None = None
    question: str | None = None
    answers: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()
    split: str | None = None
    alias: str = ""
    """Another name that the file may have on disk."""


@dataclass(frozen=True)
class Annotations:
    """The rows of a source, and what kind of record they make."""

    kind: Need
    rows: list[Row]
    by_id: bool = False
    """Whether ids, rather than files, say which captions belong together."""
    class_file: Path | None = None
    """A file of class names that the layout itself provides."""


class Unlabelled(InputError):
    """A folder or table that does not say what the task needs, as test sets often do not."""


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column name or key without its case, spacing and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def by_plain_key(value: dict[str, Any]) -> dict[str, Any]:
    """A JSON object under the plain forms of its keys."""
    return {plain(key): item for key, item in value.items()}


def is_media_name(value: Any) -> bool:
    """Whether this is a text that ends in the suffix of an image or a video."""
    return isinstance(value, str) and _MEDIA_END.search(value.rstrip()[-12:]) is not None


def without_suffix(name: str) -> str:
    """A name less its image or video suffix. Other dots are part of the name."""
    return name.rpartition(".")[0] if is_media_name(name) else name


def as_text(value: Any, origin: str, what: str) -> str:
    """A cell or JSON value as the one text that was typed; null is empty."""
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, dict):
        keyed = by_plain_key(value)
        if key := next((key for key in _TEXT_KEYS if key in keyed), None):
            value = keyed[key]
        elif isinstance(tokens := keyed.get("tokens"), list) and all(isinstance(token, str) for token in tokens):
            value = " ".join(tokens)
    if isinstance(value, str):
        # Half of an emoji, left by a cut in UTF-16, cannot be tokenized. In a file name it stands for a byte.
        value = value if value.isascii() or what == "file" else _SURROGATE.sub("\ufffd", value)
        return value.replace("\0", "").strip()
    if isinstance(value, list | dict):
        found = f"a list of {len(value)}" if isinstance(value, list) else "an object"
        raise InputError(f"{origin}: the {what} is {found}. A {'file' if what == 'label' else 'row'} has one {what}.")
    return "" if value is None else str(value).lower()


def as_texts(value: Any, origin: str, what: str) -> tuple[str, ...]:
    """One text or a list of them. A list inside the list is a text that was split into words."""
    return tuple(
        as_text(
            " ".join(as_text(word, origin, what) for word in item) if isinstance(item, list) else item, origin, what
        )
        for item in (value if isinstance(value, list) else [value])
    )


def as_id(value: Any, origin: str) -> str | int | None:
    """An id in the type that it had."""
    return value if type(value) is int else as_text(value, origin, "id") or None


def file_and_text(pairs: Sequence[tuple[str, Any, Any]], need: Need | None) -> Annotations:
    """From an origin, a file and a caption or label for each row."""
    kind, rows = need or captions_or_labels([value for _, _, value in pairs]), []
    if kind not in ("captions", "label"):
        raise InputError(f"{pairs[0][0]}: gives a file a caption or a label, but this task needs a {kind}.")
    for origin, name, value in pairs:
        rows.append(row := Row(origin, as_text(name, origin, "file")))
        if not row.name:
            raise InputError(f"{origin}: no file is named. Name the image or video, or remove the entry.")
        if kind == "captions":
            row.captions = as_texts(value, origin, "caption")
        else:
            row.label = as_text(value, origin, "label") or None
    return Annotations(kind, rows)


def captions_or_labels(values: Sequence[Any]) -> Need:
    """For texts that nothing names: captions are mostly three words or more, or come several to a file."""
    sample = values[:: max(len(values) // 1000, 1)]
    wordy = sum(isinstance(value, list) and len(value) > 1 for value in sample)
    texts = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in sample]
    wordy += sum(isinstance(text, str) and _is_prose(text) for text in texts)
    return "captions" if 2 * wordy >= len(sample) else "label"


def _is_prose(text: str) -> bool:
    if len(text.split()) > 2 or (" " in text and text.endswith(".")):
        return True
    return sum(unicodedata.east_asian_width(letter) == "W" for letter in text[:20]) > 5
