"""Choosing subsets of records, the same in every run."""

import math
from collections import defaultdict
from collections.abc import Sequence

from uniperceiver.data.records import Record
from uniperceiver.seeding import derive_seed

MOST_HELD_OUT = 1000

_Rank = tuple[int, str]


def name_parts(record: Record) -> tuple[str, ...]:
    """What must not be on both sides of a split: a file, by its folder and name, or else a text.

    A chat with no picture goes by its first question, so that its turns stay together.
    """
    if record.file is not None:
        return record.file.parts[-2:]
    messages = record.conversation.messages if record.conversation else ()
    return tuple(each.text for each in messages if each.role == "user")[:1] or record.texts


def _rank(record: Record) -> _Rank:
    """A random order that is the same in every task and wherever the data lie."""
    name = ("/" if record.file else "\n").join(name_parts(record))
    return derive_seed(name), name


def _by_label(records: Sequence[Record], ranks: Sequence[_Rank]) -> list[list[_Rank]]:
    groups = defaultdict(set)
    for record, rank in zip(records, ranks, strict=True):
        groups[record.label].add(rank)
    return [sorted(members) for members in groups.values()]


def hold_out(records: Sequence[Record], fraction: float) -> list[Record]:
    """The records of a `fraction` of the files or texts, taken evenly from the classes and leaving each a sample."""
    ranks = [_rank(record) for record in records]
    count = min(max(round(len(set(ranks)) * fraction), 1), MOST_HELD_OUT)
    places = sorted(
        (place / len(group), rank) for group in _by_label(records, ranks) for place, rank in enumerate(group[:-1])
    )
    held = {rank for _, rank in places[:count]}
    return [record for record, rank in zip(records, ranks, strict=True) if rank in held]


def share_of(records: Sequence[Record], fraction: float) -> Sequence[Record]:
    """The records of a `fraction` of each class's files or texts, rounded up."""
    if fraction >= 1:
        return records
    ranks = [_rank(record) for record in records]
    kept = {rank for group in _by_label(records, ranks) for rank in group[: math.ceil(len(group) * fraction)]}
    return [record for record, rank in zip(records, ranks, strict=True) if rank in kept]


def evenly_spaced(records: Sequence[Record], count: int) -> Sequence[Record]:
    """At most `count` records from all over the list; 0 for all."""
    if not count or count >= len(records):
        return records
    return [records[index * len(records) // count] for index in range(count)]
