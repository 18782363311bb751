"""Looking at the files of an indexed folder, and at nothing outside it."""

import hashlib
import logging
import os
from pathlib import Path
from typing import NamedTuple

from uniperceiver.errors import InputError
from uniperceiver.inputs.media_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_litter, is_video, require_file
from uniperceiver.search.index import Stamp

logger = logging.getLogger(__name__)


class Listing(NamedTuple):
    names: list[str]
    """Paths of images and videos within the folder, with forward slashes."""
    closed: list[str]
    """Subfolders that could not be listed, each with a slash at its end."""


def is_inside(path: str | os.PathLike[str], folder: Path) -> bool:
    """Whether `path` lies in `folder` once all links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def list_media(folder: Path) -> Listing:
    """Unlike `find_media`, this follows no link out of the folder, and carries on past a closed subfolder."""
    listing, waiting, outward = Listing([], []), [""], []
    while waiting:
        prefix = waiting.pop()
        try:
            entries = list(os.scandir(folder / prefix))
        except OSError as error:
            problem = f"{folder / prefix} cannot be listed ({error.strerror}): check the path and its permissions."
            if not prefix:
                raise InputError(problem) from error
            logger.error("%s", problem)
            listing.closed.append(prefix)
            continue
        for entry in entries:
            if is_litter(entry.name):
                continue
            suffix = os.path.splitext(entry.name)[1].lower()
            is_media, is_folder = suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES, os.path.isdir(entry)
            if entry.is_symlink() and (is_media or is_folder) and not is_inside(entry, folder):
                outward.append(entry.path)
            elif is_folder and not entry.is_symlink():  # One that a link leads to is reached by its own name.
                waiting.append(f"{prefix}{entry.name}/")
            elif is_media and not is_folder:
                listing.names.append(prefix + entry.name)
    if outward:
        logger.warning("Passing over links that lead out of the folder: %d, such as %s.", len(outward), min(outward))
    listing.names.sort()
    return listing


def stamp_of(file: Path) -> Stamp | None:
    """None for a file that cannot be reached."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def identify(file: Path) -> tuple[Stamp, bytes]:
    """A file's stamp, and then the digest of its content: a change in between is noticed the next time."""
    stamp = stamp_of(file)
    require_file(file)
    if stamp is None:
        raise InputError(f"{file} is being replaced: index the folder again.")
    try:
        with file.open("rb") as stream:
            # The same bytes give another vector as a clip than as an image.
            kind = b"video" if is_video(file) else b"image"
            return stamp, hashlib.file_digest(stream, lambda: hashlib.sha256(kind)).digest()
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}): replace or remove it.") from error
