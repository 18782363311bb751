"""METEOR and SPICE, which are Java programs, through pycocoevalcap."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from types import ModuleType

from uniperceiver.errors import InputError, import_extra, suggest
from uniperceiver.metrics.caption_tokens import tokenize
from uniperceiver.metrics.texts import check_texts

TOOLKIT_METRICS = ("METEOR", "SPICE")

Captions = dict[int, list[str]]


def check_toolkit(names: Sequence[str]) -> None:
    """Refuse an unknown name, a missing extra or a missing Java. Call it before the work of making predictions."""
    for name in names:
        if name not in TOOLKIT_METRICS:
            raise InputError(f"The COCO toolkit adds no metric called {name}. {suggest(name, TOOLKIT_METRICS)}")
        _module(name)
        if shutil.which("java") is None:
            raise InputError(f"{name} needs Java, and there is no `java` on PATH. Install a Java runtime.")


def toolkit_scores(
    predictions: Sequence[str], references: Sequence[Sequence[str]], names: Sequence[str]
) -> dict[str, float]:
    """The metrics in `names` (`METEOR`, `SPICE`), times 100, for one raw caption and its references per image."""
    check_texts(predictions, references)
    check_toolkit(names)
    if not names:
        return {}
    guesses = {index: [_line(text)] for index, text in enumerate(predictions)}
    truths = {index: [_line(text) for text in texts] for index, texts in enumerate(references)}
    scorers = {"METEOR": _meteor, "SPICE": _spice}
    with _stdout_to_stderr():
        return {name: 100 * scorers[name](guesses, truths) for name in dict.fromkeys(names)}


def _module(name: str) -> ModuleType:
    return import_extra(f"pycocoevalcap.{name.lower()}.{name.lower()}", "coco", name)


def _line(text: str) -> str:
    # METEOR reads its input as fields divided by three bars.
    return " ".join(tokenize(text)).replace("|||", "")


def _meteor(guesses: Captions, truths: Captions) -> float:
    scorer = _module("METEOR").Meteor()
    try:
        return float(scorer.compute_score(truths, guesses)[0])
    except (OSError, ValueError) as error:
        scorer.meteor_p.kill()
        # This also closes the broken pipe, which the scorer's destructor would otherwise complain about.
        output = scorer.meteor_p.communicate()[1].decode(errors="replace").strip()
        reason = output.partition("\n")[0] or error
        raise InputError(f"METEOR stopped ({reason}). It needs a working Java and 2 GB of memory.") from error
    finally:
        # An error or Ctrl-C leaves the lock held, and the destructor would wait for it for ever.
        if scorer.lock.locked():
            scorer.lock.release()


def _spice(guesses: Captions, truths: Captions) -> float:
    try:
        scorer = _module("SPICE").Spice()
    except OSError as error:
        raise InputError(
            f"SPICE could not download Stanford CoreNLP 3.6.0 ({error}). "
            "Its first use needs the internet and write access to pycocoevalcap's folder."
        ) from error
    try:
        return float(scorer.compute_score(truths, guesses)[0])
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(
            "SPICE stopped; any message from Java is above. "
            "Try Java 8, with 8 GB of memory and write access to pycocoevalcap's folder."
        ) from error


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for results. Java inherits the descriptor, so swapping `sys.stdout` is not enough."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
