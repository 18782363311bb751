"""The one way in for text files that users bring."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from uniperceiver.errors import InputError

logger = logging.getLogger(__name__)

MAX_BYTES = 2 << 30
MAX_LINE_LENGTH = 10_000_000

# What Windows and spreadsheets save. With all its candidates, chardet takes small Western tables for rare code pages.
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
_LEGACY = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1256", "gb18030", "big5", "cp932", "cp949"]


def read_text(path: Path, encoding: str | None = None, *, max_bytes: int = MAX_BYTES) -> str:
    """The text of a file, with no byte-order mark and with every line ending in a line feed.

    A file that is not Unicode is read as `encoding` or, with a notice, as its likeliest one.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file.")
    try:
        with path.open("rb") as stream:
            data = stream.read(max_bytes + 1) if path.stat().st_size <= max_bytes else None  # A pipe has no size.
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if data is None or len(data) > max_bytes:
        raise InputError(f"{path} is above the limit of {max_bytes:,} bytes. Is it the right file? If so, split it.")
    return decode_text(path, data, encoding)


def decode_text(path: Path | str, data: bytes, encoding: str | None = None) -> str:
    """What `read_text` gives for a file with these bytes. `path` is for messages."""
    encoding = _encoding_of(path, data, encoding)
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise InputError(f"There is no text encoding {encoding!r}. Use a name such as cp1252 or gbk.") from error
    except UnicodeDecodeError as error:
        where = "{}, line {}".format(path, data.count(b"\n", 0, error.start) + 1)
        raise InputError(f"{where}: is cut off, damaged or not {encoding}. Save it all as UTF-8.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: holds zero bytes, so it is damaged or not text. Copy or save it again.")
    # Doubled returns come from CSV written in text mode on Windows; marks inside, from files joined end to end.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")


def numbered_lines(path: Path, text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, untrimmed, each with its number as an editor shows it."""
    for number, match in enumerate(re.finditer("(?m)^.*", text), 1):
        if len(line := match[0]) > MAX_LINE_LENGTH:
            raise InputError(f"{path}, line {number}: longer than {MAX_LINE_LENGTH:,} characters. Split the line.")
        if line.strip():
            yield number, line


def _encoding_of(path: Path | str, data: bytes, given: str | None) -> str:
    if b"\0" not in data:
        readable = data.decode("utf-8", "ignore")
        stray, letters = len(data) - len(readable.encode()), len(readable) - len(readable.encode("ascii", "ignore"))
        # UTF-8 with a row pasted in from elsewhere is refused, since any other encoding would garble the rest.
        if not stray or (letters >= stray and not given):
            return "utf-8"
    found = chardet.detect(data, max_bytes=len(data), include_encodings=_UNICODE + _LEGACY, compat_names=False)
    if given and (b"\0" not in data or found["encoding"] not in _UNICODE):
        return given
    if found["encoding"] is None:
        raise InputError(f"{path} is not a text file but binary ({found['mime_type']}). Unpack it, or save as CSV.")
    if found["encoding"] not in _UNICODE:
        logger.warning(
            "%s is not Unicode, so it is read as %s. If letters look wrong, save it as UTF-8, or name its encoding "
            "with --encoding or the task's ENCODING.",
            *(path, found["encoding"]),
        )
    return found["encoding"]
