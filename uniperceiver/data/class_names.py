"""Files of class names."""

import logging
import re
from collections import Counter
from pathlib import Path

from uniperceiver.data.formats.csv import split_rows
from uniperceiver.data.formats.json_text import is_json, json_value
from uniperceiver.data.rows import Row, as_text, by_plain_key, plain
from uniperceiver.errors import InputError
from uniperceiver.textfiles import numbered_lines, read_text

logger = logging.getLogger(__name__)

_INDEX = re.compile(r"[0-9]{1,9}")
_KEYED = re.compile(r"(n\d{8}|[0-9]{1,9})(?:\s*+[,;:|=]\s*+|\s++)(.+)")
_HEADING = re.compile("(class|label|category|display)?(id|index|idx|key|name|)|folder|wnid|synset|description")

_Pairs = list[tuple[str, str, str]]  # Origin, key, name.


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
    lines = [(f"{path}, line {number}", line.strip()) for number, line in numbered_lines(path, text)]
    lines = [(origin, line) for origin, line in lines if not line.startswith("# ")]
    is_csv = path.suffix.lower() == ".csv"
    for separator in "\t;," if is_csv else "\t":
        if lines and 2 * sum(separator in line for _, line in lines) > len(lines):
            rows = [
                (f"{path}, line {number}", [cell.strip() for cell in cells])
                for number, cells in split_rows(path, text, separator, quoted=is_csv)
                if not cells[0].startswith("# ")
            ]
            if rows and all(_HEADING.fullmatch(plain(cell)) for cell in rows[0][1][:2]):
                rows = rows[1:]
            if any(len(cells) > 1 for _, cells in rows):
                return [(origin, cells[0], cells[1] if len(cells) > 1 else "") for origin, cells in rows]
            lines = [(origin, cells[0]) for origin, cells in rows]
    if is_csv and lines and plain(lines[0][1]) and _HEADING.fullmatch(plain(lines[0][1])):
        lines = lines[1:]
    keyed = [(origin, match[1], match[2]) for origin, line in lines if (match := _KEYED.fullmatch(line))]
    trailing = [
        (origin, match[2], match[1].strip())
        for origin, line in lines
        if (match := re.fullmatch(r"(.+)[ ,](\d+)", line))
    ]
    for pairs in (keyed, trailing):
        # "3 wood" and "5 iron" are names. Numbers are keys only if they count the lines.
        numbers = sorted(int(key) for _, key, _ in pairs if _INDEX.fullmatch(key))
        counts = numbers in (list(range(len(pairs))), list(range(1, len(pairs) + 1)))
        if len(pairs) == len(lines) and (not numbers or (counts and len({name for *_, name in pairs}) > 1)):
            return pairs
    return [(origin, str(at), line) for at, (origin, line) in enumerate(lines)]


def _from_json(path: Path, text: str) -> _Pairs:
    value = json_value(path, text)
    if isinstance(value, dict):
        keyed = by_plain_key(value)
        wrappers = ("id2label", "categories", "classes", "labels", "names")
        value = next((keyed[key] for key in wrappers if isinstance(keyed.get(key), list | dict)), value)
    if not isinstance(value, list | dict):
        raise InputError(f"{path}: expected a list of class names, or an object that maps keys to names.")
    pairs = []
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        origin = f"{path}, key {key!r}"
        if isinstance(item, dict):
            key = by_plain_key(item).get("id", key)
        elif isinstance(item, list) and item:  # A WordNet id and a name, or synonyms.
            is_synset = len(item) > 1 and isinstance(item[0], str) and re.fullmatch(r"n\d{8}", item[0])
            key, item = item[:2] if is_synset else (key, item[0])
        pairs.append((origin, as_text(key, origin, "key"), as_text(item, origin, "class name")))
    return pairs
