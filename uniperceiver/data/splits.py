"""Choosing subsets of records, the same in every run."""

from collections import defaultdict
from collections.abc import Sequence

from uniperceiver.data.records import Record
from uniperceiver.seeding import derive_seed

MOST_HELD_OUT = 1000


def _identity(record: Record) -> tuple[int, str]:
    """Records of one file share it, in every task and wherever the data lie, so that none leaks across a split."""
    name = "/".join(record.file.parts[-2:]) if record.file is not None else "\n".join(record.texts)
    return derive_seed(name), name


def hold_out(
    records: Sequence[Record], fraction: float, most: int = MOST_HELD_OUT
) -> tuple[list[Record], list[Record]]:
    """Split into those kept and a `fraction` of the files or texts, at least one, which leaves every class a sample."""
    identities = [_identity(record) for record in records]
    by_label = defaultdict(set)
    for record, identity in zip(records, identities, strict=True):
        by_label[record.label].add(identity)
    spared = {max(members) for members in by_label.values()}
    count = min(max(round(len(set(identities)) * fraction), 1), most)
    held = set(sorted(set(identities) - spared)[:count])
    pairs = list(zip(records, identities, strict=True))
    return [record for record, key in pairs if key not in held], [record for record, key in pairs if key in held]


def evenly_spaced(records: Sequence[Record], count: int) -> Sequence[Record]:
    """At most `count` records from all over the list; 0 for all."""
    if not count or count >= len(records):
        return records
    return [records[index * len(records) // count] for index in range(count)]
