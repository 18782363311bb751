"""Knowing a record by what it shows, whatever its files are called, and the digests that a run keeps of that."""

import hashlib
from collections.abc import Iterable, Mapping, Set
from pathlib import Path

import torch

from uniperceiver import comm
from uniperceiver.data.records import Record
from uniperceiver.data.splits import name_parts
from uniperceiver.progress import track
from uniperceiver.seeding import derive_seed
from uniperceiver.segments import share_out
from uniperceiver.tensor_files import read_tensors, write_tensors

DIGESTS = "setup/records.safetensors"
"""In a run's folder. They tell whether a given picture was trained on, so they stay out of the model's folder."""
_MOST_BYTES = 2**24
"""Of a longer file, this much and its size are read."""

Digests = Mapping[str, Set[int]]
"""By `kind/task`. The kind `trained` has all that the task's weights have ever been shown."""


class Contents:
    """Gives a digest of each file that a record shows or, if it shows none, of its text."""

    def __init__(self, records: Iterable[Record], group: comm.Group = None) -> None:
        """The ranks of `group` share the reading."""
        files, rank = list(dict.fromkeys(file for record in records for file in record.files)), comm.rank(group)
        own = files[share_out(len(files), comm.size(group))[rank]]
        digests = [_file_digest(file) for file in track(own, "Comparing files", hidden=rank > 0)]
        digests = [digest for some in comm.gather_results(digests, group) for digest in some]
        self._files = dict(zip(files, digests, strict=True))

    def __call__(self, record: Record) -> tuple[int, ...]:
        return tuple(self._files[file] for file in record.files) or by_name(record)

    def of(self, records: Iterable[Record]) -> set[int]:
        return {digest for record in records for digest in self(record)}

    def without(self, digests: Set[int], records: Iterable[Record]) -> list[Record]:
        return [record for record in records if digests.isdisjoint(self(record))]

    def of_whole(self, records: Iterable[Record]) -> str:
        """One digest for all. Only someone who has every file can match it, so a published model may hold it."""
        return f"{derive_seed(*sorted(self.of(records))):016x}"


def by_name(record: Record) -> tuple[int, ...]:
    """A digest of a record's text, or of its file's name, by which the runs of earlier releases know their files."""
    return (derive_seed(*name_parts(record)),)


def _file_digest(file: Path) -> int:
    try:
        with file.open("rb") as stream:
            start = stream.read(_MOST_BYTES)  # Empty files are broken, and no copies of one another.
            return derive_seed(hashlib.sha256(start).hexdigest() if start else file, stream.seek(0, 2))
    except OSError:  # Training and evaluation report it when they come to it.
        return derive_seed(file)


def read_digests(run: Path) -> Digests:
    """Empty for a folder that is not a run's."""
    stored = read_tensors(run / DIGESTS)[0] if (run / DIGESTS).is_file() else {}
    return {name: set(digests.tolist()) for name, digests in stored.items()}


def write_digests(path: Path, digests: Digests) -> None:
    write_tensors(path, {name: torch.tensor(sorted(each), dtype=torch.int64) for name, each in digests.items()})
