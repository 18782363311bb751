"""VQAv2: a file of questions and a file of answers, which the test sets lack."""

import re
from pathlib import Path
from typing import Any

from uniperceiver.data.formats.coco import required_id
from uniperceiver.data.formats.json_text import json_value
from uniperceiver.data.formats.objects import expect, keys_of
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import Annotations, Row, as_text, as_texts, by_plain_key, plain
from uniperceiver.errors import InputError
from uniperceiver.textfiles import read_text


def read(source: Source, top: dict[str, Any], need: Need | None) -> Annotations | None:
    """From either file's object, `top`. None if it has another layout."""
    path, asked, told = source.path, keys_of(top.get("questions")), keys_of(top.get("annotations"))
    has_questions = {"questionid", "imageid"} <= asked and not asked & {"answer", "answers"}
    if not has_questions and not ({"questionid", "answers"} <= told and "question" not in told):
        return None
    named = re.search(r"(?:train|val|test(?:-dev)?)\d{4}", path.name)
    subset = (as_text(top.get("datasubtype"), str(path), "subtype") or (named[0] if named else "")).replace("-dev", "")

    def half(part: str) -> list[tuple[str, dict[str, Any]]]:
        if part in top:
            return expect(f"{path}, {part}", top[part])
        if partner := _partner(path, part):
            value = json_value(partner, read_text(partner, source.encoding))
            return expect(f"{partner}, {part}", by_plain_key(value).get(part) if isinstance(value, dict) else value)
        if part == "annotations" and "test" in subset + path.name:
            return []
        raise InputError(f"{path} is half of a VQA set. Put its {part} file, named alike, in the same folder.")

    answers = {
        str(required_id(each, "questionid", origin)): as_texts(each.get("answers"), origin, "answer")
        for origin, each in half("annotations")
    }
    rows = []
    for origin, each in half("questions"):
        own, image = required_id(each, "questionid", origin), str(required_id(each, "imageid", origin))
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
