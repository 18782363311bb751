"""Parsing a user's JSON or JSON Lines."""

import json
import re
from pathlib import Path
from typing import Any

from uniperceiver.data.entries import is_media_name
from uniperceiver.errors import InputError
from uniperceiver.textfiles import read_text

JSON_SUFFIXES = (".json", ".jsonl", ".jsonline", ".jsonlines", ".ndjson")

_BETWEEN = re.compile(r"(?:[\s,\x1e]++|(?:#|//)[^\n]*+)*+")
_START = re.compile(r'\s*+(?:\[\s*+)?\{\s*+"|\s*+\[\s*+(?:\[\s*+)?"[^"\n]*+"\s*+[,\]]')


class _RepeatedKey(Exception):
    pass


def is_json(path: Path, text: str) -> bool:
    """Whether a file is JSON or JSON Lines, by its suffix or by how it starts."""
    return path.suffix.lower() in JSON_SUFFIXES or _START.match(text) is not None


def parse_json(path: Path, text: str) -> list[tuple[int, Any]]:
    """Each top-level value with the line that it starts on. Fractions stay the text that was typed; NaN is null."""
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=str, parse_constant=lambda _: None, strict=False)
    values: list[tuple[int, Any]] = []
    line, counted, position = 1, 0, 0
    while (gap := _BETWEEN.match(text, position)) and (position := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # A broken row of JSON Lines is often noticed only on the row after it.
            within = f" in the value that starts on line {line}" if error.lineno != line else ""
            cause = "the file ends too soon" if error.pos >= len(text.rstrip()) else error.msg.removesuffix(" at")
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON{within} ({cause}). "
                "Look for a cut-off file, a trailing comma, a comment or single quotes."
            ) from error
        except RecursionError as error:
            raise InputError(f"{path}, line {line}: nested too deeply to be annotations.") from error
        except _RepeatedKey as error:
            raise InputError(f"{path}, from line {line}: an object has the key {error} twice. Keep one.") from error
        except ValueError as error:
            raise InputError(f"{path}, from line {line}: a number has thousands of digits. Quote it.") from error
        values.append((line, value))
    return values


def load_json(path: Path) -> Any:
    """The value in a JSON file, or the list of the values in a JSON Lines file."""
    values = [value for _, value in parse_json(path, read_text(path))]
    return values[0] if len(values) == 1 else values


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON parsers keep the last of a repeated key, which would lose all of a file's captions but one."""
    merged = dict(pairs)
    if len(merged) == len(pairs):
        return merged
    grouped: dict[str, list[Any]] = {}
    for key, value in pairs:
        grouped.setdefault(key, []).append(value)
    for key, values in grouped.items():
        if len(values) > 1 and is_media_name(key):
            merged[key] = [item for value in values for item in (value if isinstance(value, list) else [value])]
        elif any(value != values[0] for value in values[1:]):
            raise _RepeatedKey(repr(key[:80]))
    return merged
