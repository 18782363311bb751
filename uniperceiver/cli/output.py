"""Results go to standard output, and everything else to standard error."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from uniperceiver.files import strict_json
from uniperceiver.printing import printable


def emit(as_json: bool, result: Mapping[str, Any], text: str) -> None:
    tqdm.write(strict_json(result) if as_json else printable(text), file=sys.stdout)
    sys.stdout.flush()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Show the package's notices, above any progress bar."""
    logger, handler = logging.getLogger("uniperceiver"), _Handler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
