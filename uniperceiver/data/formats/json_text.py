"""From the text of a JSON or JSON Lines file to values."""

import json
import re
from pathlib import Path
from typing import Any

from uniperceiver.data.rows import is_media_name
from uniperceiver.errors import InputError

JSON_SUFFIXES = (".json", ".jsonl", ".jsonline", ".jsonlines", ".ndjson")

_BETWEEN = re.compile(r"(?:[\s,\x1e]++|(?:#|//)[^\n]*+)*+")
_START = re.compile(r'\s*+(?:\[\s*+)?\{\s*+"|\s*+\[\s*+(?:\[\s*+)?"[^"\n]*+"\s*+[,\]]')


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES or _START.match(text) is not None


def json_values(path: Path | str, text: str) -> list[tuple[int, Any]]:
    """Each top-level value with the line that it starts on. NaN is null."""
    values, line, counted, position = [], 1, 0, 0
    while (gap := _BETWEEN.match(text, position)) and (position := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # A broken row of JSON Lines is often noticed only on the row after it.
            within = f" in the value that starts on line {line}" if error.lineno != line else ""
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON{within} "
                f"({error.msg.removesuffix(' at')}). Look for a cut-off file, a trailing comma or single quotes."
            ) from error
        except (RecursionError, ValueError) as error:
            cause = "nested too deeply to be annotations" if isinstance(error, RecursionError) else error
            raise InputError(f"{path}, from line {line}: {cause}.") from error
        values.append((line, value))
    return values


def json_value(path: Path | str, text: str) -> Any:
    """The value of a JSON file, or the list of the values of a JSON Lines file."""
    values = [value for _, value in json_values(path, text)]
    return values[0] if len(values) == 1 else values


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` keeps the last of a repeated key, which would lose all of a file's captions but one."""
    if len(merged := dict(pairs)) == len(pairs):
        return merged
    merged = {}
    for key, value in pairs:
        if key in merged and is_media_name(key):
            value = [each for part in (merged[key], value) for each in (part if isinstance(part, list) else [part])]
        elif merged.get(key, value) != value:
            raise ValueError(f"an object has the key {key[:80]!r} twice. Keep one")
        merged[key] = value
    return merged


class _Fraction(float):
    """A number that, as a label or an answer, is the text that was typed: 1.50 is not 1.5."""

    def __init__(self, typed: str) -> None:
        self.typed = typed

    def __str__(self) -> str:
        return self.typed


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_Fraction, parse_constant=lambda _: None, strict=False
)
