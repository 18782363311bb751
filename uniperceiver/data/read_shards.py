"""WebDataset shards: tars in which the files `key.jpg`, `key.txt` and so on make a sample.

Headers and texts are read once. Images and clips stay in the tar, and records say where.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tqdm import tqdm

from uniperceiver.data.columns import Columns, choose_columns, field_name, unknown_columns
from uniperceiver.data.entries import MEDIA_KINDS, Entry, Reading, is_media_name, plain
from uniperceiver.data.jsonfiles import parse_json
from uniperceiver.data.read_json import MAX_KEYS
from uniperceiver.data.read_labels import find_class_file
from uniperceiver.data.read_splits import split_name, splits_in
from uniperceiver.data.records import Need, Source
from uniperceiver.data.tars import list_tar
from uniperceiver.errors import InputError
from uniperceiver.processing.members import Extent, Member, member
from uniperceiver.textfiles import decode_text

MAX_TEXT_BYTES = 10_000_000

_TEXT = {"txt", "text", "transcript", "caption", "cls", "cls2", "class", "label", "id", "json"}
# Hidden files, what macOS adds, WebDataset's own `__metadata__`, and notes for people.
_NO_SAMPLE = re.compile(r"(?:\A|/)(?:\.|__MACOSX/|__[^/]*__(?:/|\Z)|(?i:readme|licen[cs]e)\.(?:txt|md)\Z)")
_FILE = "image or video"  # The column that stands for a sample's media, whatever their extension.


class _Sample(NamedTuple):
    key: str
    parts: dict[str, tuple[str, Extent]]
    """Each file's name and extent, by its extension in lower case."""
    values: dict[str, Any]
    """Its texts by their extensions, and what its JSON holds by key."""


class _Layout(NamedTuple):
    names: list[str]
    columns: Columns
    media: list[str]
    """The extensions that the image or video may have, the preferred first."""


def read_shards(source: Source, shards: Sequence[Path], need: Need | None) -> Reading:
    """An entry for each sample. Shards that are named after another split than the one asked for are not opened."""
    splits = _splits(source.path, shards)
    wanted = [shard for shard in shards if source.split and splits[shard] == split_name(source.split)]
    # Test shards often have no labels, so the kind is not judged by them.
    ordered = sorted(wanted or shards, key=lambda shard: splits[shard] != "train")
    mapping = {field_name(field): column for field, column in source.columns.items()}
    entries: list[Entry] = []
    layout = None
    for shard in tqdm(ordered, "Reading shards", leave=False, delay=2, disable=None):
        place = os.path.abspath(shard)
        if samples := _read_samples(shard, place, mapping):
            layout = _choose_layout(shard, samples, mapping, need, layout)
            entries += [_entry(shard, place, sample, layout, "file" in mapping, splits[shard]) for sample in samples]
    kind = layout.columns.kind if layout else need or "captions"
    return Reading(kind, entries, class_file=find_class_file(shards[0].parent))


def _splits(path: Path, shards: Sequence[Path]) -> dict[Path, str | None]:
    """As with tables, a name gives a split only among others or in a folder: `val.tar` alone can be trained on."""
    splits: dict[Path, str | None] = {}
    in_several = len({shard.parent for shard in shards}) > 1
    for shard in shards:
        named = splits_in(shard.name) or (splits_in(shard.parent.name) if in_several else set())
        splits[shard] = min(named) if len(named) == 1 else None
    return splits if os.path.isdir(path) or len(set(splits.values())) > 1 else dict.fromkeys(shards)


def _read_samples(shard: Path, place: str, mapping: Mapping[str, str]) -> list[_Sample]:
    asked = {plain(name) for field, names in mapping.items() if field != "file" for name in names.split(",")}
    samples: dict[str, _Sample] = {}
    if not shard.is_file():
        raise InputError(f"{shard} is not a regular file. Shards are read in any order, so save it to disk.")
    try:
        with shard.open("rb", buffering=0) as stream:
            for name, extent in list_tar(shard, stream).items():
                dot = name.find(".", name.rfind("/") + 1)
                if dot < 0 or _NO_SAMPLE.search(name):
                    continue
                key, extension = name[:dot], name[dot + 1 :].lower()
                sample = samples.setdefault(key, _Sample(key, {}, {}))
                sample.parts[extension] = name, extent
                if extension.rpartition(".")[2] in _TEXT or plain(extension) in asked:
                    _add_values(sample.values, extension, member(place, name, extent), stream)
    except OSError as error:
        raise InputError(f"{shard} cannot be read: {error.strerror}.") from error
    return list(samples.values())


def _add_values(values: dict[str, Any], extension: str, file: Member, stream: BinaryIO) -> None:
    assert file.extent is not None
    if file.extent.size > MAX_TEXT_BYTES:
        raise InputError(f"{file} is larger than the limit of {MAX_TEXT_BYTES:,} bytes for a text. Split it.")
    stream.seek(file.extent.offset)
    text = decode_text(file, stream.read(file.extent.size))
    if extension.rpartition(".")[2] != "json":
        values[extension] = text
        return
    for _, value in parse_json(file, text):
        for key, item in value.items() if isinstance(value, dict) else [(extension, value)]:
            values.setdefault(key, item)


def _choose_layout(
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


def _entry(shard: Path, place: str, sample: _Sample, layout: _Layout, chosen: bool, split: str | None) -> Entry:
    """`chosen` says that the user listed the media's extensions, so that the first one present is meant."""
    origin = f"{shard}, sample {sample.key}"
    entry = layout.columns.entry([_FILE, *map(sample.values.get, layout.names[1:])], origin)
    entry.name, entry.split = sample.key, entry.split or split
    if layout.columns.kind not in MEDIA_KINDS:
        return entry
    present = [extension for extension in layout.media if extension in sample.parts]
    if not chosen:
        present = [extension for extension in present if "." not in extension] or present  # `jpg` before `seg.png`.
        if len(present) > 1:
            raise InputError(
                f"{origin}: has both {present[0]} and {present[1]}. Choose in COLUMNS, as in {{file: {present[0]}}}."
            )
    entry.name, extent = sample.parts[present[0]] if present else (f"{sample.key}.{layout.media[0]}", None)
    entry.file = member(place, entry.name, extent)
    # A text file has a caption or an answer to a line, as it does beside an image in a folder.
    for field in ("captions", "answers"):
        if any(layout.names[at] in sample.parts for at in layout.columns.positions.get(field, ())):
            lines = (line.strip() for text in getattr(entry, field) for line in text.split("\n"))
            setattr(entry, field, tuple(filter(None, lines)))
    return entry
