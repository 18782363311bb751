"""Finding the files that annotations name.

A place is chosen for many rows at once, by how many of them it holds. Looking everywhere for each row would quietly
put `test/1.jpg` in the stead of a missing `train/1.jpg`.
"""

import os
import re
import unicodedata
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from uniperceiver.data.rows import Row, is_media_name, without_suffix
from uniperceiver.data.split_names import split_name, splits_in
from uniperceiver.errors import InputError
from uniperceiver.inputs.media_files import is_litter

MEDIA_FOLDER = re.compile(
    r"image|(?<![a-z])imgs?\b|photo|picture|\bpics\b|video|clips|^media$|^data$|flicke?r.*dataset", re.IGNORECASE
)
"""Matches the names of folders that usually hold media."""

_SAMPLE, _MAX_SUBFOLDERS = 48, 1000
_COCO_NAME = re.compile(r"\A(?:(?:coco|abstract_v002)_[a-z]+\d{4}_|(?=\d{12}(?!\d)))0*(?=\d)")


class _Place(NamedTuple):
    root: str
    keep: int = 0
    """How many trailing parts of a name to use; 0 is all."""
    by_label: bool = False


def locate(rows: list[Row], annotations: Path, media: Path | None) -> None:
    """Set `file` in each row that lacks it. A file that is nowhere gets the path at which it was expected."""
    if media is not None and not media.is_dir():
        raise InputError(f"{media} is not a folder. Give the folder that holds the images or videos.")
    groups: dict[tuple[str, str | None], list[Row]] = {}
    for row in rows:
        for shown in (each for each in row.shown if each.file is None):
            groups.setdefault((row.folder, row.split), []).append(shown)
    finder = _Finder(annotations, media, [row for group in groups.values() for row in group])
    for (folder, split), group in groups.items():
        finder.assign(group, folder, split)


class _Finder:
    """Each folder is listed once, which is far cheaper than asking about each file."""

    def __init__(self, annotations: Path, media: Path | None, rows: list[Row]) -> None:
        self.annotations, self.media, self.here = annotations, media, os.path.abspath(media or annotations.parent)
        self.names, self.subfolders, self.roots = cache(_names), cache(_subfolders), cache(self._roots)
        # Leading folders can be dropped, as from another machine's paths, only while the names stay distinct.
        names = set(map(_parts, {row.name for row in rows}))
        keeps = range(min(max(map(len, names), default=0) - 1, 3), 0, -1)
        self.keeps = [0, *(keep for keep in keeps if len({name[-keep:] for name in names}) == len(names))]
        aliases = [alias for alias, _ in {(row.alias, row.name) for row in rows if row.alias}]
        self.use_aliases = len(set(aliases)) == len(aliases)  # Two uploads of an `a.jpg` are two files.

    def assign(self, rows: list[Row], folder: str, split: str | None) -> None:
        """Take the place that holds the most, then others that hold only what is still missing."""
        likely, guesses = self.roots(split)
        # Where a row says which folder it is in and that folder exists, no other will do.
        stated = [each for root in (*likely, "") if folder and (each := self._descend(root, folder))]
        home, missing = _Place(os.path.join(self.here, *_parts(folder))), rows
        by_label = {False, any(row.label for row in rows)}
        for roots in [stated] if stated else [[*likely, ""] if self.media else ["", *likely], guesses]:
            places = [_Place(root, *how) for how in product(self.keeps, sorted(by_label)) for root in roots]
            while missing and (best := self._best(places, rows, missing, is_guess=roots is guesses)):
                home, find = best if missing is rows and best.root else home, cache(self._find)
                for row in missing:
                    row.file = find(best, row.name, row.alias, row.label)
                missing = [row for row in missing if not row.file]
        for row in missing:
            name = unicodedata.normalize("NFC", row.name)
            parts = [name] if os.path.isabs(name) and not home.keep else _parts(name)[-home.keep :]
            row.file = Path(os.path.normpath(os.path.join(home.root, (row.label or "") * home.by_label, *parts)))

    def _best(self, places: list[_Place], rows: list[Row], missing: list[Row], *, is_guess: bool) -> _Place | None:
        """A place that has a namesake of a file already found is another set of pictures, and does not count."""
        sample, found = _spread(missing), _spread([row for row in rows if row.file])
        best, most = None, dict[int, Path]()
        for place in places:
            files = [self._find(place, row.name, row.alias, row.label) for row in sample]
            hits = {at: file for at, file in enumerate(files) if file}
            if not hits or any(self._find(place, r.name, r.alias, r.label) not in (None, r.file) for r in found):
                continue
            if best and is_guess and any(most.get(at, file) != file for at, file in hits.items()):
                both = f"both {best.root} and {place.root}"
                raise InputError(f"{self.annotations}: its files are in {both}. Say which with MEDIA or --media.")
            if len(hits) > len(most):
                best, most = place, hits
            if len(most) == len(sample) and not is_guess:
                break
        return best

    def _find(self, place: _Place, name: str, alias: str, label: str | None) -> Path | None:
        for each in filter(None, (name, alias * self.use_aliases)):
            parts = _parts(each)[-place.keep :]
            path = "/".join([label or "", *parts] if place.by_label else parts) if place.root else each
            if parts and (found := self._descend(place.root, path, is_file=True)):
                return Path(os.path.normpath(found))
        return None

    def _descend(self, root: str, path: str, *, is_file: bool = False) -> str | None:
        """Where `path` leads from `root`, if each part has its own or one near name. With no root it is absolute."""
        if not root:
            root, path = os.path.split(path.removeprefix("file://"))
        if not os.path.isabs(root):
            return None
        for at, part in enumerate(parts := _parts(path), 1):
            names, is_last = self.names(root), is_file and at == len(parts)
            near = names.get(_loose(part)) or names.get(_loose(unquote(part))) or []
            fitting = [name for name in near if is_media_name(name) == is_last]  # `a` is `a.jpg`, or else a folder.
            if part == ".." or part in fitting:
                root = os.path.join(root, part)
            elif len(set(map(without_suffix, fitting))) == 1:
                root = os.path.join(root, fitting[0])
            elif part not in near or os.path.isfile(root := os.path.join(root, part)) != is_last:
                return None
        return root if is_file or os.path.isdir(root) else None

    def _roots(self, split: str | None) -> tuple[list[str], list[str]]:
        """The folders that their names speak for, the likeliest first, and those that are mere guesses."""
        stem, above = self.annotations.stem, os.path.dirname(self.here)
        splits = {split_name(split)} if split else splits_in(stem)

        def own(base: str) -> list[str]:
            """The subfolders named after this split or this file: `train2017` for `captions_train2017.json`."""
            names = [name for name in self.subfolders(base) if splits & splits_in(name) or name.casefold() == split]
            names = [name for name in names if len(re.findall("[a-z]+", name.lower())) <= 2]
            return [os.path.join(base, name) for name in sorted(names, key=lambda x: x.lower() not in stem.lower())]

        def usual(base: str) -> list[str]:
            names = [name for name in self.subfolders(base) if MEDIA_FOLDER.search(name) and not splits_in(name)]
            return [os.path.join(base, name) for name in sorted(names, key=len)]

        likely = []
        for base in [self.here] if self.media else [self.here, above]:
            likely += [base, *own(base), *(inner for folder in own(base) for inner in usual(folder))]
            likely += [each for folder in usual(base) for each in (folder, *own(folder), *usual(folder))]
        others = [os.path.join(base, name) for base in (self.here, *usual(self.here)) for name in self.subfolders(base)]
        if not self.media:  # COCO's published splits draw on both train2014 and val2014.
            others += [os.path.join(above, x) for x in self.subfolders(above) if re.fullmatch(r"[a-z]+20\d\d", x)]
        return likely, [folder for folder in others if folder not in likely]


def _names(folder: str) -> dict[str, list[str]]:
    """The entries of a folder under their loose names, with and without a suffix."""
    index: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
        for key in {loose := _loose(name), without_suffix(loose)}:
            index.setdefault(key, []).append(name)
    return index


def _subfolders(folder: str) -> list[str]:
    _, names, _ = next(os.walk(folder), ("", list[str](), []))
    return sorted(name for name in names if not is_litter(name))[:_MAX_SUBFOLDERS]


def _loose(name: str) -> str:
    """A name without the differences that come of moving between systems, and without COCO's padding of ids."""
    return _COCO_NAME.sub("", unicodedata.normalize("NFC", name).casefold().replace(" ", "_"))


def _parts(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))


def _spread(rows: list[Row]) -> list[Row]:
    return rows[:: max(len(rows) // _SAMPLE, 1)]
