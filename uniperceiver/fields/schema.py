"""JSON Schemas: reading one, inferring one from labelled objects, and putting an object into its form."""

import json
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import combinations
from pathlib import Path
from typing import Any

from uniperceiver.errors import InputError

Schema = dict[str, Any]
Labelled = Sequence[tuple[str, Any]]
"""Values, each with the file and line that it came from."""

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
_MOST_KEYS, _MOST_DEPTH = 300, 16

logger = logging.getLogger(__name__)


def read_schema(source: str | os.PathLike[str] | Mapping[str, Any]) -> Schema:
    try:
        schema = json.loads(json.dumps(source) if isinstance(source, Mapping) else Path(source).read_bytes())
    except (ValueError, RecursionError, TypeError) as error:
        raise InputError(f"The schema {source} is not valid JSON: {error}") from error
    if not isinstance(schema, dict) or not isinstance(_branch(schema, schema, "object").get("properties"), dict):
        raise InputError(
            f"The schema {source} must describe an object with its properties, as this one does: "
            '{"type": "object", "properties": {"total": {"type": "string"}}, "required": ["total"]}'
        )
    _require_nullable(schema, schema)
    return schema


def _require_nullable(schema: Any, root: Schema) -> None:
    """A key that may be null is always written, so that its absence too gets a confidence and a score."""
    if not isinstance(schema, dict):
        return
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        nullable = [key for key, each in properties.items() if key not in required and _allows(each, root, "null")]
        schema["required"] = [*required, *nullable]
    for key in ("properties", "$defs", "definitions", "anyOf", "oneOf", "items"):
        inner = [schema.get(key)] if key == "items" else schema.get(key)
        for each in inner.values() if isinstance(inner, dict) else inner if isinstance(inner, list) else ():
            _require_nullable(each, root)


def extended(schema: Schema, by: Schema) -> Schema:
    """With the fields of another schema that it lacks."""
    if not (new := {key: each for key, each in properties_of(by).items() if key not in properties_of(schema)}):
        return schema
    own = _branch(schema, schema, "object")
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf")}
    return rest | own | {"properties": own["properties"] | new, "required": [*own.get("required", ()), *new]}


def infer_schema(values: Labelled, pointer: str = "") -> Schema:
    """Every key is always written, and may be null. A text stays a text, whatever it looks like."""
    given = [(origin, value) for origin, value in values if value is not None and value != ""]
    first_of = {_TYPES[type(value)]: origin for origin, value in reversed(given)}
    if len(first_of) > 1:
        found = " but ".join(
            f"{'an' if kind[0] in 'ao' else 'a'} {kind} in {origin}" for kind, origin in first_of.items()
        )
        raise InputError(f"The field {pointer} is {found}. Give it one type, or set the task's SCHEMA.")
    if pointer.count("/") > _MOST_DEPTH:
        raise InputError(f"{values[0][0]}: the fields are nested more than {_MOST_DEPTH} deep.")
    kind, schema = next(iter(first_of), "string"), dict[str, Any]()
    if kind == "object":
        keys = _keys(given, pointer)
        properties = {key: infer_schema([(at, x.get(key)) for at, x in given], f"{pointer}/{key}") for key in keys}
        schema = {"properties": properties, "required": keys, "additionalProperties": False}
    elif kind == "array":
        schema = {"items": infer_schema([(at, item) for at, items in given for item in items], f"{pointer}/*")}
    elif kind == "number" and all(isinstance(value, int) for _, value in given):
        kind = "integer"
    may_lack = pointer and (not pointer.endswith("/*") or len(given) < len(values))
    return {"type": [kind, "null"] if may_lack else kind, **schema}


def schema_of_texts(names: Sequence[str]) -> Schema:
    """As it would be inferred from documents that have a text under each of these names."""
    return infer_schema([("the names", dict.fromkeys(names))])


def _keys(objects: Labelled, pointer: str) -> list[str]:
    """In the order of the fullest object. Two that look alike and never meet are one key, misspelt."""
    places: dict[str, dict[int, str]] = {key: {} for key in max((each for _, each in objects), key=len)}
    for number, (origin, each) in enumerate(objects):
        for key in each:
            places.setdefault(key, {})[number] = origin
    if len(places) > _MOST_KEYS:
        raise InputError(f"The objects at {pointer or '/'} have over {_MOST_KEYS} keys. Put the values in a list.")
    for a, b in combinations(places, 2):
        if places[a].keys().isdisjoint(places[b]) and _look_alike(a, b):
            spellings = (f"{key!r} in {next(iter(places[key].values()))} ({len(places[key])} in all)" for key in (a, b))
            message, counts = f"A key is spelt {' and '.join(spellings)}.", sorted(len(places[key]) for key in (a, b))
            if _plain(a) == _plain(b) or counts[0] <= max(counts[1] // 10, 2):
                raise InputError(f"{message} Use one spelling, or set the task's SCHEMA.")
            logger.warning("%s Both are common, so they are taken for two fields.", message)
    return list(places)


def _plain(key: str) -> str:
    return re.sub(r"[\s_.-]", "", key.casefold())


def _look_alike(a: str, b: str) -> bool:
    a, b = _plain(a), _plain(b)
    return re.findall(r"\d+", a) == re.findall(r"\d+", b) and SequenceMatcher(None, a, b).ratio() >= 0.9


def conform(value: Any, schema: Any, root: Schema) -> Any:
    """The value as a model is to write it: keys in the schema's order, and null for those that it lacks.

    A table's cells are texts, so a text becomes a number, a boolean or a list where the schema has no place for one.
    """
    if isinstance(value, str) and not _allows(schema, root, "string"):
        with suppress(ValueError):
            value = json.loads(value.lower() if value.lower() in ("true", "false") else value)
    if value is None or value == "":
        return None if _allows(schema, root, "null") else value
    if isinstance(value, float) and value.is_integer() and not _allows(schema, root, "number"):
        return int(value)
    branches = [each for each in _branches(schema, root) if _has_type(each, _TYPES[type(value)])] or [{}]
    given = set(value) if isinstance(value, dict) else set()
    own = max(branches, key=lambda each: len(given & set(each.get("properties", ()))))
    if isinstance(value, list):
        return [conform(item, own.get("items"), root) for item in value]
    if not isinstance(value, dict):
        return value
    properties, required = own.get("properties", {}), own.get("required", ())
    written = {key: conform(value.get(key), properties.get(key), root) for key in {**properties, **value}}
    return {key: item for key, item in written.items() if key in required or item is not None}


def _branches(schema: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """The alternatives that a schema offers, with references followed."""
    if not isinstance(schema, dict) or depth > _MOST_DEPTH:
        yield {}
    elif isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for part in reference.split("/")[1:]:
            target = target.get(part) if isinstance(target, dict) else None
        yield from _branches(target, root, depth + 1)
    elif isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        yield from (branch for each in options for branch in _branches(each, root, depth + 1))
    else:
        yield schema


def _has_type(schema: Schema, kind: str) -> bool:
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return kind in {_TYPES.get(type(value), "null") for value in values}
    kinds = schema.get("type", "object" if "properties" in schema else kind)
    return kind in (kinds if isinstance(kinds, list) else [kinds])


def _branch(schema: Any, root: Schema, kind: str) -> Schema:
    return next((each for each in _branches(schema, root) if _has_type(each, kind)), {})


def _allows(schema: Any, root: Schema, kind: str) -> bool:
    return any(_has_type(each, kind) for each in _branches(schema, root))


def properties_of(schema: Schema) -> Schema:
    """The fields at its top level."""
    return _branch(schema, schema, "object").get("properties", {})


def describe(schema: Any, root: Schema, *, types: bool = False, depth: int = 0) -> str:
    """Its keys on one line, with their descriptions: `date, lines [{name, count}]`."""
    if "properties" in (own := _branch(schema, root, "object")) and depth < 4:
        parts = []
        for key, each in own["properties"].items():
            note = f"({each['description']})" if isinstance(each, dict) and "description" in each else ""
            parts.append(" ".join(filter(None, [key, describe(each, root, types=types, depth=depth + 1), note])))
        return f"{{{', '.join(parts)}}}" if depth else ", ".join(parts)
    if "items" in (own := _branch(schema, root, "array")) and depth < 4:
        return f"[{describe(own['items'], root, types=types, depth=depth + 1)}]"
    kinds = [kind for kind in ("string", "number", "integer", "boolean") if types and _allows(schema, root, kind)]
    return f"<{'|'.join(kinds)}>" if kinds else ""


def blank_of(schema: Any, root: Schema, depth: int = 0) -> Any:
    """Its form with nothing filled in: None for each value, and one entry in each list."""
    if "properties" in (own := _branch(schema, root, "object")) and depth < _MOST_DEPTH // 2:
        return {key: blank_of(each, root, depth + 1) for key, each in own["properties"].items()}
    if "items" in (own := _branch(schema, root, "array")) and depth < _MOST_DEPTH // 2:
        return [blank_of(own["items"], root, depth + 1)]
    return None


def most_values(schema: Any, root: Schema, depth: int = 0) -> float:
    """How many single values an object of this schema can have."""
    if depth > 4:
        return math.inf
    if "properties" in (own := _branch(schema, root, "object")):
        return sum(most_values(each, root, depth + 1) for each in own["properties"].values())
    if "items" in (own := _branch(schema, root, "array")):
        return own.get("maxItems", math.inf) * most_values(own["items"], root, depth + 1)
    return 1


def prompt_for(schema: Schema) -> str:
    return f"Extract as JSON: {describe(schema, schema)}"
