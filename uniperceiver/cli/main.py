"""Runs a command, and turns a user's mistakes into one message and a status."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from uniperceiver.cli.output import logging_to_stderr
from uniperceiver.cli.parser import parse
from uniperceiver.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. A command that returns none has succeeded."""
    if arguments is None:  # The process is ours. Collecting PyTorch's objects as it ends would take half a second.
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A caption or file name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    with logging_to_stderr():
        try:
            options = parse(list(sys.argv[1:] if arguments is None else arguments))
            if getattr(options, "revision", None):
                from uniperceiver.loading.locating import at_revision

                options.model = at_revision(options.model, options.revision)
            module, _, function = options.command.partition(".")
            return getattr(import_module(f"uniperceiver.cli.{module}"), function)(options) or 0
        except BrokenPipeError:  # The reader has left, as `head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (InputError, OSError) as error:
            logging.getLogger(__name__).error("%s", error)
            return 1
        except KeyboardInterrupt as interrupt:
            print(str(interrupt) or "Interrupted.", file=sys.stderr)
            return 128 + getattr(interrupt, "number", signal.SIGINT)
