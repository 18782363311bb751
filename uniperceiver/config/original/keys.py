"""Typed reading of the original's keys, which remembers the ones that were asked for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from uniperceiver.config.tree import Node
from uniperceiver.config.values import Key, refuse_tag
from uniperceiver.errors import InputError

_EVAL_TAG = "tag:yaml.org,2002:python/object/apply:eval"
_NUMBER = r"\s*(\d{1,9}(?:\.\d{0,18})?)\s*"


def dotted(node: Node, name: str = "") -> dict[str, Node]:
    """The values under a node by their dotted keys, with fractions worked out."""
    node = _without_fraction(name, node)
    refuse_tag(name, node)
    if not isinstance(node.value, dict):
        return {name: node}
    prefix = name + "." * bool(name)
    return {key: leaf for part, child in node.value.items() for key, leaf in dotted(child, prefix + part).items()}


def _without_fraction(name: str, node: Node) -> Node:
    """The original runs `eval` on a text such as 160/224. Here it can only be a number or a quotient."""
    if node.tag != _EVAL_TAG and not (name.endswith("POSEMBED_SCALE") and "/" in node.value):
        return node
    text = node.value[0].value if isinstance(node.value, list) and len(node.value) == 1 else node.value
    found = re.fullmatch(f"{_NUMBER}(?:/{_NUMBER})?", text) if isinstance(text, str) else None
    if found is None or not float(found[2] or 1):
        raise InputError(f'{node.where}: {name} must be a number or a fraction such as "160/224". Tags are never run.')
    return Node(repr(float(found[1]) / float(found[2] or 1)), node.where)


@dataclass(frozen=True)
class OldKeys:
    """The keys that the model or one task sees. Several may share one `asked`."""

    nodes: Mapping[str, Node]
    asked: set[str] = field(default_factory=set)
    shown: str = ""
    """What messages put before a key."""

    def read(self, name: str, key: Key) -> Any:
        self.asked.add(name)
        node = self.nodes.get(name)
        return key.default if node is None or is_blank(node) else key.read(self.shown + name, node)

    def flag(self, name: str, default: bool = False) -> bool:
        return self.read(name, Key(bool, default, ""))

    def count(self, name: str, default: int, low: float = 0) -> int:
        return self.read(name, Key(int, default, "", low=low))

    def number(self, name: str, default: float) -> float:
        return self.read(name, Key(float, default, ""))

    def text(self, name: str, default: str = "", choices: tuple[str, ...] = ()) -> str:
        return self.read(name, Key(str, default, "", choices))

    def texts(self, name: str) -> list[str]:
        return self.read(name, Key(str, [], ""))

    def require(self, name: str, value: bool | int | str) -> None:
        """Refuse a value that no original model has and that would change the numbers."""
        found = self.read(name, Key(type(value), value, ""))
        if str(found).lower() != str(value).lower():
            where = self.nodes[name].where
            raise InputError(f"{where}: {self.shown}{name} is {found}, but only {value}, the original's, can be read.")

    def accept(self, name: str, *values: str) -> None:
        """Count a key as translated if it asks for what happens here anyway."""
        if name in self.nodes and self.nodes[name].value in values:
            self.asked.add(name)


def is_blank(node: Node) -> bool:
    """The original writes '' for a key that is not set."""
    return node.is_null or node.value == ""
