"""Values that take long to compute from a module's weights, kept until one of those changes."""

from typing import Any, Generic, TypeVar

import torch
from torch import nn

Key = TypeVar("Key")
Value = TypeVar("Value")


class WeightCache(Generic[Key, Value]):
    def __init__(self) -> None:
        self._values: dict[Key, Value] = {}
        self._stamp: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._values)

    def clear(self) -> None:
        self._values, self._stamp = {}, []

    def valid_for(self, module: nn.Module) -> dict[Key, Value]:
        """The values that belong to the weights as they are now. What is added to the dict is kept."""
        stamp = _stamp(module)
        if stamp != self._stamp:
            self._values, self._stamp = {}, stamp
        return self._values


def _stamp(module: nn.Module) -> list[Any]:
    """Autograd counts changes to a tensor, except those of fused optimizers and through `.data`: hence a sample."""
    if not (parameters := list(module.parameters())):  # Exported graphs hold their weights themselves.
        return []
    with torch.no_grad():
        held = [each.to_local() if hasattr(each, "to_local") else each for each in parameters]
        samples = torch.cat([each.reshape(-1)[:: each.numel() // 3 + 1].float() for each in held])
    versions = [0 if each.is_inference() else each._version for each in parameters]
    # As bits, in which a NaN equals itself.
    return [samples.view(torch.int32).tolist(), versions]
