"""WebDataset shards: tars in which the files `key.jpg`, `key.txt` and so on make a sample.

Headers and texts are read once. Images and clips stay in the tar, and records say where.
"""

import os
import posixpath
import re
import tarfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from uniperceiver.data.class_names import find_class_file
from uniperceiver.data.columns import UnknownColumns, field_name
from uniperceiver.data.formats import objects
from uniperceiver.data.formats.json_text import json_value
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import MEDIA_KINDS, Annotations, Unlabelled, is_media_name, plain
from uniperceiver.errors import InputError
from uniperceiver.inputs.members import Extent, member
from uniperceiver.textfiles import decode_text

MAX_TEXT_BYTES = 10_000_000

_TEXT = {"txt", "text", "transcript", "caption", "cls", "cls2", "class", "label", "id", "json"}
# Hidden files, what macOS adds, WebDataset's own `__metadata__`, and notes for people.
_NO_SAMPLE = re.compile(r"(?:\A|/)(?:\.|__MACOSX/|__[^/]*__(?:/|\Z)|(?i:readme|licen[cs]e)\.(?:txt|md)\Z)")
_FILE = "image or video"  # The column that stands for a sample's media, whatever their extension.

_Parts = dict[str, tuple[str, Extent]]
"""The name and extent of each file of a sample, by its extension in lower case."""


def read(source: Source, need: Need | None) -> Annotations:
    """One shard. A sample's columns are its texts by their extensions, and the keys of its JSON."""
    shard, mapping = source.path, {field_name(field): column for field, column in source.columns.items()}
    if not shard.is_file() or not os.access(shard, os.R_OK):
        raise InputError(f"{shard} is not a regular file that may be read. Save it to disk, or check its permissions.")
    samples: dict[str, _Parts] = {}
    with shard.open("rb", buffering=4096) as stream:
        for name, extent in list_tar(shard, stream).items():
            if (dot := name.find(".", name.rfind("/") + 1)) > 0 and not _NO_SAMPLE.search(name):
                samples.setdefault(name[:dot], {})[name[dot + 1 :].lower()] = name, extent
        values = {key: _values(source, stream, parts) for key, parts in samples.items()}
    extensions = [name for name, _ in Counter(name for parts in samples.values() for name in parts).most_common()]
    chosen = re.findall(r"[^,;. ][^,; ]*", mapping.pop("file", "").lower())
    media = [name for name in chosen or extensions if name in extensions and (chosen or is_media_name(f".{name}"))]
    if samples and not media and (chosen or need in MEDIA_KINDS):
        raise InputError(
            f"{shard} has no {' or '.join(chosen) or _FILE} in its samples, only {', '.join(extensions[:20])}. "
            "Give the extension of the images or videos in COLUMNS, as in {file: jpg}."
        )
    media = media if need in (None, *MEDIA_KINDS) else []
    usual = {"captions" if media else "texts": "txt", "label": "cls"}
    mapping = {field: name for field, name in usual.items() if name in {*extensions} - {*mapping.values()}} | mapping
    for key, value in values.items() if media else ():
        value[_FILE] = _file(shard, key, samples[key], media, is_chosen=bool(chosen))
        # A text file has a caption or an answer to a line, unless it repeats the one caption of img2dataset's JSON.
        for name in samples[key].keys() & {mapping.get("captions", "caption"), mapping.get("answers")} & value.keys():
            if "json" not in samples[key] or str(value[name]).strip() != str(value.get("caption")).strip():
                value[name] = [line for line in str(value[name]).split("\n") if line.strip()]
    source = replace(source, columns=mapping | ({"file": _FILE} if media else {}))
    try:
        found = objects.read(source, [(f"{shard}, sample {key}", value) for key, value in values.items()], need)
    except UnknownColumns as error:  # Among other shards, one with no captions at all is left out with a notice.
        raise Unlabelled(str(error)) from error
    return replace(found, class_file=find_class_file(shard.parent))


def _values(source: Source, stream: BinaryIO, parts: _Parts) -> dict[str, Any]:
    asked = {
        plain(name)
        for field, names in source.columns.items()
        if field_name(field) != "file"
        for name in names.split(",")
    }
    values: dict[str, Any] = {}
    for extension, (name, extent) in parts.items():
        if (last := extension.rpartition(".")[2]) in _TEXT or plain(extension) in asked:
            if extent.size > MAX_TEXT_BYTES:
                raise InputError(f"{source.path}: {name} is above the limit of {MAX_TEXT_BYTES:,} bytes for a text.")
            stream.seek(extent.offset)
            text = decode_text(file := f"{source.path}/{name}", stream.read(extent.size), source.encoding)
            value = json_value(file, text) if last == "json" else text
            values = value | values if isinstance(value, dict) else values | {extension: value}
    return values


def _file(shard: Path, key: str, parts: _Parts, media: list[str], *, is_chosen: bool) -> Path:
    """Where the user has chosen the extensions in `media`, the first one present is meant."""
    present = [extension for extension in media if extension in parts]
    if not is_chosen:
        present = [extension for extension in present if "." not in extension] or present  # `jpg` before `seg.png`.
        if len(present) > 1:
            both = f"{shard}, sample {key}: has both {present[0]} and {present[1]}."
            raise InputError(f"{both} Choose in COLUMNS, as in {{file: {present[0]}}}.")
    name, extent = parts[present[0]] if present else (f"{key}.{media[0]}", None)
    return member(os.path.abspath(shard), name, extent)


def list_tar(path: Path, stream: BinaryIO) -> dict[str, Extent]:
    """The files of a tar in its order, by name. A tar that is cut off, damaged or compressed is an InputError."""
    again, tar = "Copy or download it again.", None
    length = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    try:
        entries = (tar := tarfile.TarFile(fileobj=stream)).getmembers()
    except (tarfile.TarError, ValueError) as error:
        cause = "cut off or damaged" if tar else "cut off, not a tar file, or compressed (if so, unpack it)"
        raise InputError(f"{path} is {cause if length else 'empty'}. {again}") from error
    # `tarfile` takes a damaged header, or a cut between two files, for the end of the archive.
    stream.seek(tar.offset)
    if tar.offset + tarfile.BLOCKSIZE > length:
        raise InputError(f"{path} is cut off. {again}")
    if any(chunk.strip(b"\0") for chunk in iter(lambda: stream.read(1 << 20), b"")):
        raise InputError(f"{path} is damaged at byte {tar.offset:,}, or has data after its end mark. {again}")
    files: dict[str, Extent] = {}
    for entry in entries:
        name, linked = _name(entry.name), files.get(_name(entry.linkname)) if entry.linkname else None
        if entry.issparse() or (entry.linkname and not (linked and entry.islnk())):
            raise InputError(f"{path}: {name} is a link or has holes. Use `tar --dereference`, without `--sparse`.")
        extent = linked or Extent(entry.offset_data, entry.size)
        if (linked or entry.isfile()) and files.setdefault(name, extent) != extent:
            raise InputError(f"{path} holds {name} twice. Give each sample of a shard its own key.")
    return files


def _name(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")
