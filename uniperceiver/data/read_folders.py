"""Folders of media: one for each class, or with a text file beside each image."""

import logging
import os
import unicodedata
from pathlib import Path

from uniperceiver.data.entries import Entry, Reading, is_media_name
from uniperceiver.data.read_labels import find_class_file
from uniperceiver.errors import InputError
from uniperceiver.textfiles import numbered_lines, read_text

logger = logging.getLogger(__name__)

# What archivers, file servers and Windows leave behind.
_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """The subfolders and the files of a folder, sorted, without hidden ones."""
    try:
        with os.scandir(folder) as scan:
            found = sorted((item.name, item.is_dir()) for item in scan)
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from error
    found = [(name, is_dir) for name, is_dir in found if not name.startswith((".", "~$")) and name not in _LITTER]
    return [folder / name for name, is_dir in found if is_dir], [folder / name for name, is_dir in found if not is_dir]


def _media_below(folder: Path) -> list[Path]:
    media, pending, seen = [], [folder], {folder.parent.resolve()}
    while pending:
        current = pending.pop()
        if (real := current.resolve()) not in seen:  # Links can make a circle.
            seen.add(real)
            folders, files = contents(current)
            media += [file for file in files if is_media_name(file.name)]
            pending += reversed(folders)
    return media


def read_class_folders(root: Path) -> Reading:
    """Every image and video at any depth below each subfolder, labelled with that subfolder's name."""
    root = Path(os.path.abspath(root))
    folders, files = contents(root)
    entries, empty = [], []
    for folder in folders:
        media = _media_below(folder)
        empty += [] if media else [folder.name]
        start = len(str(root))
        label = unicodedata.normalize("NFC", folder.name)  # macOS stores accents apart from their letters.
        entries += [Entry(str(file), str(file)[start:].lstrip(os.sep), file=file, label=label) for file in media]
    if entries and empty:
        logger.warning(
            "%s: these folders hold no images or videos and are no classes: %s.", root, ", ".join(empty[:10])
        )
    if entries and (loose := [file.name for file in files if is_media_name(file.name)]):
        logger.warning("%s: %d files in no class folder are left out, such as %s.", root, len(loose), loose[0])
    return Reading("label", entries, class_file=find_class_file(root))


def read_caption_files(root: Path) -> Reading:
    """Media with their captions, one to a line, in a `.txt` of the same name. Empty unless most have one."""
    pairs = [(file, file.with_suffix(".txt")) for file in _media_below(Path(os.path.abspath(root)))]
    captioned = {text for _, text in pairs if text.is_file()}
    if 2 * len(captioned) < len(pairs):
        return Reading("captions", [])
    entries = []
    for file, text in pairs:
        lines = numbered_lines(text, read_text(text)) if text in captioned else ()
        entries.append(Entry(str(text), str(file), file=file, captions=tuple(line.strip() for _, line in lines)))
    return Reading("captions", entries)
