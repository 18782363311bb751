"""The one way in for annotations, shared by training, evaluation and `check-data`."""

import logging
from dataclasses import replace
from pathlib import Path

from uniperceiver.data.entries import Entry, Reading, as_id, as_text, by_plain_key
from uniperceiver.data.jsonfiles import load_json
from uniperceiver.data.read_labels import read_label_names
from uniperceiver.data.read_sources import read_source
from uniperceiver.data.records import Need, Record, Source
from uniperceiver.errors import InputError

__all__ = ["read_caption_results", "read_label_names", "read_records"]

logger = logging.getLogger(__name__)


def read_records(source: Source, need: Need | None = None) -> list[Record]:
    """The records of a source, in its order: one per captioned file, labelled row, question or text.

    With no `need`, the kind is detected. Media files are located but not opened, and need not exist. Rows that lack
    the text that their kind needs are left out, with a notice.
    """
    reading = read_source(source, need)
    gaps = [(entry, gap) for entry in reading.entries if (gap := empty_field(entry, reading.kind))]
    records = make_records(reading)
    if not records:
        cause = f" {gaps[0][0].origin}: the {gaps[0][1]} is empty." if gaps else ""
        raise InputError(f"{source.path} has no complete records.{cause}")
    if gaps:
        logger.warning(
            "%s: the %s is empty and is left out (%d in all; `uniperceiver check-data` lists them).",
            gaps[0][0].origin,
            gaps[0][1],
            len(gaps),
        )
    return records


def read_caption_results(path: Path) -> dict[str | int, str]:
    """The caption of each image id in a COCO results file: a list of objects with `image_id` and `caption`."""
    rows = load_json(path)
    if isinstance(rows, dict):
        keyed = by_plain_key(rows)
        rows = [rows] if "imageid" in keyed else keyed.get("annotations")
    if not isinstance(rows, list) or not rows:
        raise InputError(f'{path}: expected a list such as [{{"image_id": 1, "caption": "A dog."}}].')
    results: dict[str | int, str] = {}
    seen = set()
    for at, row in enumerate(rows, 1):
        origin, keyed = f"{path}, entry {at}", by_plain_key(row) if isinstance(row, dict) else {}
        image_id = as_id(keyed.get("imageid"), origin)
        if image_id is None or keyed.get("caption") is None:
            raise InputError(f"{origin}: expected an object with image_id and caption.")
        if str(image_id) in seen:
            raise InputError(f"{origin}: image_id {image_id} has a second caption. Give one for each image.")
        seen.add(str(image_id))
        results[image_id] = as_text(keyed["caption"], origin, "caption")
    return results


def empty_field(entry: Entry, kind: Need) -> str | None:
    """The name of a text that this kind of entry needs and that is empty."""
    if kind == "captions":
        return None if entry.captions and all(entry.captions) else "caption"
    if kind == "question":
        return "question" if not entry.question else None if any(entry.answers) else "answer"
    if kind != "label" and not (entry.texts and all(entry.texts)):
        return "text"
    return "label" if kind != "text" and not entry.label else None


def make_records(reading: Reading) -> list[Record]:
    """Drop what is empty, and group the captions of each file."""
    if reading.kind != "captions":
        return [_record(entry) for entry in reading.entries if not empty_field(entry, reading.kind)]
    groups: dict[tuple[object, str | None], list[Entry]] = {}
    for entry in reading.entries:
        groups.setdefault((entry.id if reading.by_id else entry.file, entry.split), []).append(entry)
    # Ids that change within a file number the rows or the captions, and do not identify the file.
    has_ids = all(len({entry.id for entry in group} - {None}) <= 1 for group in groups.values())
    records = []
    for group in groups.values():
        if captions := tuple(caption for entry in group for caption in entry.captions if caption):
            file_id = next((entry.id for entry in group if entry.id is not None and has_ids), None)
            records.append(_record(replace(group[0], id=file_id, captions=captions)))
    return records


def _record(entry: Entry) -> Record:
    return Record(
        origin=entry.origin,
        file=entry.file,
        id=entry.id,
        captions=entry.captions,
        label=entry.label,
        question=entry.question,
        answers=tuple(filter(None, entry.answers)),
        texts=entry.texts,
        split=entry.split,
    )
