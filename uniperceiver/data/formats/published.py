"""The fixed JSON layouts of public data sets: COCO, MSR-VTT, VQAv2, Kinetics and Visual Genome."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from uniperceiver.data.columns import choose_columns, unknown_columns
from uniperceiver.data.formats.json_text import json_value
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import Annotations, Row, as_id, as_text, as_texts, by_plain_key, is_media_name, plain
from uniperceiver.errors import InputError
from uniperceiver.textfiles import read_text


def read(source: Source, top: dict[str, Any], need: Need | None) -> Annotations | None:
    """None if the file's object, `top`, has another layout."""
    if isinstance(top.get("database"), dict):
        return _read_kinetics(source, top)
    if isinstance(top.get("phrase"), dict) and isinstance(top.get("subset"), dict):
        return _read_visual_genome(source, top)
    return _read_vqa(source, top) or _read_coco(source, top, need)


def _read_coco(source: Source, top: dict[str, Any], need: Need | None) -> Annotations | None:
    """A list of images or videos, and a list of what is said about them."""
    path, notes = source.path, "annotations" if "annotations" in top else "sentences"
    keys, media = _keys_of(top.get(notes)), "images" if "images" in top else "videos"
    if not (link := min(keys & {"imageid", "videoid"}, default=None)):
        return None
    mapping = {plain(field): plain(column) for field, column in source.columns.items()}
    file_keys = (mapping.get("file", "filename"), "file", "image", "video", "path", "filepath", "name", "cocourl")
    images: dict[str, Row] = {}
    for origin, each in _expect(f"{path}, {media}", top.get(media)):
        image_id = _required_id(each, link if link in each else "id", origin)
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
    classes = {str(each.get("id")): each.get("name") for _, each in _expect(str(path), top.get("categories"))}
    grouped: dict[str, list[Row]] = {key: [] for key in images}
    for origin, each in _expect(f"{path}, {notes}", top[notes]):
        image_id, said = _required_id(each, link, origin), columns.row(path, [each.get(name) for name in names], origin)
        image = images.get(_key(image_id)) or Row(origin, str(image_id), id=image_id)
        label = as_text(classes.get(said.label or "", said.label), origin, "label") or None
        row = replace(said, name=image.name, folder=image.folder, label=label, split=image.split or said.split)
        row.id = said.id if columns.kind == "question" else image.id
        grouped.setdefault(_key(image_id), []).append(row)
    return Annotations(columns.kind, [row for key, own in grouped.items() for row in own or [images[key]]], by_id=True)


def _read_vqa(source: Source, top: dict[str, Any]) -> Annotations | None:
    """VQAv2, from its file of questions or its file of answers, which the test sets lack."""
    path, asked, told = source.path, _keys_of(top.get("questions")), _keys_of(top.get("annotations"))
    has_questions = {"questionid", "imageid"} <= asked and not asked & {"answer", "answers"}
    if not has_questions and not ({"questionid", "answers"} <= told and "question" not in told):
        return None
    named = re.search(r"(?:train|val|test(?:-dev)?)\d{4}", path.name)
    subset = (as_text(top.get("datasubtype"), str(path), "subtype") or (named[0] if named else "")).replace("-dev", "")

    def half(part: str) -> list[tuple[str, dict[str, Any]]]:
        if part in top:
            return _expect(f"{path}, {part}", top[part])
        if partner := _partner(path, part):
            value = json_value(partner, read_text(partner, source.encoding))
            return _expect(f"{partner}, {part}", by_plain_key(value).get(part) if isinstance(value, dict) else value)
        if part == "annotations" and "test" in subset + path.name:
            return []
        raise InputError(f"{path} is half of a VQA set. Put its {part} file, named alike, in the same folder.")

    answers = {
        str(_required_id(each, "questionid", origin)): as_texts(each.get("answers"), origin, "answer")
        for origin, each in half("annotations")
    }
    rows = []
    for origin, each in half("questions"):
        own, image = _required_id(each, "questionid", origin), str(_required_id(each, "imageid", origin))
        name = f"COCO_{subset}_{image:0>12}.jpg" if image.isdigit() and subset else image
        question = as_text(each.get("question"), origin, "question")
        rows.append(Row(origin, name, subset, id=own, question=question, answers=answers.get(str(own), ())))
    return Annotations("question", rows)


def _partner(path: Path, part: str) -> Path | None:
    """The file with the other half. The official names differ by more than that one word."""

    def core(file: Path) -> str:
        return re.sub("openended|multiplechoice|questions?|annotations?|answers?", "", plain(file.stem))

    here, word = path.absolute().parent, re.compile("(?i)question" if part == "questions" else "(?i)annotation|answer")
    folders = [here, *(other for other in sorted(here.parent.glob("*")) if word.search(other.name))]
    files = (file for folder in folders for file in sorted(folder.glob("*.json"), reverse=True))  # OpenEnded first.
    return next((f for f in files if word.search(f.name) and core(f) == core(path) and f.name != path.name), None)


def _read_kinetics(source: Source, top: dict[str, Any]) -> Annotations:
    """The `annotation.json` of Kinetics and Moments in Time."""
    rows, mapping = [], source.path.with_name("category_mapping.txt")
    for name, clip in top["database"].items():
        origin = f"{source.path}, key {name[:200]!r}"
        if not name.strip() or not isinstance(clip, dict):
            raise InputError(f"{origin}: expected a video's name, and an object with its subset and annotations.")
        notes, subset = by_plain_key(clip).get("annotations"), as_text(by_plain_key(clip).get("subset"), origin, "set")
        labels = {
            as_text(by_plain_key(note).get("label") if isinstance(note, dict) else note, origin, "label")
            for note in (notes if isinstance(notes, list) else [notes])
        }
        label = as_text(sorted(labels), origin, "label") or None
        rows.append(Row(origin, name.strip(), subset, id=name, label=label, split=subset or None))
    return Annotations("label", rows, class_file=mapping if mapping.is_file() else None)


def _read_visual_genome(source: Source, top: dict[str, Any]) -> Annotations:
    """As the original Uni-Perceiver keeps its captions: `phrase` and `subset`, each keyed by image."""
    rows = []
    for key, captions in top["phrase"].items():
        origin = f"{source.path}, key {key[:200]!r}"
        name = as_text(top["subset"].get(key), origin, "file") or key
        name, folder = (name, "") if is_media_name(name) or name == key else (f"{key}.jpg", name)
        rows.append(Row(origin, name, folder, id=key, captions=as_texts(captions, origin, "caption")))
    return Annotations("captions", rows, by_id=True)


def read_caption_results(path: Path, encoding: str | None = None) -> dict[str | int, str]:
    """The caption of each image id in a COCO results file: a list of objects with `image_id` and `caption`."""
    value = json_value(path, read_text(path, encoding))
    if isinstance(value, dict):
        value = [value] if "imageid" in by_plain_key(value) else by_plain_key(value).get("annotations")
    results: dict[str, tuple[str | int, str]] = {}
    for origin, each in _expect(str(path), value):
        image_id = _required_id(each, "imageid", origin)
        if each.get("caption") is None or str(image_id) in results:
            has = "a second" if str(image_id) in results else "no"
            raise InputError(f"{origin}: image_id {image_id} has {has} caption. Give one for each image.")
        results[str(image_id)] = image_id, as_text(each["caption"], origin, "caption")
    if not results:
        raise InputError(f'{path}: expected a list such as [{{"image_id": 1, "caption": "A dog."}}].')
    return dict(results.values())


def _expect(where: str, value: Any) -> list[tuple[str, dict[str, Any]]]:
    """The objects of a list in a fixed layout, with their origins and under plain keys."""
    if not isinstance(value or [], list) or not all(isinstance(each, dict) for each in value or []):
        raise InputError(f"{where}: expected a list of objects.")
    return [(f"{where}, entry {at}", by_plain_key(each)) for at, each in enumerate(value or [], 1)]


def _keys_of(value: Any) -> set[str]:
    """The plain keys of the first few objects, if this is a list of them."""
    first = value[:20] if isinstance(value, list) else []
    return {plain(key) for each in first if isinstance(each, dict) for key in each}


def _required_id(value: dict[str, Any], key: str, origin: str) -> str | int:
    if (found := as_id(value.get(key), origin)) is None:
        raise InputError(f"{origin}: has no {key.replace('id', '_id').lstrip('_')}. Add it.")
    return found


def _key(image_id: str | int) -> str:
    """The two lists of one file may write an id as 7, "7" or, having been through a data frame, 7.0."""
    return str(image_id).removesuffix(".0")
