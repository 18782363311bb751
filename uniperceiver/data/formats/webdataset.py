"""WebDataset shards: tars in which the files `key.jpg`, `key.txt` and so on make a sample.

Headers and texts are read once. Images and clips stay in the tar, and records say where.
"""

import os
import posixpath
import re
import tarfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from uniperceiver.data.class_names import find_class_file
from uniperceiver.data.columns import Columns, choose_columns, field_name, unknown_columns
from uniperceiver.data.formats.json_text import json_values
from uniperceiver.data.formats.objects import MAX_KEYS
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import MEDIA_KINDS, Annotations, Row, is_media_name, plain
from uniperceiver.data.split_names import split_name
from uniperceiver.errors import InputError
from uniperceiver.inputs.members import Extent, member
from uniperceiver.progress import track
from uniperceiver.textfiles import decode_text

MAX_TEXT_BYTES = 10_000_000

_TEXT = {"txt", "text", "transcript", "caption", "cls", "cls2", "class", "label", "id", "json"}
# Hidden files, what macOS adds, WebDataset's own `__metadata__`, and notes for people.
_NO_SAMPLE = re.compile(r"(?:\A|/)(?:\.|__MACOSX/|__[^/]*__(?:/|\Z)|(?i:readme|licen[cs]e)\.(?:txt|md)\Z)")
_FILE = "image or video"  # The column that stands for a sample's media, whatever their extension.
_PACKERS = {b"\x1f\x8b": "gzip", b"BZh9": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


class _Sample(NamedTuple):
    parts: dict[str, tuple[str, Extent]]
    """Each file's name and extent, by its extension in lower case."""
    values: dict[str, Any]
    """Its texts by their extensions, and what its JSON holds by key."""


class _Layout(NamedTuple):
    names: list[str]
    columns: Columns
    media: list[str]
    """The extensions that the image or video may have, the preferred first."""


def read(source: Source, shards: Mapping[Path, str | None], need: Need | None) -> Annotations:
    """`shards` gives the split of each. Those of another split than the one asked for are not opened."""
    wanted = [shard for shard, split in shards.items() if source.split and split == split_name(source.split)]
    # Test shards often have no labels, so the kind is not judged by them.
    ordered = sorted(wanted or shards, key=lambda shard: shards[shard] != "train")
    mapping, layout, rows = {field_name(field): column for field, column in source.columns.items()}, None, []
    for shard in track(ordered, "Reading shards"):
        if samples := _samples(shard, mapping, source.encoding):
            layout, place = _layout(shard, list(samples.values()), mapping, need, layout), os.path.abspath(shard)
            for key, sample in samples.items():
                rows.append(row := _row(f"{shard}, sample {key}", place, key, sample, layout, "file" in mapping))
                row.split = row.split or shards[shard]
    kind = layout.columns.kind if layout else need or "captions"
    return Annotations(kind, rows, class_file=find_class_file(next(iter(shards)).parent))


def list_tar(path: Path, stream: BinaryIO) -> dict[str, Extent]:
    """The files of a tar in its order, by name. A tar that is cut off, damaged or compressed is an InputError."""
    again, head, tar = "Copy or download it again.", stream.read(8), None
    for packer in (name for signature, name in _PACKERS.items() if head.startswith(signature)):
        raise InputError(f"{path} is compressed, so it cannot be read in any order. Unpack it with `{packer} -d`.")
    length = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    try:
        entries = (tar := tarfile.TarFile(fileobj=stream)).getmembers()
    except (tarfile.TarError, ValueError) as error:
        cause = "cut off or damaged" if tar else "not a tar file, or cut off" if head else "empty"
        raise InputError(f"{path} is {cause}. {again}") from error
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


def _samples(shard: Path, mapping: Mapping[str, str], encoding: str | None) -> dict[str, _Sample]:
    asked = {plain(name) for field, names in mapping.items() if field != "file" for name in names.split(",")}
    samples: dict[str, _Sample] = {}
    if not shard.is_file() or not os.access(shard, os.R_OK):
        raise InputError(f"{shard} is not a regular file that may be read. Save it to disk, or check its permissions.")
    with shard.open("rb", buffering=4096) as stream:
        for name, extent in list_tar(shard, stream).items():
            if (dot := name.find(".", name.rfind("/") + 1)) < 0 or _NO_SAMPLE.search(name):
                continue
            sample, extension = samples.setdefault(name[:dot], _Sample({}, {})), name[dot + 1 :].lower()
            sample.parts[extension] = name, extent
            if extension.rpartition(".")[2] not in _TEXT and plain(extension) not in asked:
                continue
            if extent.size > MAX_TEXT_BYTES:
                raise InputError(f"{shard}: {name} is above the limit of {MAX_TEXT_BYTES:,} bytes for a text.")
            stream.seek(extent.offset)
            text = decode_text(file := f"{shard}/{name}", stream.read(extent.size), encoding)
            if extension.rpartition(".")[2] != "json":
                sample.values[extension] = text
                continue
            for _, value in json_values(file, text):
                for key, item in value.items() if isinstance(value, dict) else [(extension, value)]:
                    sample.values.setdefault(key, item)
    return samples


def _layout(
    shard: Path, samples: list[_Sample], mapping: Mapping[str, str], need: Need | None, before: _Layout | None
) -> _Layout:
    """A shard that lacks a field altogether is read like the one `before` it, and its samples count as incomplete."""
    keys = list(dict.fromkeys(key for sample in samples for key in sample.values))
    if len(keys) > MAX_KEYS:
        raise InputError(f"{shard}: the samples have more than {MAX_KEYS} different keys. Use the same in each.")
    extensions = [name for name, _ in Counter(name for each in samples for name in each.parts).most_common()]
    need = before.columns.kind if before else need
    if "file" in mapping:
        media = [name.strip(" .").lower() for name in re.split("[,;]", mapping["file"])]
    else:
        media = [name for name in extensions if is_media_name(f".{name}")]
    has_media = not set(media).isdisjoint(extensions) and need in (None, *MEDIA_KINDS)
    usual = {"captions" if has_media else "texts": "txt", "label": "cls"}
    usual = {field: name for field, name in usual.items() if name in keys and name not in mapping.values()}
    given = usual | dict(mapping) | {"file": _FILE}
    names = [_FILE, *keys]
    rows = [[None, *map(sample.values.get, keys)] for sample in samples[:100]]
    # With no media, a key that names a file is one more thing said about a text.
    kinds: list[Need | None] = [need] if has_media or need else ["labelled_text", "text"]
    if has_media or (need not in MEDIA_KINDS and (need or "file" not in mapping)):
        for kind in kinds:
            if columns := choose_columns(names, rows, given, kind):
                return _Layout(names, columns, media)
    if before:
        return before
    if not has_media and (need in MEDIA_KINDS or "file" in mapping):
        raise InputError(
            f"{shard} has no {mapping.get('file', _FILE)} in its samples, only {', '.join(extensions[:20])}. "
            "Give the extension of the images or videos in COLUMNS, as in {file: jpg}."
        )
    others = {field: name for field, name in mapping.items() if field != "file"}
    raise unknown_columns(str(shard), list(dict.fromkeys([*extensions, *keys])), others, need)


def _row(origin: str, place: str, key: str, sample: _Sample, layout: _Layout, chosen: bool) -> Row:
    """`chosen` says that the user listed the media's extensions, so that the first one present is meant."""
    row = layout.columns.row(Path(place), [_FILE, *map(sample.values.get, layout.names[1:])], origin)
    row.name = key
    if layout.columns.kind not in MEDIA_KINDS:
        return row
    present = [extension for extension in layout.media if extension in sample.parts]
    if not chosen:
        present = [extension for extension in present if "." not in extension] or present  # `jpg` before `seg.png`.
        if len(present) > 1:
            raise InputError(
                f"{origin}: has both {present[0]} and {present[1]}. Choose in COLUMNS, as in {{file: {present[0]}}}."
            )
    row.name, extent = sample.parts[present[0]] if present else (f"{key}.{layout.media[0]}", None)
    row.file = member(place, row.name, extent)
    # A text file has a caption or an answer to a line, unless it repeats the one caption of img2dataset's JSON.
    for field in ("captions", "answers"):
        in_file = any(layout.names[at] in sample.parts for at in layout.columns.positions.get(field, ()))
        if in_file and ("json" not in sample.parts or row.captions != (str(sample.values.get("caption")).strip(),)):
            lines = (line.strip() for text in getattr(row, field) for line in text.split("\n"))
            setattr(row, field, tuple(filter(None, lines)))
    return row
