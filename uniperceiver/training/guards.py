"""Keeping a run safe from a second run in its folder, and from being interrupted in the middle of a step."""

import errno
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from uniperceiver.errors import InputError

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

logger = logging.getLogger(__name__)


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Lock a folder for this process. The system releases the lock however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                # Unlike `flock`, this is not inherited by loader processes, which outlive a killed trainer for a while.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise InputError(f"Another run is writing to {folder}. Wait for it, or set another OUTPUT_DIR.") from error
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            logger.warning("The file system of %s has no locks, so nothing keeps a second run out of it.", folder)
        yield


def ignore_signals(_: int) -> None:
    """In loader processes. A terminal or Slurm signals every process, but the trainer needs them until it has saved."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that gets Ctrl-C and SIGTERM, in place of their effect. A second Ctrl-C acts at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, _: FrameType | None) -> None:
        if received and number == signal.SIGINT:  # A scheduler and a launcher may each send their SIGTERM.
            raise KeyboardInterrupt
        received.append(number)

    previous = [signal.signal(number, note) for number in _SIGNALS]
    try:
        yield received
    finally:
        for number, handler in zip(_SIGNALS, previous, strict=True):
            signal.signal(number, handler)
