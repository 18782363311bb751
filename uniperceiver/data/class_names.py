"""Files of class names."""

import logging
import re
from collections import Counter
from pathlib import Path

from uniperceiver.data.formats.csv import split_rows
from uniperceiver.data.formats.json_text import is_json, json_value
from uniperceiver.data.rows import Row, as_text, plain
from uniperceiver.data.split_names import SPLITS, split_name
from uniperceiver.errors import InputError
from uniperceiver.textfiles import read_text

logger = logging.getLogger(__name__)

_INDEX = re.compile(r"[0-9]{1,9}")
_HEADING = re.compile("(class|label|category|display)?(id|index|idx|key|name|)|folder|wnid|synset|description")

_Pairs = list[tuple[str, str, str]]  # Origin, key, name.


def find_class_file(folder: Path) -> Path | None:
    """The `classes.txt` in a folder. One above it may be any data set's, and counts only for a split among others."""
    folder = folder.resolve()
    is_split = split_name(folder.name) in SPLITS
    has_others = is_split and sum(split_name(each.name) in SPLITS for each in folder.parent.iterdir()) > 1
    return next(filter(Path.is_file, [folder / "classes.txt", *[folder.parent / "classes.txt"] * has_others]), None)


def read_label_names(path: Path, encoding: str | None = None) -> dict[str, str]:
    """Class names by their keys (folder names or indices), in class order. A plain list has the keys "0", "1", ..."""
    text = read_text(path, encoding)
    pairs = _from_json(path, text) if is_json(path, text) else _from_lines(path, text)
    if not pairs:
        raise InputError(f"{path} has no class names. Write one to a line.")
    if all(_INDEX.fullmatch(name) for _, _, name in pairs) and not all(_INDEX.fullmatch(key) for _, key, _ in pairs):
        pairs = [(origin, index, name) for origin, name, index in pairs]
    if all(_INDEX.fullmatch(key) for _, key, _ in pairs):
        pairs.sort(key=lambda pair: int(pair[1]))
    names: dict[str, str] = {}
    for origin, key, name in pairs:
        if not key or not name:
            raise InputError(f"{origin}: a class has an empty key or name. Fill it in.")
        if names.setdefault(key, name) != name:
            raise InputError(f"{origin}: {key!r} is already the key of {names[key]!r}. Give each class its own.")
    return names


def name_labels(rows: list[Row], path: Path, encoding: str | None, *, required: bool) -> None:
    """Replace labels by their names. A file that was merely lying nearby is used only if it names them all."""
    names = read_label_names(path, encoding)
    known = {_loose(name): name for name in names.values()} | {name: name for name in names.values()}
    labels = {row.label: row.origin for row in reversed(rows) if row.label is not None}
    indices = {str(int(key)): name for key, name in names.items() if _INDEX.fullmatch(key)}
    indices = indices or {str(at): name for at, name in enumerate(names.values())}
    # Classes may be called "1" to "9". When every label is a name, none of them is an index.
    keys = {} if not required and all(label in known for label in labels) else names
    chosen = {}
    for label, origin in labels.items():
        index = str(int(label)) if _INDEX.fullmatch(label) else ""
        name = keys.get(label) or known.get(label) or known.get(_loose(label)) or indices.get(index)
        if name is None:
            hint = " A plain list of names is counted from 0." if index else ""
            if required:
                raise InputError(f"{origin}: the label {label!r} is not in {path}. Add it there.{hint}")
            logger.warning("%s is not used, because it does not name the class %r.%s", path, label, hint)
            return
        chosen[label] = name
    if shared := [name for name, count in Counter(names.values()).items() if count > 1]:
        logger.warning("%s gives several classes the same name, so they count as one: %s.", path, ", ".join(shared[:5]))
    for row in rows:
        if row.label is not None:
            row.label = chosen[row.label]


def _loose(name: str) -> str:
    return name.replace("_", " ").casefold()


def _from_lines(path: Path, text: str) -> _Pairs:
    is_csv = path.suffix.lower() == ".csv"
    separator = max("\t;," if is_csv else "\t", key=text.count)
    rows = [(f"{path}, line {n}", cells) for n, cells in split_rows(path, text, separator, is_csv)]
    rows = [(origin, cells) for origin, cells in rows if not cells[0].startswith("# ")]
    is_table = any(any(cells[1:]) for _, cells in rows)
    if rows and (is_csv or is_table) and all(_HEADING.fullmatch(plain(cell)) for cell in rows[0][1][:2]):
        rows = rows[1:]
    if is_table:
        return [(origin, cells[0], "".join(cells[1:2])) for origin, cells in rows]
    for pattern in (r"(?P<key>n\d{8}|\d{1,9})[\s,;:|=]++(?P<name>.+)", r"(?P<name>.*\S)[ ,]+(?P<key>\d{1,9})"):
        pairs = [(origin, m["key"], m["name"]) for origin, cells in rows if (m := re.fullmatch(pattern, cells[0]))]
        # "3 wood" and "5 iron" are names. Numbers are keys only if they count the lines.
        numbers = sorted(int(key) for _, key, _ in pairs if key.isdecimal())
        counts = numbers in (list(range(len(pairs))), list(range(1, len(pairs) + 1)))
        if len(pairs) == len(rows) and (not numbers or (counts and len({name for *_, name in pairs}) > 1)):
            return pairs
    return [(origin, str(at), cells[0]) for at, (origin, cells) in enumerate(rows)]


def _from_json(path: Path, text: str) -> _Pairs:
    value, pairs = json_value(path, text), []
    for key, item in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else []):
        origin = f"{path}, key {key!r}"
        if isinstance(item, list) and len(item) == 2 and re.fullmatch(r"n\d{8}", str(item[0])):  # As Keras has it.
            key, item = item
        if isinstance(item, list | dict):
            raise InputError(f"{origin}: expected one name. Give a list of names, or an object of keys and names.")
        pairs.append((origin, str(key).strip(), as_text(item, origin, "class name")))
    return pairs
