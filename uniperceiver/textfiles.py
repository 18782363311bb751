"""The one way in for text files that users bring."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from uniperceiver.errors import InputError

__all__ = ["MAX_BYTES", "MAX_LINE_LENGTH", "decode_text", "numbered_lines", "read_text"]

logger = logging.getLogger(__name__)

MAX_BYTES = 2 << 30
MAX_LINE_LENGTH = 10_000_000

# What Windows and spreadsheets save. With all its candidates, chardet takes small Western tables for rare code pages.
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
_LEGACY = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1256", "gb18030", "big5", "cp932", "cp949"]
_PADDED = re.compile(rb"\0*+[^\0-\x08\x0e-\x1f][^\x01-\x08\x0e-\x19]*+")  # Text among zero bytes is binary to chardet.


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
    text = data.decode() if b"\0" not in data and _is_utf8(data) else _decode_other(path, data, encoding)
    if (hole := text.find("\0" * 64)) >= 0:  # What a crash leaves. A few are padding from a fixed-width export.
        line = text.count("\n", 0, hole) + 1
        raise InputError(f"{path}, line {line}: holds a run of zero bytes, so it is damaged. Copy or save it again.")
    # Doubled returns come from CSV written in text mode on Windows; marks inside, from files joined end to end.
    text = text.replace("\0", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")


def numbered_lines(path: Path, text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, untrimmed, each with its number as an editor shows it."""
    for number, match in enumerate(re.finditer("(?m)^.*", text), 1):
        if len(line := match[0]) > MAX_LINE_LENGTH:
            raise InputError(f"{path}, line {number}: longer than {MAX_LINE_LENGTH:,} characters. Split the line.")
        if line.strip():
            yield number, line


def _is_utf8(data: bytes) -> bool:
    return data.isascii() or data.decode("utf-8", "ignore").encode() == data


def _decode_other(path: Path | str, data: bytes, given: str | None) -> str:
    # A row that was pasted in from elsewhere must not garble a UTF-8 file, so only such rows decide and are recoded.
    lines = [data] if b"\0" in data else data.splitlines(keepends=True)
    sample = b"".join(line for line in lines if line.isascii() or not _is_utf8(line)) or data
    found = chardet.detect(sample, max_bytes=len(data), include_encodings=_UNICODE + _LEGACY, compat_names=False)
    encoding = found["encoding"] or ("utf-8" if _PADDED.fullmatch(data) and _is_utf8(data) else None)
    if given and (encoding not in _UNICODE or b"\0" not in data):
        encoding = given
    elif encoding is None:
        raise InputError(f"{path} is not a text file but binary ({found['mime_type']}). Unpack it, or save as CSV.")
    elif encoding not in _UNICODE and not data.isascii():
        logger.warning(
            "%s is not Unicode, so it is read as %s. If letters look wrong, save it as UTF-8, or name its encoding "
            "with --encoding or the task's ENCODING.",
            *(path, encoding),
        )
    try:
        if encoding.startswith("cp125"):  # Two-byte encodings look like UTF-8 by chance.
            return "".join(line.decode("utf-8" if _is_utf8(line) else encoding) for line in lines)
        return data.decode(encoding)
    except LookupError as error:
        raise InputError(f"There is no text encoding {encoding!r}. Use a name such as cp1252 or gbk.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is cut off, damaged or not {encoding} ({error}). Save it as UTF-8.") from error
