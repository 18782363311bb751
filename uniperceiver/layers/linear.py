"""The projections of a block: dense or experts, behind one signature."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.moe import Decision, FusedExperts, Merged

Choice = Decision | Merged | None


class Choices(NamedTuple):
    """What one route chose for the four projections of one block. None where a projection is dense."""

    qkv: Choice = None
    out: Choice = None
    up: Choice = None
    down: Choice = None


class Dense(nn.Linear):
    """A linear layer that is called like `FusedExperts`, and has no choice to make."""

    def forward(self, x: Tensor, choice: Choice = None, rows: slice | None = None) -> Tensor:
        if rows is None:
            return F.linear(x, self.weight, self.bias)
        return F.linear(x, self.weight[rows], self.bias[rows])


Projection = Dense | FusedExperts
