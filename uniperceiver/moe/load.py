"""What a token router did, and the losses that follow from it. E experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Load(NamedTuple):
    """Sums over real tokens, in fp32, which add up over calls, microbatches and ranks."""

    first: Tensor
    """[E]: first choices, before dropping."""
    chosen: Tensor
    """[E]: all choices, before dropping."""
    dropped: Tensor
    """The number of choices that were dropped."""
    probabilities: Tensor
    """[E]: the router's softmax. It carries a gradient."""
    squared_z: Tensor
    """The square of the logarithm of the softmax's denominator. It carries a gradient."""
    need: int = 0
    """With `DynamicPadding`, the most rows that any rank had for one expert in one call."""

    @classmethod
    def total(cls, loads: Sequence["Load"]) -> "Load":
        sums = {name: torch.stack([getattr(each, name) for each in loads]).sum(dim=0) for name in cls._fields[:-1]}
        return cls(**sums, need=max(each.need for each in loads))

    def scaled(self, share: float) -> "Load":
        """For tokens that several ranks or microbatches all routed, and that must count once."""
        return self._replace(**{name: getattr(self, name) * share for name in self._fields[:-1]})

    def detach(self) -> "Load":
        return self._replace(probabilities=self.probabilities.detach(), squared_z=self.squared_z.detach())

    def balance_loss(self, first: Tensor | None = None) -> Tensor:
        """E * sum(mean probability * share of first choices): 1 when the load is even.

        Given the `first` [E] of a whole batch, it is the part of that batch's loss which these tokens add.
        """
        first = self.first if first is None else first
        return len(first) * (self.probabilities * first).sum() / first.sum().clamp(min=1e-9).square()

    def z_loss(self, first: Tensor | None = None) -> Tensor:
        """The mean of logsumexp(logits) squared. `first` is as above."""
        return self.squared_z / (self.first if first is None else first).sum().clamp(min=1e-9)
