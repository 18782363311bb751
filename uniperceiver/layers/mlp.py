"""The feed-forward sub-layer."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.layers.linear import Choice, Projection

Activation = Literal["gelu", "gelu_new", "quick_gelu", "relu"]
"""Named as in transformers: `gelu` is exact, and `gelu_new` is the tanh approximation."""


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "relu":
        return F.relu(x)
    if activation == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate="tanh" if activation == "gelu_new" else "none")


class MLP(nn.Module):
    def __init__(self, up: Projection, down: Projection, activation: Activation) -> None:
        super().__init__()
        self.up, self.down = up, down
        self.activation = activation

    def forward(self, x: Tensor, up: Choice = None, down: Choice = None) -> Tensor:
        """[..., D] to [..., D]."""
        return self.down(activate(self.up(x, up), self.activation), down)
