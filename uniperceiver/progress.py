"""Showing that long work goes on: a bar on a terminal, and anywhere else a log line now and then."""

import logging
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from time import monotonic
from typing import Self, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_LOG_SECONDS = 30

logger = logging.getLogger(__name__)


class ProgressBar:
    """Counts up to `total`, if that is known. It starts at `done` where earlier work is being continued."""

    def __init__(self, what: str, total: int | None = None, *, done: int = 0, hidden: bool = False) -> None:
        self.what, self.total, self.done, self.hidden = what, total, done, hidden
        self._bar = tqdm(desc=what, total=total, initial=done, leave=False, delay=1, disable=hidden or None)
        self._began = self._logged = monotonic()
        self._done_before = done

    def update(self, count: int = 1) -> None:
        self.done += count
        self._bar.update(count)
        if self.hidden or not self._bar.disable or monotonic() - self._logged < _LOG_SECONDS:
            return
        self._logged = monotonic()
        if self.total is None:
            logger.info("%s: %d so far.", self.what, self.done)
        else:
            logger.info("%s: %d of %d, with %s left.", self.what, self.done, self.total, self.time_left())

    def time_left(self) -> str:
        """At the pace so far."""
        each = (monotonic() - self._began) / max(self.done - self._done_before, 1)
        return tqdm.format_interval(each * ((self.total or self.done) - self.done))

    def report(self, text: str) -> None:
        """Show a status beside the bar, or log it with the time left."""
        if self._bar.disable:
            self._logged = monotonic()
            logger.info("%s  %s left", text, self.time_left())
        else:
            self._bar.set_postfix_str(text, refresh=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()


def track(items: Iterable[Item], what: str, total: int | None = None, *, hidden: bool = False) -> Iterator[Item]:
    """The items, counted as the caller finishes with each."""
    with ProgressBar(what, len(items) if isinstance(items, Sized) else total, hidden=hidden) as bar:
        for item in items:
            yield item
            bar.update()


@contextmanager
def logging_from(name: str, level: int) -> Iterator[None]:
    """For the time of a block, the logger `name` passes on only messages of at least this level."""
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)
