"""Token-routed experts in a graph, where the number of rows that each one gets must stay a tensor."""

import torch
from torch import Tensor

from uniperceiver.model import UniPerceiver
from uniperceiver.moe import TokenMoE
from uniperceiver.moe.tokens import TokenExperts


class _SlicedExperts(TokenExperts):
    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0)
        parts = [expert(rows[ends[at] - counts[at] : ends[at]]) for at, expert in enumerate(self.values())]
        return torch.cat([*parts, rows[ends[len(parts) - 1] :]])


def traceable_copy(model: UniPerceiver) -> UniPerceiver:
    """It keeps its routers and all its experts, since token routers cannot be folded."""
    copied = UniPerceiver(model.config, model.state_dict())
    for layer in [module for module in copied.modules() if isinstance(module, TokenMoE)]:
        layer.experts = _SlicedExperts(dict(layer.experts.items()))
    return copied.eval()
