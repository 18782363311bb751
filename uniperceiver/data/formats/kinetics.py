"""The `annotation.json` of Kinetics and Moments in Time. Kinetics' CSV lists are ordinary tables."""

from typing import Any

from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import Annotations, Row, as_text, by_plain_key
from uniperceiver.errors import InputError


def read(source: Source, top: dict[str, Any], need: Need | None) -> Annotations | None:
    """None if the file's object, `top`, has another layout."""
    if not isinstance(top.get("database"), dict):
        return None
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
