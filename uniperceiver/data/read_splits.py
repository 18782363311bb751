"""Split names, and lists of a split's members."""

import logging
import re
import unicodedata
from dataclasses import replace
from pathlib import Path

from uniperceiver.data.entries import MEDIA_SUFFIX, Entry, plain, without_suffix
from uniperceiver.data.records import Source
from uniperceiver.errors import InputError
from uniperceiver.textfiles import numbered_lines, read_text

logger = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
_SYNONYMS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_MEMBER = re.compile(rf'"?(.{{1,1000}}?{MEDIA_SUFFIX})(?:["\s,;#].*)?')
_IMAGE_LIST = re.compile(r"(?:.*[._-])?(train|dev|val|test)_?images(?:_list)?\.txt", re.IGNORECASE)


def split_name(name: str) -> str:
    """`train`, `val` or `test` for their synonyms, however written; any other name as it is."""
    return _SYNONYMS.get(plain(name)) or unicodedata.normalize("NFC", name.strip())


def splits_in(name: str) -> set[str]:
    """The splits that the name of a file or folder mentions, as `captions_val2017` does."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return {_SYNONYMS[word] for word in words if word in _SYNONYMS}


def select_split(entries: list[Entry], source: Source) -> list[Entry]:
    """The entries of `source.split`, or all of them, with their splits' usual names."""
    path, wanted = source.path, source.split
    folder = path if path.is_dir() else path.parent
    lists = [file for file in (folder / (wanted or ""), folder.parent / (wanted or "")) if wanted and _is_file(file)]
    has_splits = any(entry.split for entry in entries)
    if not lists and not has_splits and not splits_in(path.name) and not path.is_dir():
        entries = _with_listed_splits(entries, folder)
    for entry in entries:
        entry.split = split_name(entry.split) if entry.split else None
    if not wanted:
        return entries
    name = split_name(wanted)
    present = {entry.split for entry in entries if entry.split}
    if kept := [entry for entry in entries if entry.split and entry.split.casefold() == name.casefold()]:
        if unassigned := [entry for entry in entries if has_splits and not entry.split]:
            logger.warning("%s: has no split, so it is left out (%d in all).", unassigned[0].origin, len(unassigned))
        return kept
    if not present and splits_in(path.name) == {name}:
        return [replace(entry, split=name) for entry in entries]
    beside = [file for file in sorted(folder.glob("*.txt")) if split_name(file.stem) == name and file != path]
    for file in [*lists, *beside, *filter(_is_file, [Path(wanted)])][:1]:
        members, absent = _members(entries, file)
        if not members:
            raise InputError(f"{file} lists nothing that is in {path}. Write one file name to a line.")
        if absent:
            logger.warning("%s: %d listed files are not in %s, such as %s.", file, len(absent), path, absent[0])
        mentioned = splits_in(file.name)
        return [replace(entry, split=min(mentioned) if len(mentioned) == 1 else entry.split) for entry in members]
    has = f"Its splits are: {', '.join(sorted(present)[:20])}." if present else "It has no splits: leave the split out."
    raise InputError(f"{path} has no split {wanted!r}, and no list of that name is beside it. {has}")


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A name too long for the file system.
        return False


def _with_listed_splits(entries: list[Entry], folder: Path) -> list[Entry]:
    """Flickr8k and DAQUAR keep their splits in lists of images. An entry on two lists comes back twice."""
    splits: dict[int, list[str]] = {}
    for file in sorted(folder.glob("*.txt")):
        if match := _IMAGE_LIST.fullmatch(file.name):
            for entry in _members(entries, file)[0]:
                splits.setdefault(id(entry), []).append(match[1])
    if not splits:
        return entries
    return [replace(entry, split=split or None) for entry in entries for split in splits.get(id(entry), [""])]


def _key(name: str) -> str:
    return without_suffix(unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold())


def _tails(key: str) -> list[str]:
    parts = key.split("/")[-8:]
    return [key, *("/".join(parts[at:]) for at in range(len(parts)))]


def _members(entries: list[Entry], path: Path) -> tuple[list[Entry], list[str]]:
    """The entries that a list names, and the names on it that match none. Either side may leave out folders."""
    listed = {}
    for _, line in numbered_lines(path, read_text(path)):
        if not line.startswith("# "):
            name = match[1] if (match := _MEMBER.fullmatch(line.strip())) else line.strip()
            listed[_key(name)] = name
    longer = {tail: key for key in listed for tail in _tails(key)}
    members, matched = [], set()
    for entry in entries:
        own = _key(entry.name)
        if key := next((tail for tail in _tails(own) if tail in listed), longer.get(own)):
            members.append(entry)
            matched.add(key)
    if not members:
        members = [entry for entry in entries if entry.id is not None and _key(str(entry.id)) in listed]
        matched = {_key(str(entry.id)) for entry in members}
    return members, [name for key, name in listed.items() if key not in matched]
