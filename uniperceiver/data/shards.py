"""Which shards a path stands for: itself, those of a brace pattern or a glob, or the tars in a folder."""

import glob
import os
import re
from pathlib import Path

from braceexpand import braceexpand

from uniperceiver.data.formats.folders import contents
from uniperceiver.data.rows import is_media_name
from uniperceiver.data.split_names import splits_in
from uniperceiver.errors import InputError

# Compressed ones count, so that they are refused by name rather than passed over.
TAR = re.compile(r"\.(?:tar(?:\.(?:gz|bz2|xz|zst))?|tgz)\Z", re.IGNORECASE)
_RANGE, _WILDCARD = re.compile(r"\{(\d+)\.\.(\d+)\}"), re.compile(r"[*?]|\[.+\]")
# `Path` has made one slash of the two, and DATA_ROOT may stand in front.
_ADDRESS = re.compile(r"(?:\A|/)((?:https?|s3|gs|hf|ftp|az|hdfs|ais):/|pipe:)")
# Tools leave counts and statistics beside their shards as `.json`, so only the other tables speak against shards.
_TABLE = re.compile(r"\.(?:csv|tsv|jsonl\w*|ndjson)\Z", re.IGNORECASE)
_MAY_ANNOTATE = re.compile(r"(?!_|.*stats\.|sizes\.|classes\.|readme|licen[cs]e).*\.(?:json|txt)", re.IGNORECASE)
_MOST_SHARDS = 1_000_000


def find_shards(path: Path) -> dict[Path, str | None]:
    """The shards that `path` names, in order, and the split of each. There are none if it is another kind of source.

    As with tables, a name gives a split only among others or in a folder: `val.tar` alone can be trained on.
    """
    shards = _tars(path) if os.path.exists(path) else _expand(path)
    in_several, splits = len({shard.parent for shard in shards}) > 1, {}
    for shard in shards:
        named = splits_in(shard.name) or (splits_in(shard.parent.name) if in_several else set())
        splits[shard] = min(named) if len(named) == 1 else None
    return splits if os.path.isdir(path) or len(set(splits.values())) > 1 else dict.fromkeys(shards)


def _tars(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if TAR.search(path.name) else []
    folders, files = contents(path)
    tars = [file for file in files if TAR.search(file.name)]
    # An archive that lies beside what was unpacked from it is no shard. img2dataset works in `_tmp`.
    if any(folder.name[0] != "_" for folder in folders) or any(is_media_name(file.name) for file in files):
        return []
    is_described = len(tars) == 1 and any(_MAY_ANNOTATE.fullmatch(file.name) for file in files)
    return [] if is_described or any(_TABLE.search(file.name) for file in files) else tars


def _expand(path: Path) -> list[Path]:
    pattern, shards = str(path), []
    if address := _ADDRESS.search(path.as_posix()):
        raise InputError(
            f"Data is not fetched from URLs or pipes ({address[1].rstrip('/')}...). "
            "Download it, or mount its bucket, and give the local path."
        )
    if pattern.count("{") != pattern.count("}") or not (_WILDCARD.search(pattern) or "{" in pattern):
        return []
    if any(abs(int(last) - int(first)) > _MOST_SHARDS for first, last in _RANGE.findall(pattern)):
        raise InputError(f"{path} names more than {_MOST_SHARDS:,} shards. Check the range.")
    for name in braceexpand(pattern, escape=False):
        matches = [name] if os.path.exists(name) else sorted(filter(os.path.isfile, glob.glob(name, recursive=True)))
        found = [tar for each in matches for tar in _tars(Path(each))]
        if not (found := found or [Path(each) for each in matches if each.lower().endswith(".parquet")]):
            if _WILDCARD.search(name) or matches:
                raise InputError(f"{name} does not exist as a shard, and matches no .tar or .parquet file. Check it.")
            raise InputError(f"{name} does not exist, though {path} includes it. Check the range and its zeros.")
        shards += found
    return shards
