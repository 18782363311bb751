"""The single values in a JSON object, by JSON Pointer: `/total`, `/lines/0/count`."""

import json
import re
from collections.abc import Iterator
from typing import Any

_PIECE = re.compile(rb'"(?:[^"\\]|\\.)*(?:"(?P<key>:)?|\\?\Z)|[\w.+-]+|\[\]|\{\}|(?P<bracket>[][{}])', re.S)


def leaves(value: Any, pointer: str = "") -> dict[str, Any]:
    """In the order of the text. An empty list or object counts as one value."""
    if not (isinstance(value, dict | list) and value):
        return {pointer: value} if pointer else {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in items for at, leaf in leaves(item, f"{pointer}/{_escaped(key)}").items()}


def _escaped(key: object) -> str:
    return str(key).replace("~", "~0").replace("/", "~1")


def with_leaves(value: Any, new: dict[str, Any], pointer: str = "") -> Any:
    """A copy with the `new` values in place of those at their pointers."""
    if isinstance(value, dict):
        return {key: with_leaves(item, new, f"{pointer}/{_escaped(key)}") for key, item in value.items()}
    if isinstance(value, list):
        return [with_leaves(item, new, f"{pointer}/{index}") for index, item in enumerate(value)]
    return new.get(pointer, value)


def field_of(pointer: str) -> str:
    """The same for all entries of a list: `lines/*/count`."""
    first, *rest = pointer.split("/")[1:]
    return "/".join([first, *("*" if part.isdigit() else part for part in rest)])


def as_text(value: Any) -> str:
    """For a person to read."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def comparable(value: Any) -> Any:
    """Equal for values that count as the same: texts without their case and spaces, and all ways to say nothing."""
    if isinstance(value, str):
        return "".join(value.casefold().split()) or None
    if isinstance(value, bool):
        return (value,)  # Or true would equal 1.
    return None if value in ([], {}) else value


def parse(text: bytes) -> tuple[Any, list[range]]:
    """The object that a model wrote, and the bytes of each of its `leaves`. A cut text gives its whole values."""
    spans, unclosed, whole = [], [], b"{}"
    for piece in _PIECE.finditer(text):
        if piece["bracket"] in (b"{", b"["):
            unclosed.append(b"}" if piece[0] == b"{" else b"]")
        elif piece["bracket"]:
            unclosed.pop()
        elif not piece["key"] and (piece.end() < len(text) or not unclosed):
            # The byte after a number is where the model chose to end it.
            spans.append(range(piece.start(), piece.end() + piece[0][-1:].isdigit()))
            whole = text[: piece.end()] + b"".join(reversed(unclosed))
    return json.loads(whole.decode(errors="replace")), spans


def compare(found: Any, expected: Any) -> Iterator[tuple[str, Any, Any, bool]]:
    """For every value that either object has: its pointer, the two values, and whether they are the same."""
    ours, theirs = leaves(found), leaves(expected)
    pointers = {**theirs, **ours}
    parents = {pointer[:at] for pointer in pointers for at, each in enumerate(pointer) if each == "/"}
    for pointer in pointers:
        a, b = ours.get(pointer), theirs.get(pointer)
        if pointer not in parents:
            yield pointer, a, b, comparable(a) == comparable(b)
        elif comparable(a if pointer in ours else b) is not None:  # One side has a value, and the other a list.
            yield pointer, a, b, False
