"""Rows that are objects with named values, as JSON and Parquet hold them."""

from collections.abc import Sequence
from typing import Any

from uniperceiver.data.columns import choose_columns, unknown_columns
from uniperceiver.data.formats import chat, donut, label_studio
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import Annotations, by_plain_key, plain
from uniperceiver.data.split_names import splits_in
from uniperceiver.errors import InputError

MAX_KEYS = 1000


def read(source: Source, objects: Sequence[tuple[str, Any]], need: Need | None) -> Annotations:
    """Each object comes with its origin. They may differ in their keys."""
    for origin, value in objects:
        if not isinstance(value, dict):
            raise InputError(f'{origin}: expected an object such as {{"image": "a.jpg", "caption": "A dog."}}.')
    if objects and label_studio.is_task(objects[0][1]):
        objects = label_studio.flatten(objects)
    elif objects and need in (None, "question") and not source.columns and chat.turns_of(objects[0][1]):
        return chat.read(source.path, objects)
    elif objects and not source.columns and donut.is_row(objects[0][1]):
        objects = donut.flatten(objects)
    if not objects:
        return Annotations(need or "captions", [])
    shapes = {tuple(value): value for _, value in objects}
    names = {plain(key): key for shape in shapes for key in shape}
    if len(names) > MAX_KEYS:
        raise InputError(f"{source.path}: the rows have more than {MAX_KEYS} different keys. Use the same in each.")
    if "question" in names and "test" in splits_in(source.path.name):  # A challenge keeps its answers.
        names.setdefault("a", "a")

    def cells(value: dict[str, Any]) -> list[Any]:
        return list(map(by_plain_key(value).get, names))

    sample = [cells(value) for value in [*list(shapes.values())[:100], *(value for _, value in objects[:20])]]
    columns = choose_columns(list(names.values()), sample, source.columns, need)
    if columns is None:
        raise unknown_columns(objects[0][0], list(names.values()), source.columns, need)
    rows = [columns.row(source.path, cells(value), origin) for origin, value in objects]
    if chosen := set(map(plain, columns.keys)):  # Each object keeps its own keys, as it spells and orders them.
        for row, (_, value) in zip(rows, objects, strict=True):
            row.fields = {key: item for key, item in value.items() if plain(key) in chosen}
    return Annotations(columns.kind, rows)


def expect(where: str, value: Any) -> list[tuple[str, dict[str, Any]]]:
    """The objects of a list in a fixed layout, with their origins and under plain keys."""
    if not isinstance(value or [], list) or not all(isinstance(each, dict) for each in value or []):
        raise InputError(f"{where}: expected a list of objects.")
    return [(f"{where}, entry {at}", by_plain_key(each)) for at, each in enumerate(value or [], 1)]


def keys_of(value: Any) -> set[str]:
    """The plain keys of the first few objects, if this is a list of them."""
    first = value[:20] if isinstance(value, list) else []
    return {plain(key) for each in first if isinstance(each, dict) for key in each}
