"""Parquet, as Hugging Face data sets, pandas and img2dataset write it. Pictures stay in the file until needed."""

import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uniperceiver.data.formats import objects
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import Annotations, is_media_name
from uniperceiver.errors import InputError, import_extra
from uniperceiver.inputs.members import Cell, member

logger = logging.getLogger(__name__)

_PICTURE = re.compile(r"(?i)image|img|photo|picture|video|clip|bytes|\b(jpe?g|png|webp|mp4)\Z")


def read(source: Source, need: Need | None) -> Annotations:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {source.path.name}")
    try:
        with parquet.ParquetFile(source.path) as file:
            values = list(_values(file, os.path.abspath(source.path), need))
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{source.path} is cut off or not Parquet ({error}). Copy or download it again.") from error
    return objects.read(source, [(f"{source.path}, row {at}", each) for at, each in enumerate(values, 1)], need)


def _values(file: Any, place: str, need: Need | None) -> Iterator[dict[str, Any]]:
    """Each row, with names for its class numbers and with paths into the file for its pictures."""
    leaves = [file.schema.column(at) for at in range(len(file.schema))]
    blobs = {
        at: leaf.path
        for at, leaf in enumerate(leaves)
        if leaf.converted_type == "NONE" and leaf.physical_type == "BYTE_ARRAY"
    }
    vectors = [leaf.path for leaf in leaves if leaf.max_repetition_level and leaf.physical_type in ("FLOAT", "DOUBLE")]
    vectors = [path for path in vectors if need != "fields" and not path.startswith("fields.")]
    light = [leaf.path for leaf in leaves if leaf.path not in (*blobs.values(), *vectors)]
    pictures = {at: path for at, path in blobs.items() if _PICTURE.search(path)}
    columns, classes, first = file.schema_arrow.names, _class_names(file), 0
    for group in range(file.num_row_groups):
        about = file.metadata.row_group(group)
        # Only where some pictures are absent must the column be read, to learn which.
        gaps = [path for at, path in pictures.items() if getattr(about.column(at).statistics, "null_count", None) != 0]
        rows = _rows(file.read_row_group(group, light + gaps, use_threads=False), place, first)
        for at, row in enumerate(rows):
            for column, names in classes.items():
                row[column] = _named(row.get(column), names)
            for path in pictures.values():
                column = max((name for name in columns if f"{path}.".startswith(f"{name}.")), key=len)
                cell, stored = Cell(column, group, at, None), row.get(column, {})
                if isinstance(stored, list):
                    names = [f"{first + at}-{item}" for item in range(len(stored))]
                    row[column] = [
                        _picture(place, name, cell._replace(item=item), stored[item]) for item, name in enumerate(names)
                    ]
                else:
                    row[column] = _picture(place, str(first + at), cell, stored)
        first += len(rows)
        yield from rows


def _rows(table: Any, place: str, first: int) -> list[dict[str, Any]]:
    """A column that Python cannot hold, such as times after the year 9999, does not keep the others from being read."""
    columns = {}
    for name in table.column_names:
        try:
            columns[name] = table[name].to_pylist()
        except (OverflowError, ValueError) as error:
            logger.warning("%s, from row %d: the column %r is left out (%s).", place, first + 1, name, error)
    return [{name: cells[at] for name, cells in columns.items()} for at in range(table.num_rows)]


def _picture(place: str, number: str, cell: Cell, stored: Any) -> str | Path:
    """`stored` is None, bytes, or an object of `path` and `bytes`, less what was not read."""
    name = stored.get("path") or "" if isinstance(stored, dict) else ""
    is_absent = stored is None or (isinstance(stored, dict) and stored.get("bytes", b"") is None)
    if is_absent and name:
        return name
    suffix = ".mp4" if re.search("(?i)video|clip|mp4", cell.column) else ".jpg"  # The content decides the format.
    name = f"{number}/{re.split(r'[/:]', name)[-1]}" if is_media_name(name) else number + suffix
    return member(place, name, None if is_absent else cell)


def _class_names(file: Any) -> dict[str, list[str]]:
    """Hugging Face keeps the names of a `ClassLabel` column in the schema."""
    about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = {
        name: each for name, each in about.get("info", {}).get("features", {}).items() if isinstance(each, dict)
    }
    return {name: names for name, each in features.items() if (names := each.get("feature", each).get("names"))}


def _named(label: Any, names: list[str]) -> Any:
    if isinstance(label, list):
        return [_named(each, names) for each in label]
    return None if label == -1 else names[label] if isinstance(label, int) and 0 <= label < len(names) else label
