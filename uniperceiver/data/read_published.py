"""JSON layouts of public data sets that are more than a list of rows: COCO, MSR-VTT, VQA, Kinetics, Visual Genome."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from uniperceiver.data.columns import choose_columns, unknown_columns
from uniperceiver.data.entries import Entry, Reading, as_id, as_text, as_texts, by_plain_key, is_media_name, plain
from uniperceiver.data.jsonfiles import load_json
from uniperceiver.data.records import Need, Source
from uniperceiver.errors import InputError


def read_published(source: Source, value: dict[str, Any], need: Need | None) -> Reading | None:
    """Read a JSON object that has one of these layouts; None if it has not."""
    path, top = source.path, by_plain_key(value)
    notes = "annotations" if "annotations" in top else "sentences"
    question, note = _keys(top.get("questions")), _keys(top.get(notes))
    if isinstance(top.get("database"), dict):
        reading = _read_kinetics(path, top["database"])
    elif isinstance(top.get("phrase"), dict) and isinstance(top.get("subset"), dict):
        reading = _read_visual_genome(path, top["phrase"], top["subset"])
    elif ({"questionid", "imageid"} <= question and not question & {"answer", "answers"}) or (
        {"questionid", "answers"} <= note and "question" not in note
    ):
        reading = _read_vqa(path, top)
    elif note & {"imageid", "videoid"}:
        reading = _read_coco(source, top, notes, need)
    else:
        return None
    if need not in (None, reading.kind):
        raise InputError(f"{path} has records of the kind {reading.kind!r}, but this task needs {need!r}.")
    return reading


def _keys(rows: Any) -> set[str]:
    """The keys of the first few objects of a list."""
    first = rows[:20] if isinstance(rows, list) else []
    return {plain(key) for row in first if isinstance(row, dict) for key in row}


def _objects(path: Path, top: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    rows = (top.get(key) or []) if isinstance(top, dict) else None
    if not isinstance(rows, list):
        raise InputError(f"{path}: expected an object in which {key!r} is a list.")
    for at, row in enumerate(rows, 1):
        origin = f"{path}, {key}, entry {at}"
        if not isinstance(row, dict):
            raise InputError(f"{origin}: expected an object.")
        yield origin, by_plain_key(row)


def _id(row: dict[str, Any], key: str, origin: str) -> str | int:
    found = as_id(row.get(key), origin)
    if found is None:
        raise InputError(f"{origin}: has no {re.sub('(?<=.)id$', '_id', key)}. Add it.")
    return found


def _key(image_id: str | int) -> str:
    """The two lists of one file may write an id as 7, "7" or, having been through a data frame, 7.0."""
    return str(image_id).removesuffix(".0")


def _first(row: dict[str, Any], keys: tuple[str, ...], origin: str) -> str:
    return next((text for key in keys if (text := as_text(row.get(key), origin, "file"))), "")


def _read_coco(source: Source, top: dict[str, Any], notes: str, need: Need | None) -> Reading:
    path, keys = source.path, _keys(top[notes])
    link = "imageid" if "imageid" in keys else "videoid"
    mapping = {plain(field): plain(column) for field, column in source.columns.items()}
    file_keys = (mapping.get("file", "filename"), "file", "image", "video", "path", "filepath", "name", "cocourl")
    images: dict[str, Entry] = {}
    for origin, row in _objects(path, top, "images" if "images" in top else "videos"):
        image_id = _id(row, link if link in row else "id", origin)
        name, folder = _first(row, file_keys, origin), _first(row, ("filepath", "folder"), origin)
        if is_media_name(folder) or folder == name:
            name, folder = folder, ""
        split = as_text(row.get(mapping.get("split", "split")), origin, "split") or None
        image = Entry(origin, name or str(image_id), folder, id=image_id, split=split)
        if (first := images.setdefault(_key(image_id), image)).name != image.name:
            raise InputError(f"{origin}: the id {image_id} is also that of {first.name}. Change one.")

    names = [link, *sorted(keys - {link})]
    wanted = {field: column for field, column in mapping.items() if field not in ("file", "split", "id")}
    columns = choose_columns(names, [], wanted | {"file": link}, need)
    if columns is None or ("bbox" in keys and columns.kind == "label"):  # Boxes label objects, not images.
        found = [key for row in top[notes][:1] if isinstance(row, dict) for key in row]
        raise unknown_columns(f"{path}, {notes}", found, wanted, need or "captions")
    classes = {str(row.get("id")): row.get("name") for _, row in _objects(path, top, "categories")}
    grouped: dict[str, list[Entry]] = {key: [] for key in images}
    for origin, row in _objects(path, top, notes):
        image_id = _id(row, link, origin)
        said = columns.entry([row.get(name) for name in names], origin)
        image = images.get(_key(image_id)) or Entry(origin, str(image_id), id=image_id)
        label = as_text(classes.get(said.label or "", said.label), origin, "label") or None
        entry = replace(said, name=image.name, folder=image.folder, label=label, split=image.split or said.split)
        entry.id = said.id if columns.kind == "question" else image.id
        grouped.setdefault(_key(image_id), []).append(entry)
    entries = [entry for key, own in grouped.items() for entry in own or [images[key]]]
    return Reading(columns.kind, entries, by_id=True)


def _read_vqa(path: Path, top: dict[str, Any]) -> Reading:
    files = {"questions": (path, top), "annotations": (path, top)}
    for part in files:
        if part not in top:
            partner = _vqa_partner(path, part)
            value = load_json(partner)
            files[part] = (partner, by_plain_key(value) if isinstance(value, dict) else value)
    answers = {
        str(_id(row, "questionid", origin)): as_texts(row.get("answers"), origin, "answer")
        for origin, row in _objects(*files["annotations"], "annotations")
    }
    named = re.search(r"(train|val|test)\d{4}", path.name)
    subset = (
        as_text(top.get("datasubtype"), str(path), "data_subtype").replace("-dev", "") or (named and named[0]) or ""
    )
    entries = []
    for origin, row in _objects(*files["questions"], "questions"):
        question_id, image = _id(row, "questionid", origin), str(_id(row, "imageid", origin))
        name = f"COCO_{subset}_{image:0>12}.jpg" if image.isdigit() and subset else image
        question, given = as_text(row.get("question"), origin, "question"), answers.get(str(question_id), ())
        entries.append(Entry(origin, name, subset, id=question_id, question=question, answers=given))
    return Reading("question", entries)


def _vqa_partner(path: Path, part: str) -> Path:
    """The file with the other half. The official names differ by more than that one word."""

    def core(file: Path) -> str:
        return re.sub("openended|multiplechoice|questions?|annotations?|answers?", "", plain(file.stem))

    here = path.absolute().parent
    word = "question" if part == "questions" else "annotation|answer"
    folders = [here, *(other for other in sorted(here.parent.glob("*")) if re.search(word, other.name.lower()))]
    for folder in folders:
        for file in sorted(folder.glob("*.json"), reverse=True):  # OpenEnded before MultipleChoice.
            if re.search(word, file.name.lower()) and core(file) == core(path) and file.name != path.name:
                return file
    raise InputError(f"{path} is half of a VQA set. Put its {part} file, named alike, in the same folder.")


def _read_kinetics(path: Path, database: dict[str, Any]) -> Reading:
    entries = []
    for name, clip in database.items():
        origin = f"{path}, key {name[:200]!r}"
        if not name.strip() or not isinstance(clip, dict):
            raise InputError(f"{origin}: expected a video's name, and an object with its subset and annotations.")
        clip = by_plain_key(clip)
        notes = clip.get("annotations")
        labels = {
            as_text(by_plain_key(note).get("label") if isinstance(note, dict) else note, origin, "label")
            for note in (notes if isinstance(notes, list) else [notes])
        }
        label, subset = as_text(sorted(labels), origin, "label"), as_text(clip.get("subset"), origin, "subset")
        entries.append(Entry(origin, name.strip(), subset, id=name, label=label or None, split=subset or None))
    mapping = path.with_name("category_mapping.txt")
    return Reading("label", entries, class_file=mapping if mapping.is_file() else None)


def _read_visual_genome(path: Path, phrases: dict[str, Any], subsets: dict[str, Any]) -> Reading:
    entries = []
    for key, captions in phrases.items():
        origin = f"{path}, key {key[:200]!r}"
        name = as_text(subsets.get(key), origin, "file") or key
        name, folder = (name, "") if is_media_name(name) or name == key else (f"{key}.jpg", name)
        entries.append(Entry(origin, name, folder, id=key, captions=as_texts(captions, origin, "caption")))
    return Reading("captions", entries, by_id=True)
