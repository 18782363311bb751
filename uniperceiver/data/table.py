"""Records in a form that loader processes share rather than copy."""

import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import overload

import torch

from uniperceiver.data.records import Record

_CHUNK = 1024


class RecordTable(Sequence[Record]):
    """An immutable sequence of records, held as two buffers: their bytes, and where each starts.

    A forked process that reads a list writes to each object's reference count, and so ends up with a copy of it all.
    Buffers are only read. They are tensors because PyTorch hands those to a spawned process in shared memory.
    The bytes are pickles, so that a task's own subclass of `Record` survives; they are never stored.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        data, starts = bytearray(1), array("q", [1])  # A tensor cannot be made from an empty buffer.
        for record in records:
            data += pickle.dumps(record)
            starts.append(len(data))
        self._data = torch.frombuffer(data, dtype=torch.uint8)
        self._starts = torch.frombuffer(starts, dtype=torch.int64)

    def __len__(self) -> int:
        return len(self._starts) - 1

    @overload
    def __getitem__(self, index: int) -> Record: ...

    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...

    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        try:
            rows = range(len(self))[index]
        except IndexError:
            raise IndexError(f"There is no record {index} among {len(self)}.") from None
        if isinstance(rows, int):
            return self._read(rows, rows + 1)[0]
        return self._read(rows.start, rows.stop) if rows and rows.step == 1 else [self[row] for row in rows]

    def __iter__(self) -> Iterator[Record]:
        for first in range(0, len(self), _CHUNK):
            yield from self[first : first + _CHUNK]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RecordTable | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(mine == theirs for mine, theirs in zip(self, other, strict=True))

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"<RecordTable of {len(self):,} records in {len(self._data):,} bytes>"

    def _read(self, first: int, stop: int) -> list[Record]:
        # No view is kept between calls: moving a tensor to shared memory frees the buffer that it had.
        starts, data = self._starts.numpy()[first : stop + 1].tolist(), self._data.numpy().data
        return [pickle.loads(data[start:end]) for start, end in pairwise(starts)]
