"""What is asked about each picture."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from uniperceiver.errors import InputError
from uniperceiver.fields.schema import infer_schema, schema_of_texts
from uniperceiver.model import BASE, ModelConfig

Kind = Literal["fields", "classification", "caption", "vqa"]

KEYS: dict[Kind, str] = {"fields": "fields", "classification": "label", "vqa": "answer", "caption": "caption"}
"""Where a row of the labels has its value."""
_MOST_NAMES = 1000


def typed_names(lines: Sequence[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(filter(None, map(str.strip, lines))))
    if len(names) > _MOST_NAMES:
        raise InputError(f"There are {len(names):,} names, but the page takes at most {_MOST_NAMES:,}.")
    return names


@dataclass(frozen=True)
class Job:
    kind: Kind
    schema: str = ""
    """The JSON Schema of the fields."""
    labels: tuple[str, ...] = ()
    question: str = ""

    @classmethod
    def typed(cls, kind: Kind, texts: Sequence[str]) -> "Job":
        """From the names of fields or classes, or a question."""
        if kind == "caption":
            return cls(kind)
        if len(names := typed_names(texts)) < (2 if kind == "classification" else 1):
            wanted = {"fields": "the names of the fields", "classification": "two or more classes", "vqa": "a question"}
            raise InputError(f"Give {wanted[kind]}.")
        if kind == "fields":
            return cls(kind, schema=json.dumps(schema_of_texts(names)))
        return cls(kind, question=" ".join(names)) if kind == "vqa" else cls(kind, labels=names)

    @classmethod
    def taught(cls, config: ModelConfig, task: str | None) -> "Job | None":
        """That of the model's only task, or of the one called `task`. No task remembers its questions."""
        cards = [x for x in config.tasks if x.name != BASE and x.kind in KEYS and task in (None, x.name)]
        if len(cards) != 1 or cards[0].kind == "vqa":
            return None
        return cls(cards[0].kind, cards[0].schema, cards[0].labels)  # type: ignore[arg-type]

    @classmethod
    def of_rows(cls, rows: Mapping[str, Mapping[str, Any]]) -> "Job | None":
        """That of labels which are there already, by their file."""
        first = next(iter(rows.values()), {})
        kind = next((kind for kind, key in KEYS.items() if key in first), None)
        if kind == "fields":
            return cls(kind, json.dumps(infer_schema([(name, row.get("fields")) for name, row in rows.items()])))
        return kind and cls(kind, question=str(first.get("question", "")) if kind == "vqa" else "")
