"""JSON Lines, and JSON in the shapes that scripts, data frames and benchmarks write."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from uniperceiver.data.columns import choose_columns, unknown_columns
from uniperceiver.data.formats import chat, objects, published
from uniperceiver.data.formats.json_text import json_values
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import Annotations, Row, as_texts, by_plain_key, file_and_text, is_media_name, plain
from uniperceiver.data.split_names import SPLITS, split_name
from uniperceiver.errors import InputError
from uniperceiver.textfiles import read_text

_WRAPPERS = ("images", "videos", "annotations", "data", "items", "records", "rows", "samples", "questions", "results")
_NOT_DATA = ("info", "licenses", "categories", "meta", "metadata")


def read(source: Source, need: Need | None) -> Annotations:
    return parse(source, read_text(source.path, source.encoding), need)


def parse(source: Source, text: str, need: Need | None) -> Annotations:
    values = json_values(source.path, text)
    if len(values) == 1 and isinstance(value := values[0][1], list | dict):
        is_row = isinstance(value, dict) and source.path.suffix.lower() != ".json" and _is_row(value)
        if not is_row:
            return _read_value(source, value, str(source.path), need, depth=0)
    return _read_items(source, [(f"{source.path}, line {line}", value) for line, value in values], need)


def _is_row(value: dict[str, Any]) -> bool:
    cells = (cell[0] if isinstance(cell, list) and cell else cell for cell in value.values())
    return bool(chat.turns_of(value)) or any(map(is_media_name, cells))


def _read_value(source: Source, value: Any, where: str, need: Need | None, depth: int) -> Annotations:
    if isinstance(value, list) or value == {}:
        return _read_items(source, [(f"{where}, entry {at}", item) for at, item in enumerate(value, 1)], need)
    if not isinstance(value, dict) or depth > 3:
        raise InputError(f"{where}: expected a list of objects, or an object that maps files to texts.")
    if any(map(is_media_name, value)):
        return _read_map(source, value, where, need)
    top = by_plain_key(value)
    if annotations := published.read(source, top, need):
        return annotations
    if isinstance(top.get("columns"), list) and isinstance(top.get("data"), list):
        if not all(isinstance(row, list) and len(row) == len(top["columns"]) for row in top["data"]):
            raise InputError(f"{where}: expected each row of the data to have a value for each of the columns.")
        table = [dict(zip(map(str, top["columns"]), row, strict=True)) for row in top["data"]]
        return _read_value(source, table, where, need, depth + 1)
    nested = {key: item for key, item in value.items() if isinstance(item, list | dict) and plain(key) not in _NOT_DATA}
    if splits := [key for key in nested if split_name(key) in SPLITS]:
        rows = []
        for key in [key for key in nested if nested[key] and (key in splits or isinstance(nested[key], list))]:
            part = _read_value(source, nested[key], f"{where}, {key}", need, depth + 1)
            need = part.kind
            rows += [replace(row, split=key) for row in part.rows]
        return Annotations(need or "captions", rows)
    if chat.turns_of(value) or any(map(is_media_name, value.values())):
        return objects.read(source, [(where, value)], need)
    if items := _transposed(source, nested, where, need):
        return objects.read(source, items, need)
    tables = [key for key, item in nested.items() if _holds_rows(item)]
    wrappers = [key for key in tables if plain(key) in _WRAPPERS] or tables
    if len(wrappers) == 1:
        return _read_value(source, nested[wrappers[0]], f"{where}, {wrappers[0]}", need, depth + 1)
    if not wrappers and choose_columns(list(value)[: objects.MAX_KEYS], [], source.columns, need):
        return objects.read(source, [(where, value)], need)
    # What is left may map ids to texts, but settings and other stray JSON must not pass for that.
    types, first = {type(item) for item in value.values() if item is not None}, next(iter(value.values()))
    if types <= {str, list} or len(types) == 1:
        if isinstance(first, list) and first and is_media_name(first[0]) and need in (None, "label"):
            files = [(label, name) for label, names in value.items() for name in as_texts(names, where, "file")]
            return file_and_text(
                source.path, [(f"{where}, key {label!r}", name, label) for label, name in files], "label"
            )
        has_ids = all(any(map(str.isdigit, key)) for key in value)
        if isinstance(first, dict) or has_ids or (need and not wrappers and isinstance(first, str | list)):
            return _read_map(source, value, where, need)
    raise unknown_columns(where, list(value), source.columns, need)


def _holds_rows(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    return any(is_media_name(key) or (plain(key) in _WRAPPERS and isinstance(value[key], list)) for key in value)


def _transposed(source: Source, columns: dict[str, Any], where: str, need: Need | None) -> list[tuple[str, Any]]:
    """The rows of an object that holds a list, or an object keyed by row, for each column."""
    if len(columns) > objects.MAX_KEYS or any(map(_holds_rows, columns.values())):
        return []
    cells = {name: item if isinstance(item, dict) else dict(enumerate(item, 1)) for name, item in columns.items()}
    sample = [[next(iter(column.values()), None) for column in cells.values()]]
    if not choose_columns(list(columns), sample, source.columns, need):
        return []
    first = next(iter(cells.values()))
    if any(column.keys() != first.keys() for column in cells.values()):
        raise InputError(f"{where}: the columns {', '.join(columns)[:200]} differ in length. Give each a value a row.")
    return [(f"{where}, entry {at}", {name: column[at] for name, column in cells.items()}) for at in first]


def _read_map(source: Source, value: dict[str, Any], where: str, need: Need | None) -> Annotations:
    """An object whose keys are files or ids."""
    pairs = [(f"{where}, key {key[:200]!r}", key, item) for key, item in value.items()]
    if all(isinstance(item, dict) or _holds_rows(item) for item in value.values()):
        items = [
            (origin, {"file" if is_media_name(key) else "id": key} | each if isinstance(each, dict) else each)
            for origin, key, item in pairs
            for each in (item if isinstance(item, list) else [item])
        ]
        return _read_items(source, items, need)
    annotations = file_and_text(source.path, pairs, need)
    for row in annotations.rows:
        row.id = None if is_media_name(row.name) else row.name
    return annotations


def _read_items(source: Source, items: Sequence[tuple[str, Any]], need: Need | None) -> Annotations:
    """Rows that are all texts or all objects."""
    items = [(origin, item) for origin, item in items if item not in (None, {}, [])]
    if items and need in (None, "text") and all(isinstance(item, str) and not is_media_name(item) for _, item in items):
        return Annotations("text", [Row(origin, texts=as_texts(item, origin, "text")) for origin, item in items])
    return objects.read(source, items, need)
