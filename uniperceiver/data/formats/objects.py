"""Rows that are objects with named values, as JSON and Parquet hold them, and as Donut and Label Studio nest them."""

from collections.abc import Sequence
from typing import Any

from uniperceiver.data.columns import choose_columns, unknown_columns
from uniperceiver.data.formats import chat
from uniperceiver.data.formats.json_text import json_value
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import Annotations, as_json, by_plain_key, plain
from uniperceiver.data.split_names import splits_in
from uniperceiver.errors import InputError

MAX_KEYS = 1000

_FIELDS = {"text": "caption", "choices": "label"}


def read(source: Source, objects: Sequence[tuple[str, Any]], need: Need | None) -> Annotations:
    """Each object comes with its origin. They may differ in their keys."""
    for origin, value in objects:
        if not isinstance(value, dict):
            raise InputError(f'{origin}: expected an object such as {{"image": "a.jpg", "caption": "A dog."}}.')
    first = objects[0][1] if objects else {}
    if isinstance(first.get("data"), dict) and isinstance(first.get("annotations"), list):
        objects = _from_label_studio(objects)
    elif need in (None, "question") and not source.columns and chat.turns_of(first):
        return chat.read(source.path, objects)
    elif not source.columns and "gt_parse" in str(first.get("ground_truth")):
        objects = _from_donut(objects)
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


def _from_donut(rows: Sequence[tuple[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """An object for each parse in a `ground_truth`: fields in `gt_parse`, or questions in `gt_parses`.

    Fields are also given as a caption, so that a captioning task can learn them.
    """
    flat = []
    for origin, row in rows:
        truth = row.get("ground_truth")
        truth = json_value(f"{origin}, ground_truth", truth) if isinstance(truth, str) else truth
        parses = truth.get("gt_parses", [truth.get("gt_parse")]) if isinstance(truth, dict) else None
        if not isinstance(parses, list) or not all(isinstance(parse, dict) for parse in parses):
            raise InputError(f"{origin}: expected a ground_truth with an object in gt_parse, or a list in gt_parses.")
        for parse in parses:
            is_question = parse.keys() == {"question", "answer"}
            flat.append((origin, row | (parse if is_question else {"fields": parse, "caption": as_json(parse)})))
    return flat


def _from_label_studio(tasks: Sequence[tuple[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """Each task's data, with what was typed as its captions and what was chosen as its label."""
    flat = []
    for origin, task in tasks:
        try:
            kept = [note for note in task["annotations"] if not note.get("was_cancelled")]
            results = [result.get("value", {}) for note in kept for result in note["result"]]
            said = {field: [text for each in results for text in each.get(key, ())] for key, field in _FIELDS.items()}
            said = {field: list(dict.fromkeys(texts)) for field, texts in said.items() if texts}
            flat.append((origin, {"id": task.get("id")} | task["data"] | said))
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{origin}: expected a task of Label Studio, with data and annotations.") from error
    return flat
