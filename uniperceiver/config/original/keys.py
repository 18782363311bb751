"""Typed reading of the original's keys, which remembers the ones that were asked for."""

import re
from dataclasses import dataclass, field
from typing import Any

from uniperceiver.config.tree import Node, Nodes
from uniperceiver.config.values import Key
from uniperceiver.errors import InputError

_NUMBER = r"\s*(\d{1,9}(?:\.\d{0,18})?)\s*"


@dataclass(frozen=True)
class OldKeys:
    """The keys that the model or one task sees. Several may share one `asked`."""

    nodes: Nodes
    asked: set[str] = field(default_factory=set)
    shown: str = ""
    """What messages put before a key."""

    def read(self, name: str, key: Key) -> Any:
        self.asked.add(name)
        node = self.nodes.get(name)
        return key.default if node is None or is_blank(node) else key.read(self.shown + name, node)

    def get(self, name: str, default: Any, low: float = 0, choices: tuple[str, ...] = ()) -> Any:
        """The value has the type of `default`. A list is one of texts."""
        return self.read(name, Key(str if default == [] else type(default), default, "", choices, low))

    def fraction(self, name: str) -> float:
        """The original runs `eval` on a text such as 160/224. Here it can only be a number or a quotient."""
        found = re.fullmatch(f"{_NUMBER}(?:/{_NUMBER})?", ",".join(self.get(name, [])) or "1")
        if found is None or not float(found[2] or 1):
            raise InputError(f'{self.nodes[name].where}: {name} must be a number or a fraction such as "160/224".')
        return float(found[1]) / float(found[2] or 1)

    def require(self, name: str, value: bool | int | str) -> None:
        """Refuse a value that no original model has and that would change the numbers."""
        if str(found := self.get(name, value)).lower() != str(value).lower():
            where = self.nodes[name].where
            raise InputError(f"{where}: {self.shown}{name} is {found}, but only {value}, the original's, can be read.")

    def accept(self, name: str, *values: str) -> None:
        """Count a key as translated if it asks for what happens here anyway."""
        if name in self.nodes and self.nodes[name].value in values:
            self.asked.add(name)


def is_blank(node: Node) -> bool:
    """The original writes '' for a key that is not set."""
    return node.is_null or node.value == ""
