"""Public names that have moved or changed. Each keeps working under the spelling that it was released with.

A module's old names are looked up here. These are kept where they are defined:

    FusedExperts.spread, TokenMoE.spread     the old name of `shard`
    TOKENIZER.NAME published                 the old spelling of `original`

These arguments and stored names have not changed, though the manual and the code around them use the field's words:

    lead, lead_tokens, MODEL.LEAD            class tokens
    marker, marker_id                        the mask token, or the token that a caption starts from
    Segment.real, Segment.read               the padding mask, and the positions at which to predict
    normalize_memory                         normalise the keys and values that text reads of an image
"""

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
