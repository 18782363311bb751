"""Which column or key holds which field of a record."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uniperceiver.data.formats import chat
from uniperceiver.data.formats.json_text import json_value
from uniperceiver.data.records import Need
from uniperceiver.data.rows import (
    MEDIA_KINDS,
    Row,
    Unlabelled,
    as_id,
    as_text,
    as_texts,
    file_row,
    is_media_name,
    plain,
)
from uniperceiver.data.split_names import SPLITS, split_name, splits_in
from uniperceiver.errors import InputError, suggest

# Plain forms, the most telling first.
_USUAL = {
    "file": "filepath imagepath imgpath videopath path relativepath relpath file filename imagefile imagefilename "
    "imagename imgname imgfile photoname picturename videofile videoname fname "
    "image img video photo picture pic clip media images files "
    "imageid videoid imgid photoid clipid youtubeid",
    "folder": "filepath folder directory dir subfolder path",
    "id": "imageid videoid cocoid id imgid uid",
    "captions": "caption sentence description raw text comment alttext alt desc cap txt reference annotation "
    "title prompt",
    "label": "goldlabel label class classname labelname category categoryname classlabel labels target isduplicate "
    "sentiment quality classid labelid classindex categoryid species breed action tag choice",
    "question": "question questiontext query prompt q questions",
    "answers": "answer multiplechoiceanswer answertext ans response a label",
    "system": "system systemprompt",
    "history": "history",
    "fields": "fields",
    "texts": "sentence text review content passage document body tweet sentences",
    "split": "split subset set partition fold phase stage datasplit dataset usage",
}
_PAIRS = (
    "sentence1 sentence2, 1string 2string, question1 question2, question sentence, premise hypothesis, text1 text2, "
    "texta textb, sentencea sentenceb"
)
# Failing a usual name, a short name with one of these words will do: "English caption", "Class (final)".
_KEYWORDS = {
    "captions": {"caption", "captions", "description"},
    "label": {"label", "class", "category"},
    "question": {"question"},
    "answers": {"answer", "answers"},
    "split": {"split"},
    "any": {"caption", "label", "class", "question", "answer"},
}
# A text may happen to end in a file name.
_PROSE = re.compile(
    "(" + "|".join(f"{_USUAL['captions']} {_USUAL['texts']} {_PAIRS}".replace(",", "").split()) + r")s?\d*"
)
_ABOUT = {"id", "ids", "no", "nr", "num", "number", "index", "idx", "count", "length", "len", "type", "score", "source"}
_REQUIRED: dict[Need, tuple[str, ...]] = {
    "fields": ("file", "fields"),
    "question": ("file", "question", "answers"),
    "captions": ("file", "captions"),
    "label": ("file", "label"),
    "labelled_text": ("texts", "label"),
    "text": ("texts",),
}
_FIELDS = ("file", "id", "captions", "label", "question", "answers", "fields", "texts", "split")
_FIELD_SYNONYMS = {"image": "file", "video": "file", "caption": "captions", "answer": "answers", "text": "texts"}
# Alpaca's and PaliGemma's names for a question and its answer, which say little apart.
_INSTRUCTIONS = {"output": ("instruction", "input"), "suffix": ("prefix",)}
_EXTRAS = {"captions": ["label"], "question": ["system", "history"], "fields": ["captions"]}
_TICKS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


class UnknownColumns(Unlabelled):
    """A table lacks a column that the task needs, or gives it an unusual name."""


@dataclass(frozen=True)
class Columns:
    """The positions in a row of each field that it has."""

    kind: Need
    positions: Mapping[str, Sequence[int]]
    classes: Sequence[str] = ()
    """Where each class has a column of 0 and 1, their names."""
    keys: Sequence[str] = ()
    """Where each of a record's `fields` has a column, their names."""

    @property
    def width(self) -> int:
        """How many cells a row must have. Of several captions or answers, only the first is needed."""
        return 1 + max(min(at) if name in ("captions", "answers") else max(at) for name, at in self.positions.items())

    def row(self, path: Path, cells: Sequence[Any], origin: str) -> Row:
        """None stands for a cell or key that is absent, and a `Path` for a file that is already found."""
        found: dict[str, list[Any]] = {}
        first: dict[str, Any] = {}
        for name, positions in self.positions.items():
            values = [cells[at] for at in positions if at < len(cells)]
            if len(values) > 1 and name in ("file", "captions", "answers"):  # Spare columns may be empty.
                values = [value for value in values if value not in (None, "")]
            found[name], first[name] = values, values[0] if values else None
        files = first["file"] if isinstance(first.get("file"), list) else [first.get("file")]
        if self.kind == "question":
            question = "\n".join(filter(None, (as_text(each, origin, "question") for each in found["question"])))
            row = chat.instruction(path, origin, files, question, first.get("system"), first.get("history"))
        else:
            row = file_row(path, origin, files[0] if len(files) == 1 else files) if "file" in found else Row(origin)
        for name in found.keys() & {"captions", "answers", "texts"}:
            setattr(row, name, tuple(text for value in found[name] for text in as_texts(value, origin, name[:-1])))
        label = self._ticked(found["label"], origin) if self.classes else first.get("label")
        if "label" in _REQUIRED[self.kind] or not isinstance(label, list | dict):
            row.label = as_text(label, origin, "label") or None
        if "times" in found:  # Kinetics' clips are saved as the video's id, start and end.
            row.alias = "_".join([row.name, *(str(second).removesuffix(".0").zfill(6) for second in found["times"])])
        if self.keys:
            row.fields = dict(zip(self.keys, (cell or None for cell in found["fields"]), strict=True))
        elif (fields := first.get("fields")) not in (None, ""):
            row.fields = json_value(f"{origin}, fields", fields) if isinstance(fields, str) else fields
            if not isinstance(row.fields, dict):
                raise InputError(f'{origin}: expected the fields as an object, such as {{"total": "4.20"}}.')
        row.id, row.folder = as_id(first.get("id"), origin), as_text(first.get("folder"), origin, "folder")
        row.split = as_text(first.get("split"), origin, "split") or None
        return row

    def _ticked(self, cells: Sequence[Any], origin: str) -> list[str]:
        ticks = [_TICKS.get(str(cell).lower()) for cell in cells]
        if None in ticks:
            raise InputError(f"{origin}: the column {self.classes[ticks.index(None)]!r} must hold 0 or 1.")
        return [name for name, tick in zip(self.classes, ticks, strict=True) if tick and name != "Unlabeled"]


def choose_columns(
    names: Sequence[str], sample: Sequence[Sequence[Any]], mapping: Mapping[str, str], need: Need | None
) -> Columns | None:
    """The columns that make records of the kind needed, or of the richest kind; None if there are none.

    `sample` holds a few rows, which show where the file names are. `mapping` is `Source.columns`.
    """
    keys = [plain(name) for name in names]
    given = _mapped(names, keys, mapping)
    if given is None:
        return None
    taken = {at for positions in given.values() for at in positions}
    keys = ["" if at in taken else key for at, key in enumerate(keys)]
    cells = [[row[at] for row in sample if at < len(row)] for at in range(len(keys))]
    media = [at for at, column in enumerate(cells) if any(map(_is_file, column))]
    embedded = [at for at in media if any(isinstance(cell, Path) for cell in cells[at])]
    files = given.get("file") or _files(keys, [at for at in embedded or media if at not in taken])
    found = {"file": files, "texts": _texts(keys)}
    free = ["" if at in files else key for at, key in enumerate(keys)]
    for name in ("captions", "label", "question", "answers", "split"):
        found[name] = _named(name, free) or _by_keyword(name, names, free)
    found["folder"] = [at for at in _named("folder", free) if at not in media]
    found |= {name: _named(name, keys) for name in ("id", "fields")}
    # Only in rows of instructions: in a doctor's table, "system" and "history" are about the patient.
    is_prompt = not {"query", "instruction", "prompt"}.isdisjoint(keys)
    found |= {name: _named(name, keys) if is_prompt else [] for name in ("system", "history")}
    for answer, asked in _INSTRUCTIONS.items():
        if {answer, asked[0]} <= set(keys) and not found["question"] and (need or not found["captions"]):
            found["question"] = [keys.index(key) for key in asked if key in keys]
            found["answers"] = [keys.index(answer)]
    found |= given
    found["times"] = [keys.index(key) for key in ("timestart", "timeend") if key in keys]
    if "split" not in given and (at := found["split"]) and not _holds_splits(keys[at[0]], cells[at[0]]):
        found["split"] = []
    others = [at for at, key in enumerate(free) if key and at not in (*found["id"], *found["split"])]
    ticks = [at for at in others if cells[at] and all(str(cell).lower() in _TICKS for cell in cells[at])]
    # Beside other columns, these may be unrelated flags, unless each row has exactly one.
    is_one_hot = ticks == others or (
        set(found["captions"] + found["question"]) <= set(ticks)
        and all(sum(_TICKS[str(row[at]).lower()] for at in ticks if at < len(row)) == 1 for row in sample)
    )
    if is_one_hot and files and len(ticks) > 1 and not found["label"] and need in (None, "label"):
        return _columns("label", found | {"label": ticks}, classes=[names[at] for at in ticks])

    # With no task to ask for them, columns are fields only if they are several and none looks like anything else.
    is_form = len(others) > 1 and not any(word in keys[at] for at in others for word in _KEYWORDS["any"])
    is_form = is_form and bool(files) and not any(found[name] for name in ("captions", "label", "question", "texts"))
    if need in (None, "fields") and ("fields" in given or (not found["fields"] and (need or is_form))):
        rest = [at for at, name in enumerate(names) if name and at not in (*found["file"], *found["split"])]
        chosen = given.get("fields", rest)
        is_object = "fields" in given and len(chosen) == 1 and any(str(each)[:1] == "{" for each in cells[chosen[0]])
        if found["file"] and chosen and not is_object:
            return _columns("fields", found | {"fields": chosen, "captions": []}, keys=[names[at] for at in chosen])

    def complete() -> Need | None:
        kinds = [need] if need else list(_REQUIRED)
        if not need and found["question"] and found["file"] and not found["captions"]:  # Do not pass over questions.
            kinds = ["fields", "question"]
        return next((kind for kind in kinds if all(found[name] for name in _REQUIRED[kind])), None)

    kind = complete()
    if kind is None and not found["file"]:  # Many tables name files only by an id without a suffix.
        found["file"] = [keys.index(key) for key in ("id", "name") if key in keys][:1]
        kind = complete()
    if kind is None:
        return None
    if kind == "question" and "id" not in given:
        found["id"] = [keys.index(key) for key in ("questionid", "qid", "id") if key in keys][:1]
    elif kind not in MEDIA_KINDS and not found["id"]:
        found["id"] = [keys.index(key) for key in ("idx", "index") if key in keys][:1]
    return _columns(kind, found)


def _columns(kind: Need, found: dict[str, list[int]], classes: Sequence[str] = (), keys: Sequence[str] = ()) -> Columns:
    extras = ["id", "split", *(["folder", "times"] if kind in MEDIA_KINDS else []), *_EXTRAS.get(kind, [])]
    return Columns(kind, {name: found[name] for name in (*_REQUIRED[kind], *extras) if found[name]}, classes, keys)


def _holds_splits(key: str, cells: list[Any]) -> bool:
    """Columns such as "fold" also hold other things, and "dataset" more often a source, such as "coco_train2017"."""
    words = [cell for cell in cells if isinstance(cell, str) and cell]
    if key in ("dataset", "usage"):
        return bool(words) and all(split_name(word) in SPLITS for word in words)
    return key == "split" or any(map(splits_in, words))


def unknown_columns(where: str, names: Sequence[str], mapping: Mapping[str, str], need: Need | None) -> UnknownColumns:
    """The error for a table in which `choose_columns` found nothing."""
    listed = ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")
    keys = [plain(name) for name in names]
    for field, column in mapping.items():
        if _mapped(names, keys, {field: column}) is None:
            return UnknownColumns(f"{where}: COLUMNS.{field} is {column!r}, but the columns are {listed}.")
    wanted = " and ".join(_REQUIRED[need]) if need else "file with captions, label, fields or questions; or texts"
    return UnknownColumns(
        f"{where}: expected columns for {wanted}, but found {listed}. Rename them, or say which is which in COLUMNS."
    )


def field_name(typed: str) -> str:
    """The field of a record that a key of `Source.columns` stands for."""
    field = _FIELD_SYNONYMS.get(plain(typed), plain(typed))
    if field not in _FIELDS:
        raise InputError(f"COLUMNS.{typed} is not a field of a record. {suggest(typed, _FIELDS)}")
    return field


def _mapped(names: Sequence[str], keys: list[str], mapping: Mapping[str, str]) -> dict[str, list[int]] | None:
    given = {}
    for typed, column in mapping.items():
        field = field_name(typed)
        wanted = [column] if plain(column) in keys else column.split(",")
        if not all(plain(name) in keys for name in wanted):
            return None
        given[field] = [names.index(name) if name in names else keys.index(plain(name)) for name in wanted]
    return given


def _is_file(cell: Any) -> bool:
    return _is_file(cell[0]) if isinstance(cell, list) and cell else isinstance(cell, Path) or is_media_name(cell)


def _files(keys: list[str], media: list[int]) -> list[int]:
    named = [at for usual in _USUAL["file"].split() for at, key in enumerate(keys) if key == usual]
    if both := [at for at in named if at in media]:
        return both
    local = [at for at in media if "url" not in keys[at] and not _PROSE.fullmatch(keys[at])]
    if len(local) == 1:
        return local
    if len(named) > 1 and keys[named[0]] in _USUAL["folder"].split():  # A folder, then a name without a suffix.
        return named[1:2]
    return named[:1] or ([] if local else [at for at in media if "url" in keys[at]][:1])


def _named(field: str, keys: list[str]) -> list[int]:
    for usual in _USUAL[field].split():
        pattern = re.compile(usual + (r"s?\d*" if field in ("captions", "answers") and len(usual) > 1 else ""))
        if found := [at for at, key in enumerate(keys) if pattern.fullmatch(key)]:
            return found
    return []


def _by_keyword(field: str, names: Sequence[str], keys: list[str]) -> list[int]:
    found = []
    for at, name in enumerate(names):
        words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name[:80]).casefold())
        if keys[at] and len(words) <= 3 and _KEYWORDS[field].intersection(words) and _ABOUT.isdisjoint(words):
            found.append(at)
    # Numbered columns belong together. Others, such as one per language, need the user's choice.
    return found if len({re.sub(r"\d", "", keys[at]) for at in found}) == 1 else []


def _texts(keys: list[str]) -> list[int]:
    for pair in _PAIRS.split(","):
        if all(key in keys for key in pair.split()):
            return [keys.index(key) for key in pair.split()]
    return _named("texts", keys)[:1]
