"""Which format a path has, and how the files of a folder or a pattern of shards make up one data set."""

import glob
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from braceexpand import braceexpand

from uniperceiver.data.class_names import find_class_file
from uniperceiver.data.columns import UnknownColumns
from uniperceiver.data.formats import folders, json, parquet, text, webdataset, workbook
from uniperceiver.data.formats.folders import contents
from uniperceiver.data.formats.json_text import JSON_SUFFIXES
from uniperceiver.data.locate import MEDIA_FOLDER, locate
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import MEDIA_KINDS, Annotations, Row, Unlabelled, is_media_name
from uniperceiver.data.split_names import SPLITS, split_name, splits_in
from uniperceiver.errors import InputError
from uniperceiver.progress import track

FORMATS = {
    **dict.fromkeys((".csv", ".tsv"), text.read),
    **dict.fromkeys(JSON_SUFFIXES, json.read),
    **dict.fromkeys((".xlsx", ".xlsm"), workbook.read),
    ".parquet": parquet.read,
}
"""The reader for each suffix. A file with any other is text, known by its first lines."""

_TABLES = (".csv", ".tsv", *JSON_SUFFIXES)
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SPLIT_FOLDER = re.compile(r"(?:seg_)?([a-z]+?)[ _-]?(?:\d{4}|set|data|images)?")
_NOT_ANNOTATIONS = re.compile(r"(readme|licen[cs]e|classes|notes).*\.txt|(dataset_infos?|\d+_stats)\.json", re.I)

# Compressed ones count, so that they are refused by name rather than passed over.
TAR = re.compile(r"\.(?:tar(?:\.(?:gz|bz2|xz|zst))?|tgz)\Z", re.IGNORECASE)
_RANGE, _WILDCARD = re.compile(r"\{(\d+)\.\.(\d+)\}"), re.compile(r"[*?]|\[.+\]")
# `Path` has made one slash of the two, and DATA_ROOT may stand in front.
_ADDRESS = re.compile(r"(?:\A|/)((?:https?|s3|gs|hf|ftp|az|hdfs|ais):/|pipe:)")
# Tools leave counts and statistics beside their shards as `.json`, so only the other tables speak against shards.
_TABLE = re.compile(r"\.(?:csv|tsv|jsonl\w*|ndjson)\Z", re.IGNORECASE)
_MAY_ANNOTATE = re.compile(r"(?!_|.*stats\.|sizes\.|classes\.|readme|licen[cs]e).*\.(?:json|txt)", re.IGNORECASE)
_MOST_SHARDS = 1_000_000

logger = logging.getLogger(__name__)


def read_source(source: Source, need: Need | None) -> Annotations:
    """The rows of a file, a folder or a set of shards."""
    if shards := _find_shards(source.path):
        return _join(source, shards, need)
    return _read_part(source, need)


def _read_part(source: Source, need: Need | None) -> Annotations:
    if not os.path.exists(path := source.path):
        raise InputError(f"{path} does not exist. Check the path.")
    if is_media_name(path.name) and not path.is_dir():
        raise InputError(f"{path} is an image or a video. Give an annotation file, or a folder of class folders.")
    read_file = webdataset.read if TAR.search(path.name) else FORMATS.get(path.suffix.lower(), text.read)
    annotations = _read_folder(source, need) if path.is_dir() else read_file(source, need)
    if need not in (None, annotations.kind) and annotations.rows:
        raise InputError(f"{path} has records of the kind {annotations.kind!r}, but this task needs {need!r}.")
    return annotations


def _read_folder(source: Source, need: Need | None) -> Annotations:
    root = source.path
    inner, files = contents(root)
    files = [file for file in files if not _NOT_ANNOTATIONS.fullmatch(file.name)]
    if folders.is_img2dataset(inner):
        return folders.read_img2dataset(source, need)
    tables, splits, labels = _tables(files), _split_folders(source, inner), need in (None, "label")
    if metadata := [file for file in tables if file.stem.lower() == "metadata"]:
        tables = metadata
    is_coco = (root / "annotations").is_dir()
    named = [folder for folder in inner if not MEDIA_FOLDER.search(folder.name)]

    # Subfolders say more than a stray table beside them.
    if inner and not (metadata or splits or is_coco) and (len(named) > 1 or not tables):
        below = {folder: folders.files_below(folder) for folder in inner}
        if not tables and (described := _read_metadata(source, below, need)):
            return described
        if labels and len(inner) > 1 and (classes := folders.read_classes(root, below)).rows:
            return classes
    if labels and not metadata and any(len(contents(folder)[0]) > 1 for folder in splits):
        return _join(source, splits, need)

    if need == "text" and not tables:
        texts = [file for file in files if file.suffix.lower() in (".txt", ".tokens", ".raw")]
        return _join(source, {file: min(splits_in(file.stem), default=None) for file in texts}, need)
    if by_split := {file: min(splits_in(file.stem)) for file in tables if len(splits_in(file.stem)) == 1}:
        return _join(source, by_split, need)
    if len(tables) == 1 or (tables and all(file.suffix.lower() == ".parquet" for file in tables)):
        return _join(source, dict.fromkeys(tables), need)
    if splits and not is_coco:
        return _join(source, splits, need)
    if tables:
        raise InputError(f"{root} has several annotation files: {', '.join(f.name for f in tables[:10])}. Give one.")
    if is_coco:
        raise InputError(f"{root} has a folder of annotations. Give one of the files in {root / 'annotations'}.")

    if need in (None, "captions") and (captions := folders.read_sidecars(source)).rows:
        return captions
    if len(texts := [file for file in files if file.suffix.lower() == ".txt"]) == 1:
        return _join(source, {texts[0]: None}, need)
    if len(inner) == 1 and not inner[0].is_symlink():  # An unpacked archive, `images/` around classes, or `data/`.
        within, loose = contents(inner[0])
        if within or _find_shards(inner[0]) or any(file.suffix.lower() == ".parquet" for file in loose):
            return read_source(replace(source, path=inner[0]), need)
    if labels and (classes := folders.read_classes(root, {each: folders.files_below(each) for each in inner})).rows:
        return classes
    layout = "an annotation file" + ", or a folder with a folder per class" * labels
    raise Unlabelled(f"{root} is a folder with no annotations. Give {layout}.")


def _read_metadata(source: Source, below: Mapping[Path, list[Path]], need: Need | None) -> Annotations | None:
    """Hugging Face's layout, in which each folder of media has a metadata file. None unless most have."""
    found = {folder: [file for file in files if file.name in _METADATA] for folder, files in below.items()}
    bare = [folder.name for folder in below if not found[folder] and any(is_media_name(f.name) for f in below[folder])]
    if sum(map(bool, found.values())) < max(len(bare), 1):
        return None
    try:
        annotations = _join(source, {file: None for files in found.values() for file in files}, need)
    except UnknownColumns:
        return None
    if bare:
        logger.warning("%s: these folders have no metadata file and are left out: %s.", source.path, ", ".join(bare))
    return annotations


def _tables(files: list[Path]) -> list[Path]:
    """The annotation files of a folder. A workbook often lies beside the CSV or the captions that were made of it."""
    tables = [file for file in files if file.suffix.lower() in _TABLES]
    tables += [file for file in files if file.name.lower() == "captions.txt" or file.name.endswith(".token.txt")]
    if any(file.name.endswith("_questions.json") for file in tables):  # Either half of a VQA set brings the other.
        tables = [file for file in tables if not file.name.endswith("_annotations.json")]
    if tables or folders.sidecars(files):
        return tables
    return [file for file in files if file.suffix.lower() in FORMATS]


def _split_folders(source: Source, inner: list[Path]) -> dict[Path, str]:
    names = {folder: _SPLIT_FOLDER.fullmatch(folder.name.casefold()) for folder in inner}
    splits = {folder: split for folder, name in names.items() if name and (split := split_name(name[1])) in SPLITS}
    # One folder called "test" among many is a class. Beside "train" it is a split.
    if "train" not in splits.values() and len(splits) < len(inner):
        splits = {}
    elif len(splits) == 1 < len(inner):
        within, files = contents(min(splits))
        if not within and not any(file.suffix.lower() in (".txt", ".tar", *FORMATS) for file in files):
            splits = {}  # Trains, among other vehicles.
    if source.split and (own := source.path / source.split) in inner and contents(own)[0]:
        splits[own] = split_name(source.split)
    return splits


def _join(source: Source, parts: Mapping[Path, str | None], need: Need | None) -> Annotations:
    """Join files or folders, each of which may be a split. The first decides the kind, so training data leads."""
    wanted = {part: split for part, split in parts.items() if source.split and split == split_name(source.split)}
    rows: list[Row] = []
    class_file, by_id = find_class_file(source.path) if source.path.is_dir() else None, False
    for part, split in track(sorted((wanted or parts).items(), key=lambda item: item[1] != "train"), "Reading"):
        try:
            found = (read_source if part.is_dir() else _read_part)(replace(source, path=part, split=None), need)
        except Unlabelled as error:
            if not rows or (isinstance(error, UnknownColumns) and not str(split).startswith("test")):
                raise
            logger.warning("%s is unlabelled, so it is left out. %s", f"The {split} split" if split else part, error)
            continue
        need, class_file, by_id = found.kind if found.rows else need, found.class_file or class_file, found.by_id
        for row in found.rows:
            row.split = row.split or split
        if need in MEDIA_KINDS:
            locate(found.rows, part, source.media)
        rows += found.rows
    return Annotations(need or "text", rows, by_id, class_file if need == "label" else None)


def _find_shards(path: Path) -> dict[Path, str | None]:
    """The shards that `path` names, in order, and the split of each. There are none if it is another kind of source.

    As with tables, a name gives a split only among others or in a folder: `val.tar` alone can be trained on.
    """
    shards = _tars(path) if os.path.exists(path) else _expand(path)
    in_several, splits = len({shard.parent for shard in shards}) > 1, {}
    for shard in shards:
        named = splits_in(shard.name) or (splits_in(shard.parent.name) if in_several else set())
        splits[shard] = min(named) if len(named) == 1 else None
    return splits if os.path.isdir(path) or len(set(splits.values())) > 1 else dict.fromkeys(shards)


def _tars(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if TAR.search(path.name) else []
    folders, files = contents(path)
    tars = [file for file in files if TAR.search(file.name)]
    # An archive that lies beside what was unpacked from it is no shard. img2dataset works in `_tmp`.
    if any(folder.name[0] != "_" for folder in folders) or any(is_media_name(file.name) for file in files):
        return []
    is_described = len(tars) == 1 and any(_MAY_ANNOTATE.fullmatch(file.name) for file in files)
    return [] if is_described or any(_TABLE.search(file.name) for file in files) else tars


def _expand(path: Path) -> list[Path]:
    pattern, shards = str(path), []
    if address := _ADDRESS.search(path.as_posix()):
        raise InputError(
            f"Data is not fetched from URLs or pipes ({address[1].rstrip('/')}...). "
            "Download it, or mount its bucket, and give the local path."
        )
    if pattern.count("{") != pattern.count("}") or not (_WILDCARD.search(pattern) or "{" in pattern):
        return []
    if any(abs(int(last) - int(first)) > _MOST_SHARDS for first, last in _RANGE.findall(pattern)):
        raise InputError(f"{path} names more than {_MOST_SHARDS:,} shards. Check the range.")
    for name in braceexpand(pattern, escape=False):
        matches = [name] if os.path.exists(name) else sorted(filter(os.path.isfile, glob.glob(name, recursive=True)))
        found = [tar for each in matches for tar in _tars(Path(each))]
        if not (found := found or [Path(each) for each in matches if each.lower().endswith(".parquet")]):
            if _WILDCARD.search(name) or matches:
                raise InputError(f"{name} does not exist as a shard, and matches no .tar or .parquet file. Check it.")
            raise InputError(f"{name} does not exist, though {path} includes it. Check the range and its zeros.")
        shards += found
    return shards
