"""Where the work of frozen layers is kept: tensors under a key, up to a size, past which the longest unused go."""

import math
import os
import shutil
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import torch
from filelock import BaseFileLock, FileLock, Timeout
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from uniperceiver.errors import InputError

FORMAT_VERSION = 3
_DISK_GB, _MEMORY_BYTES = 20, 64e6
_SPARED_BYTES = 5e9
"""Of the disk. Entries that a run can do without never cut into them."""

Entry = dict[str, Tensor]


class MemoryStore:
    def __init__(self, limit: float = _MEMORY_BYTES) -> None:
        self.limit, self._lock = limit, threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._entries, self.size = OrderedDict[str, Entry](), 0

    def get(self, key: str) -> Entry | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: str, entry: Entry, *, needed: bool = False) -> None:
        if _size(entry) > self.limit / 2:  # It would drive out all the rest.
            return
        with self._lock:
            self.size += _size(entry) - _size(self._entries.pop(key, {}))
            self._entries[key] = {name: each.clone() for name, each in entry.items()}  # A view would keep its batch.
            while self.size > self.limit:
                self.size -= _size(self._entries.popitem(last=False)[1])

    def __reduce__(self) -> tuple[object, ...]:
        return MemoryStore, (self.limit,)


class DiskStore:
    """A file for each entry, in a folder that only its owner can read. Runs may share it."""

    def __init__(self, place: Path | None = None) -> None:
        # Variables rather than keys, so that no config file can write outside its output folder.
        usual = os.environ.get("UNIPERCEIVER_CACHE") or Path(constants.HF_ASSETS_CACHE, "uniperceiver")
        self.folder = Path(place or usual).expanduser() / "frozen"
        try:
            self.limit = 1e9 * float(gigabytes := os.environ.get("UNIPERCEIVER_CACHE_GB") or _DISK_GB)
        except ValueError:
            self.limit = math.nan
        if not self.limit >= 0:
            raise InputError(f"UNIPERCEIVER_CACHE_GB is {gigabytes!r}, but must be a number of gigabytes, such as 50.")
        self._added, self._is_trimmed = 0, False
        self._hold: BaseFileLock | None = None

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"

    def get(self, key: str) -> Entry | None:
        """None for one that is missing or damaged, and must be made again."""
        try:
            os.utime(self.path(key))
            with safe_open(self.path(key), "pt", backend="pread") as stored:
                entry = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
                return entry if (stored.metadata() or {}).get("crc32") == _crc32(entry) else None
        except (OSError, SafetensorError):
            return None

    def put(self, key: str, entry: Entry, *, needed: bool = False) -> None:
        """One that is not `needed` is left out once this process has filled the store, or the disk is nearly full."""
        entry = {name: each.cpu().clone(memory_format=torch.contiguous_format) for name, each in entry.items()}
        temporary = self.folder / f"{uuid4().hex}.partial"
        with self._writing():
            if needed or (self._added + _size(entry) <= self.limit and self.free() > _SPARED_BYTES):
                self._added += temporary.write_bytes(save(entry, {"crc32": _crc32(entry)}))
                temporary.replace(self.path(key))
        if self._hold is None and (not self._is_trimmed or self._added > self.limit / 20):
            self._added, self._is_trimmed = 0, True  # Prediction has no end at which to do it.
            self.trim(self.limit)

    def free(self) -> int:
        return shutil.disk_usage(self.folder).free

    def files(self) -> dict[Path, os.stat_result]:
        found = {}
        for path in (path for pattern in ("*.safetensors", "*.partial") for path in self.folder.glob(pattern)):
            with suppress(FileNotFoundError):
                found[path] = path.stat()
        return found

    def hold(self) -> None:
        """Until `close`, no process drops anything, since this one may need it."""
        with self._writing(), FileLock(self.folder / "entering"):
            self._hold = FileLock(self.folder / f"{uuid4().hex}.lock")
            self._hold.acquire()

    def close(self) -> None:
        """The last run to end brings the store back to its limit."""
        if self._hold is not None:
            self._hold.release()
            self.trim(self.limit)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_hold": None}

    def trim(self, limit: float) -> bool:
        """Drop the longest unused entries until the rest fit. False if a run is using the store."""
        with self._writing(), FileLock(self.folder / "entering"):
            for lock in self.folder.glob("*.lock"):
                try:
                    FileLock(lock, timeout=0).acquire().lock.release()
                except Timeout:
                    return False
                lock.unlink(missing_ok=True)
            for path, stat in sorted(self.files().items(), key=lambda each: -each[1].st_mtime_ns):
                if (limit := limit - stat.st_size) < 0:
                    path.unlink(missing_ok=True)
        return True

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise InputError(
                f"The cache in {self.folder} could not be written: {error.strerror}. Free some space, point "
                "UNIPERCEIVER_CACHE at another disk, or set DATALOADER.CACHE_IMAGES false."
            ) from error


Store = MemoryStore | DiskStore


def _size(entry: Entry) -> int:
    return sum(each.nbytes for each in entry.values())


def _crc32(entry: Entry) -> str:
    return " ".join(str(zlib.crc32(entry[name].flatten().view(torch.uint8).numpy().data)) for name in sorted(entry))
