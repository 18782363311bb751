"""Writing files so that a crash leaves the old or the new version whole, and reading our own JSON back."""

import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from uniperceiver.errors import InputError


class NewerFormatError(InputError):
    """A file from a later release, which must not be mistaken for a damaged one."""


def shipped_configs() -> dict[str, Path]:
    """The configs that come with the package, by names such as `demo` and `models/tiny`."""
    package = Path(__file__).parent
    root = package / "shipped_configs" if (package / "shipped_configs").is_dir() else package.parent / "configs"
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.rglob("*.yaml"))}


def _flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Name `path` in an error that names no file, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.partial")
    try:
        with writing_to(path):
            yield temporary
            _flush(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield an empty temporary folder that takes the place of `path` if the block succeeds.

    Whatever else `path` held, such as a user's licence, stays in it.
    `durable` waits for the disk first, so that a power cut cannot leave it with empty files.
    """
    temporary, previous = path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.previous")
    recover_folder(path)
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir(parents=True)
    try:
        with writing_to(path):
            yield temporary
            for written in [*temporary.rglob("*"), temporary] if durable else []:
                _flush(written)
        if path.exists():
            path.rename(previous)
        temporary.rename(path)
        _flush(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        recover_folder(path)


def vacant_folder(path: str | os.PathLike[str]) -> Path:
    """The real place of a folder that is to be written whole. One that holds anything is refused."""
    place = Path(path).expanduser().resolve()  # `.` has no name to rename, and a link would be replaced.
    if place.exists() and (not place.is_dir() or any(place.iterdir())):
        raise InputError(f"{path} already exists and is not an empty folder. Remove it, or choose another --out.")
    return place


def recover_folder(path: Path) -> None:
    """Finish replacing a folder, or put the old one back if a kill came between the two renames."""
    previous = path.with_name(f".{path.name}.previous")
    if not previous.exists():
        return
    if not path.exists():
        previous.rename(path)
        return
    _move_missing(previous, path)
    shutil.rmtree(previous, ignore_errors=True)


def _move_missing(old: Path, new: Path) -> None:
    for entry in list(old.iterdir()):
        if not os.path.lexists(new / entry.name):
            entry.rename(new / entry.name)
        elif entry.is_dir() and not entry.is_symlink() and (new / entry.name).is_dir():
            _move_missing(entry, new / entry.name)


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so those become null."""
    plain = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent, ensure_ascii=indent is None)


def write_text(path: Path, text: str) -> None:
    """As UTF-8, atomically. File names that are not UTF-8 arrive as lone surrogates, and are written as escapes."""
    with atomic_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, strict_json(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        stored = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if not isinstance(stored, dict):
        raise InputError(f"{path} is damaged: it does not hold a JSON object.")
    return stored


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON object that we wrote, refusing one whose `format_version` is above `newest`."""
    stored = read_json(path)
    if not isinstance(version := stored.get("format_version"), int):
        raise InputError(f"{path} was not written by uniperceiver: it has no format_version.")
    check_version(path, version, newest)
    return stored


def check_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormatError(
            f"{path} has format version {version}; this release reads up to {newest}. Upgrade uniperceiver."
        )


def checksum(path: Path) -> str:
    """The CRC-32 of a file, which is enough to notice damage or replacement."""
    value = 0
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 22):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}"


def restore(kind: Any, value: Any, where: str) -> Any:
    """Rebuild nested dataclasses from the JSON form of `dataclasses.asdict`, checking every type.

    A field that is absent takes its default, which is how files written before it existed keep their meaning.
    """
    origin, options = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return None if value is None and NoneType in options else restore(options[0], value, where)
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        hints = get_type_hints(kind)
        if unknown := sorted(value.keys() - hints.keys()):
            raise InputError(f"{where}.{unknown[0]} is not known to this release of uniperceiver.")
        try:
            return kind(**{name: restore(hints[name], item, f"{where}.{name}") for name, item in value.items()})
        except TypeError as error:
            raise InputError(f"{where} is incomplete: {error}.") from error
    if origin is tuple and isinstance(value, list):
        return tuple(restore(options[0], item, where) for item in value)
    if (origin is Literal and value in options) or type(value) is kind:
        return value
    if kind is float and type(value) is int:
        return float(value)
    raise InputError(f"{where} cannot be {str(value)[:80]!r}.")
