"""COCO's layout, which MSR-VTT shares: a list of images or videos, and a list of what is said about them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from uniperceiver.data.columns import choose_columns, unknown_columns
from uniperceiver.data.formats.json_text import json_value
from uniperceiver.data.formats.objects import expect, keys_of
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import Annotations, Row, as_id, as_text, by_plain_key, is_media_name, plain
from uniperceiver.errors import InputError
from uniperceiver.textfiles import read_text


def read(source: Source, top: dict[str, Any], need: Need | None) -> Annotations | None:
    """None if the file's object, `top`, has another layout."""
    path, notes = source.path, "annotations" if "annotations" in top else "sentences"
    keys, media = keys_of(top.get(notes)), "images" if "images" in top else "videos"
    if not (link := min(keys & {"imageid", "videoid"}, default=None)):
        return None
    mapping = {plain(field): plain(column) for field, column in source.columns.items()}
    file_keys = (mapping.get("file", "filename"), "file", "image", "video", "path", "filepath", "name", "cocourl")
    images: dict[str, Row] = {}
    for origin, each in expect(f"{path}, {media}", top.get(media)):
        image_id = required_id(each, link if link in each else "id", origin)
        name, folder = (
            next((text for key in some if (text := as_text(each.get(key), origin, "file"))), "")
            for some in (file_keys, ("filepath", "folder"))
        )
        if is_media_name(folder) or folder == name:
            name, folder = folder, ""
        split = as_text(each.get(mapping.get("split", "split")), origin, "split") or None
        image = Row(origin, name or str(image_id), folder, id=image_id, split=split)
        if (first := images.setdefault(_key(image_id), image)).name != image.name:
            raise InputError(f"{origin}: the id {image_id} is also that of {first.name}. Change one.")

    names = [link, *sorted(keys - {link})]
    wanted = {field: column for field, column in mapping.items() if field not in ("file", "split", "id")}
    columns = choose_columns(names, [], wanted | {"file": link}, need)
    if columns is None or ("bbox" in keys and columns.kind == "label"):  # Boxes label objects, not images.
        found = [key for each in top[notes][:1] if isinstance(each, dict) for key in each]
        raise unknown_columns(f"{path}, {notes}", found, wanted, need or "captions")
    classes = {str(each.get("id")): each.get("name") for _, each in expect(str(path), top.get("categories"))}
    grouped: dict[str, list[Row]] = {key: [] for key in images}
    for origin, each in expect(f"{path}, {notes}", top[notes]):
        image_id, said = required_id(each, link, origin), columns.row(path, [each.get(name) for name in names], origin)
        image = images.get(_key(image_id)) or Row(origin, str(image_id), id=image_id)
        label = as_text(classes.get(said.label or "", said.label), origin, "label") or None
        row = replace(said, name=image.name, folder=image.folder, label=label, split=image.split or said.split)
        row.id = said.id if columns.kind == "question" else image.id
        grouped.setdefault(_key(image_id), []).append(row)
    return Annotations(columns.kind, [row for key, own in grouped.items() for row in own or [images[key]]], by_id=True)


def read_caption_results(path: Path, encoding: str | None = None) -> dict[str | int, str]:
    """The caption of each image id in a COCO results file: a list of objects with `image_id` and `caption`."""
    value = json_value(path, read_text(path, encoding))
    if isinstance(value, dict):
        value = [value] if "imageid" in by_plain_key(value) else by_plain_key(value).get("annotations")
    results: dict[str, tuple[str | int, str]] = {}
    for origin, each in expect(str(path), value):
        image_id = required_id(each, "imageid", origin)
        if each.get("caption") is None or str(image_id) in results:
            has = "a second" if str(image_id) in results else "no"
            raise InputError(f"{origin}: image_id {image_id} has {has} caption. Give one for each image.")
        results[str(image_id)] = image_id, as_text(each["caption"], origin, "caption")
    if not results:
        raise InputError(f'{path}: expected a list such as [{{"image_id": 1, "caption": "A dog."}}].')
    return dict(results.values())


def required_id(value: dict[str, Any], key: str, origin: str) -> str | int:
    if (found := as_id(value.get(key), origin)) is None:
        raise InputError(f"{origin}: has no {key.replace('id', '_id').lstrip('_')}. Add it.")
    return found


def _key(image_id: str | int) -> str:
    """The two lists of one file may write an id as 7, "7" or, having been through a data frame, 7.0."""
    return str(image_id).removesuffix(".0")
