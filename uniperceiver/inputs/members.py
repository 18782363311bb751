"""A file inside a tar, a Parquet file or an annotation file, opened where it lies."""

import errno
import io
import os
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # `Path` itself can be subclassed only from Python 3.12.


class Extent(NamedTuple):
    """Where the bytes of a file are in its tar."""

    offset: int
    size: int


class Cell(NamedTuple):
    """Where the bytes of a file are in a Parquet file."""

    column: str
    group: int
    row: int
    item: int | None
    """Its place, where the cell holds a list."""


class Member(_Path):
    """The path `shard.tar/name`, for which `is_file` and `open("rb")` work, though `os` knows of no such file.

    It carries its own extent, so any process opens it with one seek and no index. Make one with `member`.
    """

    # `parent`, `with_suffix` and the like return this class too, with no shard, and then it is a path like any other.
    shard: str = ""
    extent: Extent | Cell | bytes | None = None
    """The bytes themselves where they were written as text. None for a part that its sample lacks."""

    def is_file(self, **options: Any) -> bool:
        return self.extent is not None and os.path.isfile(self.shard) if self.shard else super().is_file(**options)

    def open(self, mode: str = "r", *rest: Any, **options: Any) -> Any:  # type: ignore[override]
        if not self.shard:
            return super().open(mode, *rest, **options)
        if mode != "rb":
            raise io.UnsupportedOperation(f"{self} is in a shard, and opens only with the mode 'rb'.")
        if self.extent is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        if isinstance(self.extent, bytes):
            return io.BytesIO(self.extent)
        if isinstance(self.extent, Cell):
            column, group, row, item = self.extent
            value = _column(self.shard, os.stat(self.shard).st_mtime_ns, column, group)[row].as_py()
            value = value if item is None else value[item]
            return io.BytesIO(value["bytes"] if isinstance(value, dict) else value)
        with open(self.shard, "rb") as tar:
            tar.seek(self.extent.offset)
            return io.BytesIO(tar.read(self.extent.size))

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.shard:
            return Path, (str(self),)
        return member, (self.shard, str(self)[len(self.shard) + 1 :], self.extent)


def member(shard: str, name: str, extent: Extent | Cell | bytes | None) -> Member:
    """The file `name` inside the file at the absolute path `shard`."""
    path = Member(f"{shard}/{name}")
    path.shard, path.extent = shard, extent
    return path


@lru_cache(maxsize=4)
def _column(shard: str, modified: int, column: str, group: int) -> Any:
    """Parquet is decoded a row group at a time, so the last few are kept for the rows that follow."""
    import pyarrow.parquet

    try:
        # Without threads, since loader processes are forked.
        with pyarrow.parquet.ParquetFile(shard, pre_buffer=False) as file:
            return file.read_row_group(group, [column], use_threads=False).column(0)
    except pyarrow.ArrowException as error:
        raise OSError(errno.EIO, str(error)) from error
