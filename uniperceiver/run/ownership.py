"""A run replaces only what it wrote. `.written.json` in its folder lists that, as patterns of names."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from uniperceiver.errors import InputError
from uniperceiver.files import checksum, write_json

_LIST = ".written.json"


def _read(folder: Path) -> dict[str, str | None] | None:
    """Each pattern, with a checksum if it names a file that users may edit."""
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads((folder / _LIST).read_bytes()))
    return None


def has_list(folder: Path) -> bool:
    return _read(folder) is not None


def check_ours(folder: Path, patterns: Iterable[str]) -> None:
    """Refuse to write where someone else has."""
    written = _read(folder) or {}
    for pattern in patterns:
        if pattern not in written and (found := next(folder.glob(pattern), None)):
            raise InputError(
                f"This run would replace {found}, which it did not write. Move that away, or set another OUTPUT_DIR."
            )


@contextmanager
def claiming(folder: Path, patterns: Iterable[str]) -> Iterator[None]:
    """List the patterns before they are written, in case of a kill, and afterwards only those that were."""
    write_json(folder / _LIST, dict.fromkeys(patterns) | (_read(folder) or {}))
    try:
        yield
    finally:
        with suppress(OSError):  # A full disk has been reported already.
            write_json(
                folder / _LIST, {each: crc for each, crc in (_read(folder) or {}).items() if any(folder.glob(each))}
            )


def is_edited(folder: Path, name: str) -> bool:
    """Whether a file is there, and is not as `remember` last saw it."""
    return (folder / name).exists() and (_read(folder) or {}).get(name) != checksum(folder / name)


def remember(folder: Path, name: str) -> None:
    write_json(folder / _LIST, (_read(folder) or {}) | {name: checksum(folder / name)})
