"""Label Studio's JSON export. Its CSV and JSON-MIN exports are ordinary tables."""

from collections.abc import Sequence
from typing import Any

from uniperceiver.errors import InputError

_FIELDS = {"text": "caption", "choices": "label"}


def is_task(value: dict[str, Any]) -> bool:
    return isinstance(value.get("data"), dict) and isinstance(value.get("annotations"), list)


def flatten(tasks: Sequence[tuple[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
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
