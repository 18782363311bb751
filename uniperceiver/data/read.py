"""The one way in for annotations: a format gives rows, and the steps here make records of them."""

import json
import logging
from dataclasses import replace

from uniperceiver.data.class_names import name_labels
from uniperceiver.data.locate import locate
from uniperceiver.data.records import Need, Record, Source
from uniperceiver.data.rows import MEDIA_KINDS, Annotations, Row, as_json
from uniperceiver.data.sources import read_source
from uniperceiver.data.split_names import select_split, without_unlabelled_tests
from uniperceiver.errors import InputError
from uniperceiver.inputs.conversation import Conversation, Message, Picture

logger = logging.getLogger(__name__)


def read_records(source: Source, need: Need | None = None) -> list[Record]:
    """The records of a source, in its order: one per captioned file, labelled row, question or text.

    With no `need`, the kind is detected. Media files are located but not opened, and need not exist. Rows that lack
    the text that their kind needs are left out, with a notice.
    """
    annotations = read_rows(source, need)
    records = make_records(annotations)
    gaps = [(row.origin, row.gap) for row in annotations.rows if row.gap]
    if not records:
        raise InputError(f"{source.path} has no complete records. {gaps[0][0]}: the {gaps[0][1]} is empty.")
    if gaps:
        message = "%s: the %s is empty and is left out (%d in all; `uniperceiver check-data` lists them)."
        logger.warning(message, *gaps[0], len(gaps))
    return records


def read_rows(source: Source, need: Need | None) -> Annotations:
    """The rows of the split asked for, with their files found, their labels named and their gaps noted."""
    annotations = read_source(source, need)
    if not annotations.rows:
        raise InputError(f"{source.path} has no records. Check that it is the right file, and complete.")
    rows = without_unlabelled_tests(select_split(annotations.rows, source), annotations.kind)
    if annotations.kind in MEDIA_KINDS:
        locate(rows, source.path, source.media)
    if annotations.kind in ("label", "labelled_text") and (names := source.label_names or annotations.class_file):
        name_labels(rows, names, source.encoding, required=source.label_names is not None)
    answered = any(any(row.answers) for row in rows)
    for row in rows:
        row.gap = _gap(row, annotations.kind, answered)
    return replace(annotations, rows=rows)


def _gap(row: Row, kind: Need, answered: bool) -> str | None:
    """Questions of which none is `answered` are a test set, and lack nothing."""
    if kind == "captions":
        return None if row.captions and all(row.captions) else "caption"
    if kind == "question":
        is_asked = row.question or (row.conversation and row.conversation.messages[-1].parts)
        return "question" if not is_asked else "answer" if answered and not "".join(row.answers).strip() else None
    if kind == "fields":
        return "object of fields" if row.fields is None else None
    if kind != "label" and not (row.texts and all(row.texts)):
        return "text"
    return "label" if kind != "text" and not row.label else None


def make_records(annotations: Annotations) -> list[Record]:
    """Drop what is empty, and group the captions of each file."""
    if annotations.kind != "captions":
        return [_record(row, row.id, row.captions) for row in annotations.rows if not row.gap]
    groups: dict[tuple[object, str | None], list[Row]] = {}
    for row in annotations.rows:
        groups.setdefault((row.id if annotations.by_id else row.file, row.split), []).append(row)
    # Ids that change within a file number the rows or the captions, and do not identify the file.
    has_ids = all(len({row.id for row in group} - {None}) <= 1 for group in groups.values())
    return [
        _record(group[0], next((row.id for row in group if row.id is not None and has_ids), None), captions)
        for group in groups.values()
        if (captions := tuple(caption for row in group for caption in row.captions if caption))
    ]


def _record(row: Row, id: str | int | None, captions: tuple[str, ...]) -> Record:
    answers, file = tuple(filter(None, row.answers)), row.shown[-1].file if row.shown else None
    conversation = row.conversation and Conversation(tuple(map(_with_paths, row.conversation.messages)))
    fields = row.fields and json.loads(as_json(row.fields))  # With only JSON's own types.
    return Record(
        row.origin, file, id, captions, row.label, row.question, answers, row.texts, row.split, conversation, fields
    )


def _with_paths(message: Message) -> Message:
    parts = (part if isinstance(part, str) else Picture(part.source.file) for part in message.parts)
    return Message(message.role, tuple(parts))
