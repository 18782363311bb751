"""The types that config values can have, and the reading of text as them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from uniperceiver.config.tree import Node
from uniperceiver.errors import InputError, suggest

_FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NEAR = 0.75
_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


@dataclass(frozen=True)
class Key:
    type: type
    """Of the value, or of each entry of a list or mapping."""
    default: Any
    """None makes the key optional, and a list or dict makes it one."""
    doc: str
    choices: tuple[str, ...] = ()
    """All that text may be. For a list or a number, words that may stand in its place."""
    low: float = 0
    high: float = math.inf
    many: bool = False
    """Whether it is a list, though its default is not."""
    field: str = ""
    """The part of `ModelConfig` that it sets. A starting model's value applies unless the key is given."""
    kinds: tuple[str, ...] = ()
    """For a task's key: the built-in types on which it has an effect, if not all."""

    @property
    def is_list(self) -> bool:
        return self.many or isinstance(self.default, list)

    def describe(self) -> str:
        noun = _NOUNS[self.type]
        if self.is_list:
            return " or ".join([*self.choices, f"a list, each entry {noun}"])
        if isinstance(self.default, dict):
            return f"a mapping from text to {noun}"
        return " or ".join(self.choices if self.type is str and self.choices else [*self.choices, noun])

    def read(self, name: str, node: Node) -> Any:
        if node.is_null:
            if self.default is None or self.field:
                return None
            if isinstance(self.default, list | dict):
                return type(self.default)()
            raise InputError(f"{node.where}: {name} needs a value: {self.describe()}.")
        if isinstance(self.default, dict):
            if not isinstance(node.value, dict):
                raise self._wrong(name, node)
            return {key: self._scalar(f"{name}.{key}", item) for key, item in node.value.items()}
        if node.value in self.choices:
            return node.value
        if not self.is_list:
            return self._scalar(name, node)
        return [self._scalar(name, item) for item in (node.value if isinstance(node.value, list) else [node])]

    def _scalar(self, name: str, node: Node) -> Any:
        if not isinstance(node.value, str):
            raise self._wrong(name, node)
        text = node.value.strip().lower()
        if "\0" in text:
            raise InputError(f"{node.where}: {name} holds a NUL character.")
        if self.type is str:
            if self.choices and text not in self.choices:
                raise InputError(f"{node.where}: {name} cannot be {node.value!r}. {suggest(text, self.choices)}")
            return text if self.choices else node.value
        try:
            number = _FLAGS[text] if self.type is bool else int(text) if text.isdigit() else float(text)
        except (KeyError, ValueError):
            raise self._wrong(name, node) from None
        if not abs(number) < (2**63 if self.type is int else 1e308) or (self.type is int and number % 1):  # Or NaN.
            raise self._wrong(name, node)
        if not self.low <= number <= self.high:
            bounds = f"at least {self.low:g}" if number < self.low else f"at most {self.high:,.10g}"
            raise InputError(f"{node.where}: {name} is {node.value}, but must be {bounds}.")
        return self.type(number)

    def _wrong(self, name: str, node: Node) -> InputError:
        found = {list: "a list", dict: "a mapping"}.get(type(node.value)) or repr(str(node.value)[:60])
        hint = " Put text with braces or brackets in quotes." if self.type is str and not self.is_list else ""
        kind = "" if self.is_list or self.choices else f" ({self.type.__name__})"
        return InputError(f"{node.where}: {name} must be {self.describe()}{kind}, not {found}.{hint}")


def suggest_key(name: str, keys: Collection[str]) -> str:
    """Offer a key that is spelt nearly alike in every part, or the same key in the section where it belongs."""
    parts, sections = name.upper().split("."), {part for key in keys for part in key.split(".")[:-1]}

    def likeness(typed: str, known: str) -> float:
        is_shortened = set(typed.split("_")) <= set(known.split("_"))
        return max(SequenceMatcher(None, typed, known).ratio(), _NEAR * is_shortened)

    alike = {key: min(map(likeness, parts, key.split("."))) for key in sorted(keys) if key.count(".") == len(parts) - 1}
    near = [key for key in sorted(alike, key=alike.__getitem__, reverse=True) if alike[key] >= _NEAR]
    moved = [key for key in keys if key.split(".")[-1] == parts[-1] and sections.issuperset(parts[:-1])]
    return f"Did you mean {(moved or near)[0]}?" if moved or near else "docs/config.md lists the keys."
