"""The one way in for text files that users bring."""

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from uniperceiver.errors import InputError

__all__ = ["MAX_BYTES", "MAX_LINE_LENGTH", "decode_text", "numbered_lines", "read_text"]

logger = logging.getLogger(__name__)

MAX_BYTES = 2 << 30
MAX_LINE_LENGTH = 10_000_000

_HEAD = 1 << 16
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_CONTROL = re.compile("[\x01-\x08\x0e-\x19\x1c-\x1f]")
_SIGNATURES = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Office document. Save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PAR1\x15": "a Parquet file. Export it as CSV or JSON Lines",
    b"%PDF-": "a PDF. Export the data as CSV",
    b"{\\rtf": "rich text. Save it as plain text",
}
# Windows reads the five bytes that its code page leaves undefined as Latin-1 does.
_WINDOWS_1252 = {byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(0x80, 0xA0)}


def read_text(path: Path, *, max_bytes: int | None = None) -> str:
    """The text of a file, with no byte-order mark and with every line ending in a line feed.

    UTF-8, UTF-16 and UTF-32 are recognised with or without a mark; anything else is read as Windows-1252, with a
    notice. A file above `max_bytes` (by default `MAX_BYTES`) is refused unread.
    """
    limit = MAX_BYTES if max_bytes is None else max_bytes
    too_large = f"{path} is larger than the limit of {limit:,} bytes. Check that it is the right file, or split it."
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file.")
    try:
        if path.stat().st_size > limit:
            raise InputError(too_large)
        with path.open("rb") as stream:
            data = bytearray(stream.read(_HEAD))
            _encoding(path, bytes(data))  # A large file that is no text is refused from its head.
            while len(data) <= limit and (chunk := stream.read(1 << 22)):  # A pipe has no size to ask for.
                data += chunk
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if len(data) > limit:
        raise InputError(too_large)
    return decode_text(path, data)


def decode_text(path: Path, data: bytes | bytearray) -> str:
    """What `read_text` gives for a file with these bytes. `path` is for messages."""
    text = _decode(path, data, _encoding(path, bytes(data[:_HEAD])))
    if (hole := text.find("\0" * 64)) >= 0:  # What a crash leaves. A few are padding from a fixed-width export.
        line = text.count("\n", 0, hole) + 1
        raise InputError(f"{path}, line {line}: holds a run of zero bytes, so it is damaged. Copy or save it again.")
    text = text.replace("\0", "")
    # Doubled returns come from CSV written in text mode on Windows; marks inside, from files joined end to end.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def numbered_lines(path: Path, text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, untrimmed, each with its number as an editor shows it."""
    start = number = 0
    while start < len(text):
        end = text.find("\n", start)
        end = len(text) if end < 0 else end
        number += 1
        if end - start > MAX_LINE_LENGTH:
            raise InputError(f"{path}, line {number}: longer than {MAX_LINE_LENGTH:,} characters. Split the line.")
        if (line := text[start:end]) and not line.isspace():
            yield number, line
        start = end + 1


def _encoding(path: Path, head: bytes) -> str:
    for signature, description in _SIGNATURES.items():
        if head.startswith(signature):
            raise InputError(f"{path} is not a text file: it is {description}.")
    for encoding in _WIDE:
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    # Without a mark, the right decoding is the one that shows the separators and line ends as ASCII.
    ascii_share, has_zeros = {}, b"\0" in head
    for encoding in ("utf-8", *_WIDE) if has_zeros else ("utf-8",):
        text = codecs.getincrementaldecoder(encoding)("replace").decode(head)
        damage = len(_CONTROL.findall(text)) + (text.count("\ufffd") if has_zeros else 0)
        if damage <= 1 + len(text) // 100 and 8 * text.count("\0") <= len(text):
            ascii_share[encoding] = len(text.encode("ascii", "ignore")) / max(len(text), 1)
    best = max(ascii_share, key=ascii_share.__getitem__, default=None)
    if best is None or (has_zeros and ascii_share[best] < 0.01):
        raise InputError(f"{path} is not a text file: it holds binary data. Give a file saved as UTF-8 text.")
    return best


def _decode(path: Path, data: bytes | bytearray, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding in _WIDE:
            raise InputError(f"{path} is cut off or damaged at byte {error.start}. Save it again as UTF-8.") from error
        first = data.count(b"\n", 0, error.start) + 1
    logger.warning(
        "%s, line %d: not UTF-8, so read as Windows-1252. If letters look wrong, save as UTF-8.", path, first
    )
    # Line by line, so that one row pasted in from elsewhere does not garble a UTF-8 file.
    lines = []
    for line in data.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True):
        try:
            lines.append(line.decode("utf-8"))
        except UnicodeDecodeError:
            lines.append(line.decode("latin-1").translate(_WINDOWS_1252))
    return "".join(lines)
