"""JSON Lines, and JSON in the shapes that scripts and data frames write."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from uniperceiver.data.columns import choose_columns, unknown_columns
from uniperceiver.data.entries import (
    Entry,
    Reading,
    as_text,
    as_texts,
    by_plain_key,
    captions_or_labels,
    is_media_name,
    plain,
)
from uniperceiver.data.jsonfiles import parse_json
from uniperceiver.data.read_published import read_published
from uniperceiver.data.read_splits import SPLITS, split_name
from uniperceiver.data.records import Need, Source
from uniperceiver.errors import InputError

MAX_KEYS = 1000
_WRAPPERS = ("images", "videos", "annotations", "data", "items", "records", "rows", "samples", "questions", "results")
_NOT_DATA = ("info", "licenses", "categories", "meta", "metadata")

_Rows = Sequence[tuple[str, Any]]


def read_json(source: Source, text: str, need: Need | None) -> Reading:
    """Read a file of one JSON value, or of one value to a line."""
    values = parse_json(source.path, text)
    if len(values) == 1 and isinstance(values[0][1], list | dict):
        line, value = values[0]
        is_row = source.path.suffix.lower() != ".json" and isinstance(value, dict)
        if not (is_row and any(map(is_media_name, value.values()))):
            return _read_value(source, value, str(source.path), need, depth=0)
    return _read_rows(source, [(f"{source.path}, line {line}", value) for line, value in values], need)


def _read_value(source: Source, value: Any, where: str, need: Need | None, depth: int) -> Reading:
    if isinstance(value, list):
        return _read_rows(source, [(f"{where}, entry {at}", row) for at, row in enumerate(value, 1)], need)
    if not isinstance(value, dict) or depth > 3:
        raise InputError(f"{where}: expected a list of objects, or an object that maps files to texts.")
    if not value:
        return Reading(need or "captions", [])
    if any(map(is_media_name, value)):
        return _read_map(source, value, where, need)
    if reading := read_published(source, value, need):
        return reading
    keyed = by_plain_key(value)
    if isinstance(keyed.get("columns"), list) and isinstance(keyed.get("data"), list):
        return _read_value(source, [keyed["columns"], *keyed["data"]], where, need, depth + 1)
    nested = {key: item for key, item in value.items() if isinstance(item, list | dict) and plain(key) not in _NOT_DATA}
    if splits := [key for key in nested if split_name(key) in SPLITS]:
        entries = []
        for key in [key for key in nested if nested[key] and (key in splits or isinstance(nested[key], list))]:
            part = _read_value(source, nested[key], f"{where}, {key}", need, depth + 1)
            need = part.kind
            entries += [replace(entry, split=key) for entry in part.entries]
        return Reading(need or "captions", entries)
    if any(map(is_media_name, value.values())):
        return _read_rows(source, [(where, value)], need)
    if rows := _transposed(source, nested, where, need):
        return _read_rows(source, rows, need)
    tables = [key for key, item in nested.items() if _holds_rows(item)]
    wrappers = [key for key in tables if plain(key) in _WRAPPERS] or tables
    if len(wrappers) == 1:
        return _read_value(source, nested[wrappers[0]], f"{where}, {wrappers[0]}", need, depth + 1)
    if not wrappers[1:] and choose_columns(list(value)[:MAX_KEYS], [], source.columns, need):
        return _read_rows(source, [(where, value)], need)
    # What is left may map ids to texts, but settings and other stray JSON must not pass for that.
    types = {type(item) for item in value.values() if item is not None}
    if types <= {str, list} or len(types) == 1:
        first = next(iter(value.values()))
        if isinstance(first, list) and first and is_media_name(first[0]) and need in (None, "label"):
            files = [(label, name) for label, names in value.items() for name in as_texts(names, where, "file")]
            return Reading("label", [Entry(f"{where}, key {label!r}", name, label=label) for label, name in files])
        has_ids = all(any(map(str.isdigit, key)) for key in value)
        if isinstance(first, dict) or has_ids or (need and not wrappers and isinstance(first, str | list)):
            return _read_map(source, value, where, need)
    raise unknown_columns(where, list(value), source.columns, need)


def _holds_rows(value: list[Any] | dict[str, Any]) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict)
    return any(is_media_name(key) or (plain(key) in _WRAPPERS and isinstance(value[key], list)) for key in value)


def _transposed(source: Source, columns: dict[str, Any], where: str, need: Need | None) -> _Rows:
    """The rows of an object that holds a list, or an object keyed by row, for each column."""
    if len(columns) > MAX_KEYS or any(_holds_rows(item) for item in columns.values()):
        return []
    cells = [item if isinstance(item, dict) else dict(enumerate(item, 1)) for item in columns.values()]
    sample = [[next(iter(column.values()), None) for column in cells]]
    if not choose_columns(list(columns), sample, source.columns, need):
        return []
    if any(column.keys() != cells[0].keys() for column in cells):
        raise InputError(
            f"{where}: the columns {', '.join(columns)[:200]} differ in length. Give each a value per row."
        )
    return [
        (f"{where}, entry {row}", {name: column[row] for name, column in zip(columns, cells, strict=True)})
        for row in cells[0]
    ]


def _read_map(source: Source, value: dict[str, Any], where: str, need: Need | None) -> Reading:
    """An object whose keys are files or ids."""
    items = [(f"{where}, key {key[:200]!r}", key, item) for key, item in value.items()]
    if all(isinstance(item, dict) or (isinstance(item, list) and _holds_rows(item)) for _, _, item in items):
        rows = []
        for origin, key, item in items:
            for row in item if isinstance(item, list) else [item]:
                own = {"file" if is_media_name(key) else "id": key}
                rows.append((origin, own | row if isinstance(row, dict) else row))
        return _read_rows(source, rows, need)
    return _read_pairs(items, need)


def _read_pairs(items: Sequence[tuple[str, Any, Any]], need: Need | None) -> Reading:
    kind = need or captions_or_labels([item for _, _, item in items])
    if kind not in ("captions", "label"):
        raise InputError(f"{items[0][0]}: gives a file a caption or a label, but this task needs a {kind}.")
    entries = []
    for origin, key, item in items:
        name = as_text(key, origin, "file")
        if not name:
            raise InputError(f"{origin}: no file is named. Name the image or video, or remove the entry.")
        entries.append(entry := Entry(origin, name, id=None if is_media_name(name) else name))
        if kind == "captions":
            entry.captions = as_texts(item, origin, "caption")
        else:
            entry.label = as_text(item, origin, "label") or None
    return Reading(kind, entries)


def _read_rows(source: Source, rows: _Rows, need: Need | None) -> Reading:
    rows = [(origin, row) for origin, row in rows if row not in (None, {}, [])]
    if not rows:
        return Reading(need or "captions", [])
    if need in (None, "text") and all(isinstance(row, str) and not is_media_name(row) for _, row in rows):
        return Reading("text", [Entry(origin, texts=as_texts(row, origin, "text")) for origin, row in rows])
    if all(isinstance(row, list) for _, row in rows):
        if is_media_name(rows[0][1][0]) and all(len(row) == 2 for _, row in rows):
            return _read_pairs([(origin, row[0], row[1]) for origin, row in rows], need)
        header = as_texts(rows[0][1], rows[0][0], "header")
        for origin, row in rows:
            if len(row) != len(header):
                raise InputError(f"{origin}: has {len(row)} values where the first entry has {len(header)}.")
        rows = [(origin, dict(zip(header, row, strict=True))) for origin, row in rows[1:]]
    # Rows may differ in their keys, so the columns are all the keys seen, and each shape of row is in the sample.
    names: dict[str, str] = {}
    shapes: dict[tuple[str, ...], Any] = {}
    for origin, row in rows:
        if not isinstance(row, dict):
            raise InputError(f'{origin}: expected an object such as {{"image": "a.jpg", "caption": "A dog."}}.')
        if tuple(row) not in shapes:
            shapes[tuple(row)] = row
            names |= {plain(key): key for key in row if plain(key) not in names}
            if len(names) > MAX_KEYS:
                raise InputError(f"{origin}: the rows have more than {MAX_KEYS} different keys. Use the same in each.")

    def cells(row: dict[str, Any]) -> list[Any]:
        return list(map(by_plain_key(row).get, names))

    sample = [cells(row) for row in [*list(shapes.values())[:100], *(row for _, row in rows[:20])]]
    columns = choose_columns(list(names.values()), sample, source.columns, need)
    if columns is None:
        raise unknown_columns(rows[0][0] if rows else str(source.path), list(names.values()), source.columns, need)
    return Reading(columns.kind, [columns.entry(cells(row), origin) for origin, row in rows])
