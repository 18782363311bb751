"""Values that take long to compute from a module's weights, kept until one of those changes."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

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

    def valid_for(self, weights: nn.Module | Iterable[Tensor]) -> dict[Key, Value]:
        """The values that belong to the weights as they are now. What is added to the dict is kept."""
        stamp = _stamp(list(weights.parameters() if isinstance(weights, nn.Module) else weights))
        if stamp != self._stamp:
            self._values, self._stamp = {}, stamp
        return self._values


def _stamp(parameters: list[Tensor]) -> list[Any]:
    """Autograd counts changes to a tensor, except those of fused optimizers and through `.data`: hence a sample."""
    if not parameters:  # Exported graphs hold their weights themselves.
        return []
    with torch.no_grad():
        held = [each.to_local() if hasattr(each, "to_local") else each for each in parameters]
        samples = torch.cat([each.reshape(-1)[:: each.numel() // 3 + 1].float() for each in held])
    versions = [0 if each.is_inference() else each._version for each in parameters]
    # As bits, in which a NaN equals itself.
    return [samples.view(torch.int32).tolist(), versions]
