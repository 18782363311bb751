"""Finding the files that annotations name.

A place is chosen for many rows at once, by how many of them it holds. Looking everywhere for each row would quietly
put `test/1.jpg` in the stead of a missing `train/1.jpg`.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from uniperceiver.data.rows import Row, is_media_name, without_suffix
from uniperceiver.data.split_names import split_name, splits_in
from uniperceiver.errors import InputError
from uniperceiver.inputs.media_files import is_litter

MEDIA_FOLDER = re.compile(
    r"image|(?<![a-z])imgs?\b|photo|picture|\bpics\b|video|clips|^media$|^data$|flicke?r.*dataset"
)
"""Matches the lower-case names of folders that usually hold media."""

_SAMPLE = 48
_MAX_SUBFOLDERS = 1000
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|[a-z]+://")
_COCO_NAME = re.compile(r"\A(?:(?:coco|abstract_v002)_[a-z]+\d{4}_|(?=\d{12}(?!\d)))0*(?=\d)")


def _loose(name: str) -> str:
    """A name without the differences that come of moving between systems, and without COCO's padding of ids."""
    return _COCO_NAME.sub("", unicodedata.normalize("NFC", name).casefold().replace(" ", "_"))


class _Listings:
    """Each folder is listed once, which is far cheaper than asking about each file."""

    def __init__(self) -> None:
        self._names: dict[str, set[str]] = {}
        self._subfolders: dict[str, list[str]] = {}
        self._loose: dict[str, dict[str, list[str]]] = {}

    def names(self, folder: str) -> set[str]:
        if folder not in self._names:
            try:
                self._names[folder] = set(os.listdir(folder))
            except (OSError, ValueError):
                self._names[folder] = set()
        return self._names[folder]

    def subfolders(self, folder: str) -> list[str]:
        if folder not in self._subfolders:
            names = sorted(name for name in self.names(folder) if not is_media_name(name) and not is_litter(name))
            names = [name for name in names if not name.endswith((".txt", ".json", ".xml"))][: 10 * _MAX_SUBFOLDERS]
            self._subfolders[folder] = [name for name in names if os.path.isdir(os.path.join(folder, name))]
        return self._subfolders[folder]

    def find(self, folder: str, parts: Sequence[str]) -> str | None:
        for at, part in enumerate(parts, 1):
            exact = part == ".." or part in self.names(folder)
            if not exact or (at == len(parts) and not is_media_name(part)):
                near = self._near(folder, part) or self._near(folder, unquote(part))
                near = [name for name in near if is_media_name(name) == (at == len(parts))]
                if len(near) == 1 or (near and len({without_suffix(name) for name in near}) == 1):
                    part = near[0]
                elif not exact or os.path.isdir(os.path.join(folder, part)):
                    return None
            folder = os.path.join(folder, part)
        return folder

    def _near(self, folder: str, name: str) -> list[str]:
        if folder not in self._loose:
            index = self._loose[folder] = {}
            for found in sorted(self.names(folder)):
                for key in {_loose(found), _loose(without_suffix(found))}:
                    index.setdefault(key, []).append(found)
        return self._loose[folder].get(_loose(name), [])


@dataclass(frozen=True)
class _Place:
    root: str
    keep: int = 0
    """How many trailing parts of a name to use; 0 is all."""
    by_label: bool = False
    guessed: bool = False
    """Whether nothing but its contents speaks for this folder."""

    def find(self, listings: _Listings, row: Row) -> str | None:
        found = self._find(listings, row.name.replace("\\", "/"), row.label)
        return found or (self._find(listings, row.alias, row.label) if row.alias else None)

    def _find(self, listings: _Listings, name: str, label: str | None) -> str | None:
        if not self.keep and _ABSOLUTE.match(name):
            if self.root:
                return None
            folder, base = os.path.split(name.removeprefix("file://"))
            return listings.find(folder, [base]) or listings.find("/", _parts(name.removeprefix("file://")))
        parts = _parts(name)[-self.keep :]
        if not parts or not self.root:
            return None
        return listings.find(self.root, [label or "", *parts] if self.by_label else parts)


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def locate(rows: list[Row], annotations: Path, media: Path | None) -> None:
    """Set `file` in each row that lacks it. A file that is nowhere gets the path at which it was expected."""
    if media is not None and not media.is_dir():
        raise InputError(f"{media} is not a folder. Give the folder that holds the images or videos.")
    for row in (row for row in rows if row.conversation):
        for picture in row.shown:
            picture.split, picture.folder = row.split, row.folder
    rows, listings = [each for row in rows for each in row.shown], _Listings()
    groups: dict[tuple[str, str | None], list[Row]] = {}
    owners = Counter(alias for alias, _ in {(row.alias, row.name) for row in rows if row.alias})
    for row in rows:
        if row.file is None:
            row.alias = row.alias if owners.get(row.alias) == 1 else ""  # Two uploads of an `a.jpg` are two files.
            groups.setdefault((row.folder, row.split), []).append(row)
    # Leading folders can be dropped, as from another machine's paths, only while the names stay distinct.
    names = {tuple(_parts(row.name)) for group in groups.values() for row in group}
    depth = max(map(len, names), default=0)
    keeps = [0, *(keep for keep in (3, 2, 1) if keep < depth and len({name[-keep:] for name in names}) == len(names))]
    roots: dict[str | None, list[tuple[str, bool]]] = {}
    for (folder, split), group in groups.items():
        if split not in roots:
            roots[split] = list(_roots(listings, annotations, media, split))
        likely = [root for root, guessed in roots[split] if not guessed]
        stated = [inner for root in likely if folder and (inner := _descend(listings, root, folder))]
        stated += [folder] if os.path.isabs(folder) and listings.names(folder) else []
        # Where a row says which folder it is in and that folder exists, no other will do.
        candidates = [(root, False) for root in stated] or roots[split]
        labelled = (False, True) if any(row.label for row in group) else (False,)
        places = [
            _Place(root, keep, by_label, guessed)
            for keep in keeps
            for root, guessed in dict.fromkeys(candidates)
            for by_label in labelled
        ]
        places.insert(len(places) if media else 0, _Place(""))  # Absolute paths as they are.
        home = _Place(os.path.join(roots[split][0][0], *_parts(folder)))
        _assign(listings, group, places, home, annotations)


def _descend(listings: _Listings, root: str, folder: str) -> str:
    for part in _parts(folder):
        near = [part] if part in listings.names(root) else listings.subfolders(root)
        found = [name for name in near if _loose(name) == _loose(part)]
        if not found:
            return ""
        root = os.path.join(root, found[0])
    return root


def _roots(listings: _Listings, annotations: Path, media: Path | None, split: str | None) -> Iterator[tuple[str, bool]]:
    """Folders to try, the likeliest first, each with whether it is a mere guess."""
    here = os.path.abspath(media or annotations.parent)
    stem = annotations.stem.casefold()
    splits = {split_name(split)} if split else splits_in(annotations.stem)

    def own(folder: str) -> list[str]:
        """The subfolders named after this split or this file: `train2017` for `captions_train2017.json`."""
        names = [name for name in listings.subfolders(folder) if splits & splits_in(name) or name.casefold() == split]
        names = [name for name in names if len(re.findall("[a-z]+", name.lower())) <= 2]
        return [os.path.join(folder, name) for name in sorted(names, key=lambda name: name.casefold() not in stem)]

    def usual(folder: str) -> list[str]:
        names = [name for name in listings.subfolders(folder) if MEDIA_FOLDER.search(name.lower())]
        return [os.path.join(folder, name) for name in sorted(names, key=len) if not splits_in(name)]

    likely = []
    for base in [here] if media else [here, os.path.dirname(here)]:
        likely += [base, *own(base), *(inner for folder in own(base) for inner in usual(folder))]
        for folder in usual(base):
            likely += [folder, *own(folder), *usual(folder)]
    yield from ((folder, False) for folder in likely)
    for base in [here, *usual(here)]:
        others = [os.path.join(base, name) for name in listings.subfolders(base)[:_MAX_SUBFOLDERS]]
        yield from ((folder, True) for folder in others if folder not in likely)
    if not media:  # COCO's published splits draw on both train2014 and val2014.
        above = os.path.dirname(here)
        years = [name for name in listings.subfolders(above) if re.fullmatch(r"(train|val|test)\d{4}", name)]
        yield from ((os.path.join(above, name), True) for name in years)


def _spread(rows: list[Row]) -> list[Row]:
    return rows[:: max(len(rows) // _SAMPLE, 1)]


def _assign(listings: _Listings, rows: list[Row], places: list[_Place], home: _Place, annotations: Path) -> None:
    """Take the place that holds the most, then others that hold only what is still missing."""
    found: list[Row] = []
    missing = rows
    while missing:
        sample, best, most, rival = _spread(missing), None, 0, None
        for place in places:
            if most == len(sample) and best and not best.guessed:
                break
            hits = [hit for row in sample if (hit := place.find(listings, row))]
            if not hits or len(hits) < most or any(_conflicts(listings, place, row) for row in _spread(found)):
                continue
            others = [row for row in sample if best and (mine := best.find(listings, row)) and mine not in hits]
            disagrees = any(place.find(listings, row) for row in others)
            if best and disagrees and not best.guessed and splits_in(os.path.basename(best.root)) and place.guessed:
                continue  # The split's own folder, however incomplete, outranks another with the same names.
            if len(hits) > most:
                best, most, rival = place, len(hits), None
            elif best and best.guessed and disagrees:
                rival = place
        if best is None:
            break
        if rival:
            raise InputError(
                f"{annotations}: its files are in both {best.root} and {rival.root}. Say which with MEDIA or --media."
            )
        home = home if found or not best.root else best
        files: dict[tuple[str, str, str | None], Path | None] = {}
        for row in missing:
            key = (row.name, row.alias, row.label)
            if key not in files:
                files[key] = Path(os.path.normpath(hit)) if (hit := best.find(listings, row)) else None
            row.file = files[key]
        found += [row for row in missing if row.file]
        missing = [row for row in missing if not row.file]
    for row in missing:
        name = unicodedata.normalize("NFC", row.name).replace("\\", "/")
        parts = [name] if name.startswith("/") and not home.keep else _parts(name)[-home.keep :]
        row.file = Path(os.path.normpath(os.path.join(home.root, (row.label or "") * home.by_label, *parts)))


def _conflicts(listings: _Listings, place: _Place, row: Row) -> bool:
    hit = place.find(listings, row)
    return hit is not None and Path(os.path.normpath(hit)) != row.file
