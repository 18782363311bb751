"""Split names, and lists of a split's members."""

import logging
import os
import re
import unicodedata
from dataclasses import replace
from pathlib import Path

from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import MEDIA_SUFFIX, Row, plain, without_suffix
from uniperceiver.errors import InputError
from uniperceiver.textfiles import numbered_lines, read_text

logger = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
_SYNONYMS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# MNLI has two validation and two test sets. The matched ones are the usual ones.
_MNLI = {word + "matched": split for word, split in _SYNONYMS.items()}
_MNLI |= {word + "mismatched": f"{split}_mismatched" for word, split in _SYNONYMS.items()}
_MEMBER = re.compile(rf'"?(.{{1,1000}}?{MEDIA_SUFFIX})(?:["\s,;#].*)?')
_IMAGE_LIST = re.compile(r"(?:.*[._-])?(train|dev|val|test)_?images(?:_list)?\.txt", re.IGNORECASE)


def split_name(name: str) -> str:
    """`train`, `val` or `test` for their synonyms, however written; any other name as it is."""
    return _SYNONYMS.get(plain(name)) or _MNLI.get(plain(name)) or unicodedata.normalize("NFC", name.strip())


def splits_in(name: str) -> set[str]:
    """The splits that the name of a file or folder mentions, as `captions_val2017` does."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return {split_name(word + "mismatched" * ("mismatched" in words)) for word in words if word in _SYNONYMS}


def select_split(rows: list[Row], source: Source) -> list[Row]:
    """The rows of `source.split`, or all of them, with their splits' usual names."""
    path, wanted = source.path, source.split
    folder = path if path.is_dir() else path.parent
    lists = [file for file in (folder / wanted, folder.parent / wanted) if os.path.isfile(file)] if wanted else []
    has_splits = any(row.split for row in rows)
    if not lists and not has_splits and not splits_in(path.name) and not path.is_dir():
        rows = _with_listed_splits(rows, folder, source.encoding)
    for row in rows:
        row.split = split_name(row.split) if row.split else None
    if not wanted:
        return rows
    name = split_name(wanted)
    present = {row.split for row in rows if row.split}
    if kept := [row for row in rows if row.split and row.split.casefold() == name.casefold()]:
        if unassigned := [row for row in rows if has_splits and not row.split]:
            logger.warning("%s: has no split, so it is left out (%d in all).", unassigned[0].origin, len(unassigned))
        return kept
    if not present and splits_in(path.name) == {name}:
        return [replace(row, split=name) for row in rows]
    beside = [file for file in sorted(folder.glob("*.txt")) if split_name(file.stem) == name and file != path]
    for file in [*lists, *beside, *filter(os.path.isfile, [Path(wanted)])][:1]:
        members, absent = _members(rows, file, source.encoding)
        if not members:
            raise InputError(f"{file} lists nothing that is in {path}. Write one file name to a line.")
        if absent:
            logger.warning("%s: %d listed files are not in %s, such as %s.", file, len(absent), path, absent[0])
        mentioned = splits_in(file.name)
        return [replace(row, split=min(mentioned) if len(mentioned) == 1 else row.split) for row in members]
    has = f"Its splits are: {', '.join(sorted(present)[:20])}." if present else "It has no splits: leave the split out."
    raise InputError(f"{path} has no split {wanted!r}, and no list of that name is beside it. {has}")


def without_unlabelled_tests(rows: list[Row], kind: Need) -> list[Row]:
    """Benchmarks keep back their test labels: those are empty, or all -1. Such a split is left out, beside others."""
    if kind not in ("label", "labelled_text", "question"):
        return rows
    labelled = {row.split for row in rows if any(row.answers) or row.label not in (None, "-1", "-1.0")}
    hidden = {row.split: row.origin for row in reversed(rows) if (row.split or "test").startswith("test")}
    hidden = {split: origin for split, origin in hidden.items() if split not in labelled and (split or not labelled)}
    for split, origin in hidden.items():
        if labelled:
            logger.warning("%s: the %s split is unlabelled, so it is left out.", origin, split)
        elif any(row.label for row in rows):
            raise InputError(f"{origin}: every label is -1, which means unlabelled. Use a split that has labels.")
    return [row for row in rows if not labelled or row.split not in hidden]


def _with_listed_splits(rows: list[Row], folder: Path, encoding: str | None) -> list[Row]:
    """Flickr8k and DAQUAR keep their splits in lists of images. A row on two lists comes back twice."""
    splits: dict[int, list[str]] = {}
    for file in sorted(folder.glob("*.txt")):
        if match := _IMAGE_LIST.fullmatch(file.name):
            for row in _members(rows, file, encoding)[0]:
                splits.setdefault(id(row), []).append(match[1])
    if not splits:
        return rows
    return [replace(row, split=split or None) for row in rows for split in splits.get(id(row), [""])]


def _key(name: str) -> str:
    return without_suffix(unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold())


def _tails(key: str) -> list[str]:
    parts = key.split("/")[-8:]
    return [key, *("/".join(parts[at:]) for at in range(len(parts)))]


def _members(rows: list[Row], path: Path, encoding: str | None) -> tuple[list[Row], list[str]]:
    """The rows that a list names, and the names on it that match none. Either side may leave out folders."""
    listed = {}
    for _, line in numbered_lines(path, read_text(path, encoding)):
        if not line.startswith("# "):
            name = match[1] if (match := _MEMBER.fullmatch(line.strip())) else line.strip()
            listed[_key(name)] = name
    longer = {tail: key for key in listed for tail in _tails(key)}
    members, matched = [], set()
    for row in rows:
        own = _key(row.name)
        if key := next((tail for tail in _tails(own) if tail in listed), longer.get(own)):
            members.append(row)
            matched.add(key)
    if not members:
        members = [row for row in rows if row.id is not None and _key(str(row.id)) in listed]
        matched = {_key(str(row.id)) for row in members}
    return members, [name for key, name in listed.items() if key not in matched]
