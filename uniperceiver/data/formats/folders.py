"""Folders of media: one for each class, with a caption file beside each picture, or as img2dataset leaves them."""

import logging
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from uniperceiver.data.class_names import find_class_file
from uniperceiver.data.formats import objects
from uniperceiver.data.formats.json_text import json_value
from uniperceiver.data.locate import MEDIA_FOLDER
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import Annotations, Row, Unlabelled, is_media_name
from uniperceiver.inputs.media_files import entries, walk
from uniperceiver.textfiles import numbered_lines, read_text

logger = logging.getLogger(__name__)

_SIDECARS = (".txt", ".caption", ".captions", ".cap")


def contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """The subfolders and the files of a folder, sorted, without hidden ones."""
    found = entries(folder)
    return [folder / name for name, is_dir in found if is_dir], [folder / name for name, is_dir in found if not is_dir]


def files_below(folder: Path) -> list[Path]:
    """At any depth, as absolute paths. A folder's own files come before those of its subfolders."""
    files = walk(Path(os.path.abspath(folder)), {os.path.realpath(folder.absolute().parent)})
    return sorted(files, key=lambda file: file.parts[:-1])


def read_classes(root: Path, below: Mapping[Path, list[Path]]) -> Annotations:
    """The media among the files `below` each subfolder, labelled with that subfolder's name."""
    start, rows = len(os.path.abspath(root)), []
    media = {folder.name: [file for file in files if is_media_name(file.name)] for folder, files in below.items()}
    for name, files in media.items():
        label = unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters.
        rows += [Row(str(file), str(file)[start:].lstrip(os.sep), file=file, label=label) for file in files]
    empty, full = [name for name in media if not media[name]], [name for name in media if media[name]]
    if len(full) == 1 and MEDIA_FOLDER.search(full[0]):
        raise Unlabelled(f"{root} has media only in {full[0]}, which is no class. Give an annotation file.")
    if full and empty:
        logger.warning("%s: these folders hold no media and are no classes: %s.", root, ", ".join(empty[:10]))
    if full and (loose := [file.name for file in contents(root)[1] if is_media_name(file.name)]):
        logger.warning("%s: %d files in no class folder are left out, such as %s.", root, len(loose), loose[0])
    return Annotations("label", rows, class_file=find_class_file(Path(os.path.abspath(root))))


def sidecars(files: list[Path]) -> dict[Path, Path | None]:
    """For each `a.jpg` among these files, its `a.txt`, `a.caption` or `a.jpg.txt`. Empty unless most have one."""
    texts, found = {str(file).lower(): file for file in files if file.suffix.lower() in _SIDECARS}, {}
    for file in (file for file in files if texts and is_media_name(file.name)):
        names = (f"{stem}{suffix}".lower() for suffix in _SIDECARS for stem in (file.with_suffix(""), file))
        found[file] = next((texts[name] for name in names if name in texts), None)
    return found if 2 * sum(map(bool, found.values())) >= len(found) else {}


def read_sidecars(source: Source) -> Annotations:
    """Each line of a caption file is a caption."""
    rows = []
    for file, text in sidecars(files_below(source.path)).items():
        lines = numbered_lines(text, read_text(text, source.encoding)) if text else ()
        rows.append(Row(str(text or file), str(file), file=file, captions=tuple(line.strip() for _, line in lines)))
    return Annotations("captions", rows)


def is_img2dataset(folders: list[Path]) -> bool:
    """Whether these are numbered folders in which the pictures have a JSON file each."""
    numbered = [folder for folder in folders if folder.name != "_tmp"]
    if not numbered or not all(folder.name.isdigit() and len(folder.name) >= 5 for folder in numbered):
        return False
    return any(is_media_name(file.name) and file.with_suffix(".json").is_file() for file in contents(numbered[0])[1])


def read_img2dataset(source: Source, need: Need | None) -> Annotations:
    """The keys of each JSON file are columns. The text file holds one caption, which may have been corrected."""
    values = []
    for file in (file for file in files_below(source.path) if is_media_name(file.name)):
        notes, text = file.with_suffix(".json"), file.with_suffix(".txt")
        value = json_value(notes, read_text(notes, source.encoding)) if notes.is_file() else {}
        caption = {"caption": read_text(text, source.encoding)} if text.is_file() else {}
        values.append((str(notes), value | caption | {"file": file} if isinstance(value, dict) else value))
    return objects.read(source, values, need)
