"""Public names that have moved or changed. Each keeps working under the spelling that it was released with."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

OLD_NAMES = {
    "uniperceiver.config:train": "uniperceiver.run.train:train",
    "uniperceiver.comm:largest": "uniperceiver.comm:all_reduce_max",
    "uniperceiver.parallel:Placed": "uniperceiver.parallel:ShardedModel",
}
OLD_TASK_DEFAULTS = {"DECODE.MAX_TOKENS": 24}
"""A saved config spells out every default, even for tasks on which the key has no effect."""


def old_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has entries in `OLD_NAMES`."""

    def find(name: str) -> Any:
        if f"{module}:{name}" not in OLD_NAMES:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, current = OLD_NAMES[f"{module}:{name}"].partition(":")
        return getattr(import_module(home), current)

    return find
