"""Results go to standard output, and everything else to standard error."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from uniperceiver.files import strict_json
from uniperceiver.metrics.report import format_metrics
from uniperceiver.printing import printable


def emit(as_json: bool, result: Mapping[str, Any], text: str) -> None:
    tqdm.write(strict_json(result) if as_json else printable(text), file=sys.stdout)
    sys.stdout.flush()


def emit_metrics(as_json: bool, metrics: Mapping[str, float]) -> None:
    emit(as_json, metrics, format_metrics(metrics))


def ranked(heading: str, scores: Mapping[str, float], most: int | None = None) -> str:
    best = sorted(scores.items(), key=lambda item: -item[1])[:most]
    return "\n".join([heading, *(f"  {score:6.3f}  {name}" for name, score in best)])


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
