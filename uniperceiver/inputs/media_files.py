"""Finding image and video files, without importing anything heavy."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from uniperceiver.errors import InputError
from uniperceiver.inputs.members import Extent, Member

__all__ = ["IMAGE_SUFFIXES", "VIDEO_SUFFIXES", "find_media", "is_litter", "is_video", "open_media", "require_file"]

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".webp", ".avif", ".bmp", ".tif", ".tiff"}
    | {".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm", ".ico", ".pcx", ".psd", ".qoi", ".tga", ".heic", ".heif", ".hif"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".f4v", ".ogv"}
    | {".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".y4m", ".h264", ".h265", ".hevc"}
)
_PICTURE_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"mif1", b"msf1")
# What archivers, Windows, Linux and file servers (Synology, QNAP, NetApp, Netatalk) put among a user's folders.
_LITTER = frozenset(
    {"__macosx", "__pycache__", "$recycle.bin", "system volume information", "found.000", "lost+found", "#recycle"}
    | {"#snapshot", "@eadir", "@tmp", "@sharebin", "@recycle", "@recently-snapshot", "~snapshot"}
    | {"network trash folder", "temporary items"}
)


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, is Office's lock file, or was made by a drive or a server."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def is_video(path: str | os.PathLike[str]) -> bool:
    """Whether to read a file as a video. Its suffix decides or, where that says nothing, its first bytes."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES:
        return suffix in VIDEO_SUFFIXES
    try:
        with open_media(path) as file:
            head = file.read(12)
    except (InputError, OSError):
        return False
    is_mp4 = head[4:8] == b"ftyp" and head[8:] not in _PICTURE_BRANDS
    return is_mp4 or head[:4] == b"\x1aE\xdf\xa3" or head[8:] == b"AVI "


def open_media(path: str | os.PathLike[str]) -> BinaryIO:
    """The bytes of a file on disk or in a shard, once `require_file` has passed it."""
    require_file(path)
    return path.open("rb") if isinstance(path, Member) else open(path, "rb")


def require_file(path: str | os.PathLike[str]) -> None:
    """Refuse anything but a readable file with something in it. Opening a pipe or a device could block for ever."""
    if isinstance(path, Member) and path.shard:
        require_file(path.shard)
        if path.extent is None:
            raise InputError(f"{path} is not in its shard: add it, or remove the sample.")
        if isinstance(path.extent, Extent) and not path.extent.size:
            raise InputError(f"{path} is empty: replace or remove it.")
        return
    if not os.path.isfile(path):
        if os.path.exists(path):
            raise InputError(f"{path} is not a regular file: name an image or a video.")
        hint = "download it first, as only local files are read" if "://" in str(path) else "check the path"
        raise InputError(f"{path} does not exist: {hint}.")
    if not os.access(path, os.R_OK):
        raise InputError(f"{path} may not be read: check its permissions.")
    if os.path.getsize(path) == 0:
        raise InputError(f"{path} is empty: replace or remove it.")


def find_media(paths: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    """Each file as given, even a missing one, and each folder's images and videos, at any depth and in sorted order.

    Within folders, hidden entries and files with other suffixes are skipped, and a folder that links lead to twice is
    walked once. A folder with no media is an InputError.
    """
    for path in map(Path, paths):
        if not os.path.isdir(path):
            yield path
            continue
        files = _walk(path, set())
        first = next(files, None)
        if first is None:
            raise InputError(f"{path} holds no images or videos (.jpg, .png, .mp4 and so on): check the folder.")
        yield first
        yield from files


def _walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in seen:
        return
    seen.add(real)
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise InputError(f"{folder} cannot be listed ({error.strerror}): check its permissions.") from error
    for name in names:
        if is_litter(name):
            continue
        path = folder / name
        if os.path.isdir(path):
            yield from _walk(path, seen)
        elif path.suffix.lower() in IMAGE_SUFFIXES or path.suffix.lower() in VIDEO_SUFFIXES:
            yield path
