"""What every format gives: rows, whose files are yet to be found and whose captions are yet to be grouped."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from uniperceiver.data.records import Need
from uniperceiver.errors import InputError
from uniperceiver.inputs.conversation import Conversation, inline_bytes
from uniperceiver.inputs.media_files import MEDIA_SUFFIXES
from uniperceiver.inputs.members import member

MEDIA_SUFFIX = r"\.(?i:" + "|".join(sorted(suffix[1:] for suffix in MEDIA_SUFFIXES)) + ")"
"""A regular expression for the suffix of an image or a video."""
MEDIA_KINDS = ("captions", "label", "question", "fields")

_MEDIA_END = re.compile(MEDIA_SUFFIX + r"\Z")
_SURROGATE = re.compile("[\ud800-\udfff]")
_INLINE = re.compile(r"data:(image|video)?[^,]{0,200};base64,")
_UPLOAD = re.compile(r"/data/(?:upload/(?:\d+/)?[0-9a-f]{8}-|local-files/\?d=)(.+)")
# Where JSON has an object in place of a text, as Karpathy's sentences and VQA's answers do, one of these holds it.
_TEXT_KEYS = ("raw", "caption", "answer", "sentence", "text", "tokens")
_NAME_KEYS = ("label", "path", "filename", "name")
_ABOUT_ANSWER = re.compile("answer(id|confidence|start|type|)|raw(answer)?|text|id|confidence")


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
    conversation: Conversation | None = None
    """The source of each picture is a row of its own, so that it is found as any file is."""
    fields: dict[str, Any] | None = None
    alias: str = ""
    """Another name that the file may have on disk."""
    gap: str | None = None
    """What it lacks to be a record of its kind, such as "caption"."""

    @property
    def shown(self) -> list["Row"]:
        """A row for each of its files."""
        return self.conversation.pictures if self.conversation else [self]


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


def as_json(value: Any) -> str:
    """With the keys in their order. Dates and decimals, which Parquet may hold, become texts."""
    return _SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False, default=str))


def as_text(value: Any, origin: str, what: str, *, trim: bool = True) -> str:
    """A cell or JSON value as the one text that was typed; null is empty."""
    if value is None:
        return ""
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, dict):
        keyed = by_plain_key(value)
        value = next((keyed[key] for key in (*_TEXT_KEYS, *_NAME_KEYS) if key in keyed), value)
        if value is keyed.get("tokens") and isinstance(value, list):
            value = " ".join(map(str, value))
    if isinstance(value, list | dict):
        found = f"a list of {len(value)}" if isinstance(value, list) else "an object"
        raise InputError(f"{origin}: the {what} is {found}. A {'file' if what == 'label' else 'row'} has one {what}.")
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value).replace("\0", "")
    # Half of an emoji, left by a cut in UTF-16, cannot be tokenized. In a file name it stands for a byte.
    text = text if text.isascii() or what == "file" else _SURROGATE.sub("\ufffd", text)
    return text.strip() if trim else text


def as_texts(value: Any, origin: str, what: str) -> tuple[str, ...]:
    """One text or a list of them. A list inside the list is a text split into words, and other objects are JSON."""
    items = value if isinstance(value, list) else [value]
    for keys in (by_plain_key(item).keys() for item in items if isinstance(item, dict)):
        if keys.isdisjoint(_TEXT_KEYS) or (what == "answer" and not all(map(_ABOUT_ANSWER.fullmatch, keys))):
            return (as_json(value),)
    texts = (" ".join(as_texts(item, origin, what)) if isinstance(item, list) else item for item in items)
    return tuple(as_text(text, origin, what) for text in texts)


def file_row(path: Path, origin: str, cell: Any) -> Row:
    """For a cell of the annotations at `path` that names a file, holds it in a `data:` address, or is its `Path`."""
    if isinstance(cell, Path):
        return Row(origin, cell.name, file=cell)
    if not (name := as_text(cell, origin, "file")):
        raise InputError(f"{origin}: no file is named. Give every row its image or video, or remove the row.")
    if inline := _INLINE.match(name):
        data = inline_bytes(name, origin)
        # Named by its content, so that a picture in several rows is one file. The content also decides the format.
        name = hashlib.sha256(data).hexdigest()[:16] + (".mp4" if inline[1] == "video" else ".png")
        return Row(origin, name, file=member(os.path.abspath(path), name, data))
    upload = _UPLOAD.fullmatch(name)  # Label Studio names a file by where it serves it.
    name = re.sub(r"(\.\w+)#\d+\Z", r"\1", name) if "#" in name else name  # Flickr's token files number the captions.
    return Row(origin, name, alias=upload[1] if upload else "")


def as_id(value: Any, origin: str) -> str | int | None:
    """An id in the type that it had."""
    return value if type(value) is int else as_text(value, origin, "id") or None


def file_and_text(path: Path, pairs: Sequence[tuple[str, Any, Any]], need: Need | None) -> Annotations:
    """From an origin, a file and a caption or label for each row."""
    kind, rows = need or captions_or_labels([value for _, _, value in pairs]), []
    if kind not in ("captions", "label"):
        raise InputError(f"{pairs[0][0]}: gives a file a caption or a label, but this task needs a {kind}.")
    for origin, name, value in pairs:
        rows.append(row := file_row(path, origin, name))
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
