"""The error for mistakes that a user can fix."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """A mistake in a file, key or argument. The command line prints the message alone, with no traceback."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or lists them when none is near."""
    by_folded = {option.casefold(): option for option in known}
    near = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    if near:
        return f"Did you mean {by_folded[near[0]]}?"
    options = sorted(by_folded.values())
    return f"Choose from: {', '.join(options[:20])}{', ...' if len(options) > 20 else ''}."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module.partition('.')[0]}, from the `{extra}` extra. "
            f'In a clone of uniperceiver, run: pip install ".[{extra}]"'
        ) from error
