"""Records in a form that loader processes share rather than copy."""

import pickle
from array import array
from collections.abc import Iterable, Sequence
from typing import overload

import torch

from uniperceiver.data.records import Record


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
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return [self[row] for row in rows]
        # No view is kept between calls: moving a tensor to shared memory frees the buffer that it had.
        start, end = self._starts.numpy()[rows : rows + 2]
        return pickle.loads(self._data.numpy()[start:end].data)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RecordTable | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(mine == theirs for mine, theirs in zip(self, other, strict=True))
