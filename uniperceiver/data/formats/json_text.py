"""From the text of a JSON or JSON Lines file to values."""

import json
import re
from pathlib import Path
from typing import Any

from uniperceiver.errors import InputError

JSON_SUFFIXES = (".json", ".jsonl", ".jsonline", ".jsonlines", ".ndjson")

# In JSON a comma would stand between the end of one value and the start of the next.
_LINES = re.compile(r'\s*+.*[]}"][ \t]*+\n\s*+[{["]')
_START = re.compile(r'\s*+(?:\[\s*+)?\{\s*+"|\s*+\[\s*+(?:\[\s*+)?"[^"\n]*+"\s*+[,\]]')


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES or _START.match(text) is not None


def json_values(path: Path | str, text: str) -> list[tuple[int, Any]]:
    """The one value of JSON, or each of JSON Lines, with the line that it starts on. NaN is null."""
    values = []
    for number, part in enumerate(text.split("\n") if _LINES.match(text) else [text], 1):
        try:
            values += [(number, _DECODER.decode(part))] if part.strip() else []
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {number + error.lineno - 1}, column {error.colno}: not valid JSON "
                f"({error.msg.removesuffix(' at')}). Look for a cut-off file, a comment, a stray comma or ' for \"."
            ) from error
        except (RecursionError, ValueError) as error:
            cause = "nested too deeply to be annotations" if isinstance(error, RecursionError) else error
            raise InputError(f"{path}, from line {number}: {cause}.") from error
    return values


def json_value(path: Path | str, text: str) -> Any:
    """The value of a JSON file, or the list of the values of a JSON Lines file."""
    values = [value for _, value in json_values(path, text)]
    return values[0] if len(values) == 1 else values


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` keeps the last of a repeated key, which would lose all of a file's captions but one."""
    if len(merged := dict(pairs)) < len(pairs):
        for key in (key for key, value in pairs if merged[key] != value):
            raise ValueError(
                f"an object has the key {key[:80]!r} twice. Keep one, with a list if it has several values"
            )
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
