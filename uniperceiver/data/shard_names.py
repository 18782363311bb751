"""Which tars a path stands for: itself, those of a brace pattern or a glob, or those in a folder."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from uniperceiver.data.entries import is_media_name
from uniperceiver.data.jsonfiles import JSON_SUFFIXES
from uniperceiver.data.read_folders import contents
from uniperceiver.errors import InputError

# Compressed ones count, so that they are refused by name rather than passed over.
_TAR = re.compile(r"\.(?:tar(?:\.(?:gz|bz2|xz|zst))?|tgz)\Z", re.IGNORECASE)
_BRACES = re.compile(r"\{(?:(\d{1,12})\.\.(\d{1,12})|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
# `Path` has made one slash of the two, and DATA_ROOT may stand in front.
_ADDRESS = re.compile(r"(?:\A|/)((?:https?|s3|gs|hf|ftp|az|hdfs|ais):/|pipe:)")
# Tools leave counts and statistics beside their shards as `.json`, so only the other tables speak against shards.
_TABLES = tuple({".csv", ".tsv", *JSON_SUFFIXES} - {".json"})
_MAY_ANNOTATE = re.compile(r"(?!_|.*stats\.|sizes\.|classes\.|readme|licen[cs]e).*\.(?:json|txt)", re.IGNORECASE)


def find_shards(path: Path) -> list[Path]:
    """The shards that `path` names, in order. There are none if it is another kind of source."""
    if os.path.isdir(path):
        return _in_folder(path)
    if os.path.exists(path):
        return [path] if _TAR.search(path.name) else []
    if address := _ADDRESS.search(path.as_posix()):
        raise InputError(
            f"Data is not fetched from URLs or pipes ({address[1].rstrip('/')}...). "
            "Download it, or mount its bucket, and give the local path."
        )
    if not _BRACES.search(str(path)) and not _WILDCARD.search(str(path)):
        return []
    shards: list[Path] = []
    for name in _expand(str(path)):
        if not (found := _matches(name)):
            if os.path.exists(name):
                raise InputError(f"{name} is no shard. A pattern may name only .tar files and folders of them.")
            raise InputError(
                f"{name} does not exist, and as a pattern matches no .tar file. Check the path."
                if _WILDCARD.search(name)
                else f"{name} does not exist, though {path} includes it. Check the range and its leading zeros."
            )
        shards += found
    return list(dict.fromkeys(shards))


def _in_folder(folder: Path) -> list[Path]:
    """An archive that lies beside what was unpacked from it is no shard."""
    folders, files = contents(folder)
    if any(not each.name.startswith("_") for each in folders):  # img2dataset works in `_tmp`.
        return []
    if any(is_media_name(file.name) or file.name.lower().endswith(_TABLES) for file in files):
        return []
    tars = [file for file in files if _TAR.search(file.name)]
    # One archive beside `captions.json` holds what that file describes.
    if len(tars) == 1 and any(_MAY_ANNOTATE.fullmatch(file.name) for file in files):
        return []
    return tars


def _matches(name: str) -> list[Path]:
    if os.path.isdir(name):
        return _in_folder(Path(name))
    names = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    return [Path(each) for each in names if _TAR.search(each) and not os.path.isdir(each)]


def _expand(pattern: str) -> Iterator[str]:
    """As a shell expands `{08..10}` and `{a,b}`, but one name at a time: a mistyped range may be huge."""
    match = _BRACES.search(pattern)
    if match is None:
        yield pattern
        return
    first, last, listed = match.groups()
    if listed is None:
        padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
        width, step = max(len(first), len(last)) if padded else 0, 1 if int(first) <= int(last) else -1
        choices = (str(number).zfill(width) for number in range(int(first), int(last) + step, step))
    else:
        choices = (choice for choice in listed.split(","))
    for choice in choices:
        yield from _expand(pattern[: match.start()] + choice + pattern[match.end() :])
