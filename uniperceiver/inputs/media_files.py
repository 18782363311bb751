"""Finding image and video files, without importing anything heavy."""

import io
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeGuard

from uniperceiver.errors import InputError
from uniperceiver.inputs.members import Extent, Member

if TYPE_CHECKING:
    from av.container import InputContainer

File = str | os.PathLike[str] | bytes | BinaryIO
"""A path, a file's bytes, or a file that is open for reading bytes."""

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".webp", ".avif", ".bmp", ".tif", ".tiff"}
    | {".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm", ".ico", ".pcx", ".psd", ".qoi", ".tga", ".heic", ".heif", ".hif"}
    | {".pdf"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".f4v", ".ogv"}
    | {".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".y4m", ".h264", ".h265", ".hevc"}
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
CONTAINERS = "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts,mxf,yuv4mpegpipe,h264,hevc,m4v,mpegvideo,gif"
"""FFmpeg's names for what is read (`mov` covers MP4, `matroska` WebM). Playlists name other files, so they are not."""
MAX_FRAME_PIXELS = 8192 * 8192
"""Videos with larger frames are refused."""
_PICTURE_BRANDS = ("avif", "avis", "heic", "heix", "mif1", "msf1")
_READING = threading.Lock()  # One open file may be given twice, and go to two threads.
# What archivers, Windows, Linux and file servers (Synology, QNAP, NetApp, Netatalk) put among a user's folders.
_LITTER = frozenset(
    {"__macosx", "__pycache__", "$recycle.bin", "system volume information", "found.000", "lost+found", "#recycle"}
    | {"#snapshot", "@eadir", "@tmp", "@sharebin", "@recycle", "@recently-snapshot", "~snapshot"}
    | {"network trash folder", "temporary items"}
)


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, is Office's lock file, or was made by a drive or a server."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


class _NamedBytes(bytes):
    name: object = None


def is_file(source: object) -> TypeGuard[File]:
    """Whether it is a path, bytes or an open file, and not a picture that is decoded already."""
    return isinstance(source, str | os.PathLike | bytes) or hasattr(source, "read")


def name_of(source: object) -> str:
    """What messages call an input."""
    if isinstance(source, str | os.PathLike):
        return str(source)
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) else "The given file" if is_file(source) else "The image"


def in_memory(source: File) -> str | os.PathLike[str] | bytes:
    """An open file's bytes from its start, under its name. Paths and bytes stay as they are."""
    if isinstance(source, str | os.PathLike | bytes):
        return source
    if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
        raise InputError(f'{name_of(source)} is closed, or open as text: open it with the mode "rb".')
    with _READING:
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)
        content = _NamedBytes(source.read())
    content.name = name_of(source)
    return content


def is_video(source: object) -> bool:
    """Whether it is a file to read as a video. A path's suffix decides or, where that says nothing, the content."""
    suffix = os.path.splitext(source)[1].lower() if isinstance(source, str | os.PathLike) else ""
    if suffix in MEDIA_SUFFIXES or not is_file(source):
        return suffix in VIDEO_SUFFIXES
    try:
        with open_container(source) as container:
            return container.format.name != "gif" and container.metadata.get("major_brand") not in _PICTURE_BRANDS
    except InputError:
        return False


def open_media(source: File) -> BinaryIO:
    """A reader of its own for a file on disk, in a shard or in memory."""
    source = in_memory(source)
    if isinstance(source, bytes):
        if not source:
            raise InputError(f"{name_of(source)} is empty: replace or remove it.")
        return io.BytesIO(source)
    require_file(source)
    return source.open("rb") if isinstance(source, Member) else open(source, "rb")


@contextmanager
def open_container(source: File) -> "Iterator[InputContainer]":
    """The file in FFmpeg, which may open nothing else. Its errors inside the block become InputErrors."""
    import av

    try:
        with (
            open_media(source) as file,
            av.open(
                file,
                "r",
                options={"max_pixels": str(MAX_FRAME_PIXELS)},
                container_options={
                    "format_whitelist": CONTAINERS,
                    "protocol_whitelist": "none",
                    "flv_full_metadata": "1",
                },
                metadata_errors="ignore",
            ) as container,
        ):
            yield container
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:  # A damaged file can ask for a seek before its start.
        reason = getattr(error, "strerror", error)
        raise InputError(
            f"{name_of(source)} is damaged, cut off or not a video ({reason}): replace it, or save it as MP4."
        ) from error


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
        files = (file for file in walk(path, set()) if file.suffix.lower() in MEDIA_SUFFIXES)
        if (first := next(files, None)) is None:
            raise InputError(f"{path} holds no images or videos (.jpg, .png, .mp4 and so on): check the folder.")
        yield first
        yield from files


def walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    """The files at any depth, in sorted order. `seen` has the real paths of folders to skip, as links can circle."""
    if (real := os.path.realpath(folder)) not in seen:
        seen.add(real)
        for name, is_folder in entries(folder):
            yield from walk(folder / name, seen) if is_folder else [folder / name]


def entries(folder: Path) -> list[tuple[str, bool]]:
    """The sorted names in a folder, less its litter, and whether each is a folder. A broken link counts as a file."""
    try:
        with os.scandir(folder) as scan:
            kept = [each for each in scan if not is_litter(each.name)]
    except OSError as error:
        raise InputError(f"{folder} cannot be listed ({error.strerror}): check its permissions.") from error
    return sorted((each.name, os.path.isdir(each) if each.is_symlink() else each.is_dir()) for each in kept)
