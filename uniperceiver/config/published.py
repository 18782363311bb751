"""The one translator from the original Uni-Perceiver's configs to our keys."""

from uniperceiver.config.tree import Node
from uniperceiver.errors import InputError

Overrides = list[tuple[list[str], Node]]


def is_published(tree: Node) -> bool:
    """Whether a tree, already merged with its `_BASE_` files, is in the original's format."""
    model = tree.value.get("MODEL") if isinstance(tree.value, dict) else None
    return model is not None and isinstance(model.value, dict) and "META_ARCHITECTURE" in model.value


def translate(tree: Node, overrides: Overrides) -> tuple[Node, Overrides]:
    """A tree of our keys, and the overrides that are left to apply to it: those not in the original's names."""
    raise InputError(f"{tree.where}: configs in the original's format cannot be read.")
