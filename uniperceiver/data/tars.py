"""Listing a tar from its headers, without reading what lies between them.

The `tarfile` module cannot serve: it takes a damaged header, or a cut between two files, for the end of the archive,
and the samples after it would be lost without a word.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from uniperceiver.errors import InputError
from uniperceiver.processing.members import Extent

_BLOCK = 512
_MAX_EXTENDED_HEADER = 1 << 20
_PACKERS = {b"\x1f\x8b": "gzip", b"BZh9": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_FILES, _HARD_LINK, _SYMBOLIC_LINK, _SPARSE = b"0\x007", ord("1"), ord("2"), ord("S")
_LONG_FIELDS = {ord("L"): b"path", ord("K"): b"linkpath"}  # GNU's headers for names above 100 bytes.
_PAX = ord("x")
_OCTAL = re.compile(rb" *([0-7]*)[ \0]*")


def list_tar(path: Path, stream: BinaryIO) -> dict[str, Extent]:
    """The files of a tar in its order, by name. A tar that is cut off, damaged or compressed is an InputError."""
    files: dict[str, Extent] = {}
    for kind, fields, extent in _headers(path, stream):
        name = _name(fields[b"path"])
        if kind == _HARD_LINK and (target := _name(fields[b"linkpath"])) in files:
            extent = files[target]
        elif kind in (_HARD_LINK, _SYMBOLIC_LINK):
            raise InputError(f"{path}: {name} is a link, not a file. Make the shard again with `tar --dereference`.")
        elif kind == _SPARSE or any(key.startswith(b"GNU.sparse") for key in fields):
            raise InputError(f"{path}: {name} is stored with holes. Make the shard again without `--sparse`.")
        elif kind not in _FILES:
            continue
        if files.setdefault(name, extent) != extent:
            raise InputError(f"{path} holds {name} twice. Give each sample of a shard its own key.")
    return files


def _headers(path: Path, stream: BinaryIO) -> Iterator[tuple[int, dict[bytes, bytes], Extent]]:
    """Each entry's type, its fields under the names that PAX gives them, and its extent."""
    length, position = stream.seek(0, os.SEEK_END), 0
    extended: dict[bytes, bytes] = {}
    while True:
        stream.seek(position)
        block = stream.read(_BLOCK)
        if block.count(0) == _BLOCK:
            # A download that reserved its space, or two tars joined end to end.
            if any(chunk.count(0) < len(chunk) for chunk in iter(lambda: stream.read(1 << 20), b"")):
                raise InputError(f"{path} has data after its end mark at byte {position:,}. Copy or make it again.")
            return
        size = _number(extended.get(b"size"), block[124:136])
        if len(block) < _BLOCK or size is None or not _adds_up(block):
            raise _bad_header(path, block, position)
        kind, start = block[156], position + _BLOCK
        if start + size > length:
            raise _cut_off(path)
        if kind == _PAX or kind in _LONG_FIELDS:
            data = stream.read(min(size, _MAX_EXTENDED_HEADER))
            more = _pax_fields(data) if kind == _PAX else {_LONG_FIELDS[kind]: _text(data)}
            if more is None:
                raise _damaged(path, position)
            extended |= more
        else:
            prefix = _text(block[345:500]) if block[257:263] == b"ustar\0" else b""
            fields = {b"path": prefix + b"/" + _text(block[:100]), b"linkpath": _text(block[157:257])}
            yield kind, fields | extended, Extent(start, size)
            extended = {}
        position = start + -(-size // _BLOCK) * _BLOCK


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(field: bytes) -> str:
    return "/".join(part for part in field.decode("utf-8", "surrogateescape").split("/") if part not in ("", "."))


def _number(decimal: bytes | None, field: bytes) -> int | None:
    """A PAX field if there is one, or else the header's: octal, or from 8 GiB on binary."""
    if decimal is not None:
        return int(decimal) if decimal.isdigit() and len(decimal) < 20 else None
    if field.startswith(b"\x80"):
        return int.from_bytes(field[1:])
    return int(match[1] or b"0", 8) if (match := _OCTAL.fullmatch(field)) else None


def _adds_up(block: bytes) -> bool:
    """The checksum counts its own eight bytes as spaces."""
    return _number(None, block[148:156]) == sum(block) - sum(block[148:156]) + 8 * ord(" ")


def _pax_fields(data: bytes) -> dict[bytes, bytes] | None:
    """Lines of `length key=value`, in which the length counts itself."""
    fields, start = {}, 0
    while start < len(data) and data[start]:
        digits = data[start : start + 10].partition(b" ")[0]
        if not digits.isdigit() or not len(digits) + 2 < int(digits) <= len(data) - start:
            return None
        key, _, value = data[start + len(digits) + 1 : start + int(digits) - 1].partition(b"=")
        fields[key], start = value, start + int(digits)
    return fields


def _bad_header(path: Path, block: bytes, position: int) -> InputError:
    if position:
        return _cut_off(path) if len(block) < _BLOCK else _damaged(path, position)
    for signature, packer in _PACKERS.items():
        if block.startswith(signature):
            return InputError(
                f"{path} is compressed, so its samples cannot be read in any order. "
                f"Make it a plain .tar with `{packer} -d`."
            )
    return InputError(f"{path} is {'not a tar file' if block else 'empty'}. Copy or download it again.")


def _cut_off(path: Path) -> InputError:
    return InputError(f"{path} is cut off. Copy or download it again, or wait until it is written.")


def _damaged(path: Path, position: int) -> InputError:
    return InputError(f"{path} is damaged at byte {position:,}. Copy or download it again.")
