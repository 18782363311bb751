"""Choosing the reader for a file or a folder."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from uniperceiver.data.entries import MEDIA_KINDS, Entry, Reading, is_media_name
from uniperceiver.data.jsonfiles import JSON_SUFFIXES, is_json
from uniperceiver.data.locate import MEDIA_FOLDER, locate
from uniperceiver.data.read_folders import contents, read_caption_files, read_class_folders
from uniperceiver.data.read_json import read_json
from uniperceiver.data.read_labels import name_labels
from uniperceiver.data.read_lines import read_headerless, read_plain_text
from uniperceiver.data.read_shards import read_shards
from uniperceiver.data.read_splits import SPLITS, select_split, split_name, splits_in
from uniperceiver.data.read_tables import find_header, read_table
from uniperceiver.data.records import Need, Source
from uniperceiver.data.shard_names import find_shards
from uniperceiver.errors import InputError
from uniperceiver.textfiles import read_text

logger = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
_SPLIT_FOLDER = re.compile(r"(?:seg_)?([a-z]+?)[ _-]?(?:\d{4}|set|data|images)?")
_NOT_ANNOTATIONS = re.compile("readme|licen[cs]e|classes|notes", re.IGNORECASE)
# The makers' own token file has five captions for this name, which is in no split and has no image.
_FLICKR8K_STRAY = "2258277193_586949ec62.jpg.1"


def read_source(source: Source, need: Need | None) -> Reading:
    """The entries of the split asked for, with their files found and their labels named."""
    reading = _read_any(source, need)
    if not reading.entries:
        raise InputError(f"{source.path} has no records. Check that it is the right file, and complete.")
    entries = [entry for entry in reading.entries if entry.name != _FLICKR8K_STRAY]
    if len(entries) < len(reading.entries):
        logger.warning("%s: %s is skipped, because Flickr8k has no such image.", source.path, _FLICKR8K_STRAY)
    entries = select_split(entries, source)
    if reading.kind in MEDIA_KINDS:
        locate(entries, source.path, source.media)
    if reading.kind in ("label", "labelled_text") and (names := source.label_names or reading.class_file):
        name_labels(entries, names, required=source.label_names is not None)
    return replace(reading, entries=entries)


def _read_any(source: Source, need: Need | None) -> Reading:
    if shards := find_shards(source.path):
        return read_shards(source, shards, need)
    return _read_folder(source, need) if source.path.is_dir() else _read_file(source, need)


def _read_file(source: Source, need: Need | None) -> Reading:
    path = source.path
    if is_media_name(path.name):
        raise InputError(
            f"{path} is an image or a video. Give an annotation file, or a folder with a folder per class."
        )
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    if need != "text" and text.startswith("```"):  # Pasted from a chat or a README. The lines keep their numbers.
        text = re.sub(r"\A```\w*", "", text.rstrip().removesuffix("```"))
    if is_json(path, text):
        return read_json(source, text, need)
    is_table = path.suffix.lower() in _TABLE_SUFFIXES or bool(source.columns)
    if need == "text" and not is_table:
        return read_plain_text(path, text)
    header = find_header(source, text, need)
    if header and (is_table or header.columns.kind != "text"):
        return read_table(path, text, header)
    return read_headerless(source, text, need)


def _split_of(folder: Path) -> str | None:
    match = _SPLIT_FOLDER.fullmatch(folder.name.casefold())
    return split_name(match[1]) if match and split_name(match[1]) in SPLITS else None


def _is_labelled(folder: Path) -> bool:
    folders, files = contents(folder)
    return bool(folders) or any(file.suffix.lower() in (".txt", ".tar", *_TABLE_SUFFIXES) for file in files)


def _read_folder(source: Source, need: Need | None) -> Reading:
    root = source.path
    folders, files = contents(root)
    tables = [file for file in files if file.suffix.lower() in _TABLE_SUFFIXES]
    tables += [file for file in files if file.name.lower() == "captions.txt" or file.name.endswith(".token.txt")]
    metadata = [file for file in tables if file.stem.lower() == "metadata"]
    split_folders = {folder: split for folder in folders if (split := _split_of(folder))}
    # One folder called "test" among many is a class. Beside "train" it is a split.
    if "train" not in split_folders.values() and len(split_folders) < len(folders):
        split_folders = {}
    elif len(split_folders) == 1 < len(folders) and not _is_labelled(next(iter(split_folders))):
        split_folders = {}  # Trains, among other vehicles.
    if source.split and (own := root / source.split) in folders and contents(own)[0]:
        split_folders[own] = split_name(source.split)
    classes = [folder for folder in folders if not MEDIA_FOLDER.search(folder.name.lower())]
    has_classes = need in (None, "label") and not split_folders and (len(classes) > 1 or not tables)
    has_classes = has_classes and not (root / "annotations").is_dir()

    if has_classes and not metadata and len(folders) > 1 and (reading := read_class_folders(root)).entries:
        return _unless_one_class(reading, source)
    if need in (None, "label") and not metadata and any(len(contents(folder)[0]) > 1 for folder in split_folders):
        return _read_parts(source, dict(split_folders), need)
    by_split = {file: min(splits_in(file.stem)) for file in tables if len(splits_in(file.stem)) == 1}
    if need == "text" and not tables:
        texts = [file for file in files if file.suffix.lower() in (".txt", ".tokens", ".raw")]
        return _read_parts(source, {file: min(splits_in(file.stem), default=None) for file in texts}, need)
    if by_split and not metadata:
        return _read_parts(source, dict(by_split), need)
    if len(metadata or tables) == 1:
        return _read_parts(source, {(metadata or tables)[0]: None}, need)
    if split_folders and not (root / "annotations").is_dir():
        return _read_parts(source, dict(split_folders), need)
    if tables:
        raise InputError(
            f"{root} has several annotation files: {', '.join(file.name for file in tables[:10])}. Give one."
        )
    if (root / "annotations").is_dir():
        raise InputError(f"{root} has a folder of annotations. Give one of the files in {root / 'annotations'}.")
    if need in (None, "captions") and (reading := read_caption_files(root)).entries:
        return reading
    texts = [file for file in files if file.suffix.lower() == ".txt" and not _NOT_ANNOTATIONS.match(file.name)]
    if len(texts) == 1:
        return _read_parts(source, {texts[0]: None}, need)
    # An unpacked archive, or `images/` around the classes.
    if len(folders) == 1 and not folders[0].is_symlink() and (contents(folders[0])[0] or find_shards(folders[0])):
        return _read_any(replace(source, path=folders[0]), need)
    if need in (None, "label") and (reading := read_class_folders(root)).entries:
        return _unless_one_class(reading, source)
    layout = "an annotation file" + (", or a folder with a folder per class" if need in (None, "label") else "")
    raise _Unlabelled(f"{root} is a folder with no annotations. Give {layout}.")


class _Unlabelled(InputError):
    """A folder of media with nothing said about them, as test folders often are."""


def _unless_one_class(reading: Reading, source: Source) -> Reading:
    labels = {entry.label or "" for entry in reading.entries}
    if len(labels) == 1 and MEDIA_FOLDER.search(min(labels).lower()):
        raise _Unlabelled(f"{source.path} has media only in {min(labels)}, which is no class. Give an annotation file.")
    return reading


def _read_parts(source: Source, parts: dict[Path, str | None], need: Need | None) -> Reading:
    """Join files or folders, each of which may be a split."""
    if wanted := {part: split for part, split in parts.items() if source.split and split == split_name(source.split)}:
        parts = dict(wanted)
    entries: list[Entry] = []
    class_file, by_id = None, False
    for part, split in sorted(parts.items(), key=lambda item: item[1] != "train"):
        inner = replace(source, path=part, split=None)
        try:
            reading = _read_any(inner, need)
        except _Unlabelled:
            if not entries:
                raise
            logger.warning("%s has no annotations or class folders, so it is left out.", part)
            continue
        need, class_file, by_id = reading.kind, class_file or reading.class_file, reading.by_id
        for entry in reading.entries:
            entry.split = entry.split or split
        if need in MEDIA_KINDS:
            locate(reading.entries, part, source.media)
        entries += reading.entries
    return Reading(need or "text", entries, by_id, class_file)
