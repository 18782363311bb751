"""Token-routed experts in a graph, where the number of rows that each one gets must stay a tensor."""

import torch
from torch import Tensor, nn

from uniperceiver.layers.block import Branch
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.moe import TokenMoE


class _Gathering(nn.Module):
    """`TokenMoE` in evaluation. Each expert picks out its own tokens, so nothing is sorted or counted."""

    def __init__(self, layer: TokenMoE) -> None:
        super().__init__()
        self.layer, self.reads_context = layer, layer.reads_context

    def forward(self, x: Tensor, real: Tensor | None, context: Tensor | None) -> tuple[Tensor, None]:
        layer, tokens = self.layer, x.flatten(0, 1)
        seen = x if context is None else torch.cat([x, context.expand_as(x)], dim=2)
        weights, ids = layer.router(seen.flatten(0, 1)).softmax(dim=1).topk(layer.top_k)
        weights = weights / weights.sum(dim=1, keepdim=True) if layer.top_k > 1 else weights
        mixed = torch.zeros_like(tokens) if layer.shared is None else layer.shared(tokens)
        mixed = mixed if layer.shared_gate is None else mixed * layer.shared_gate(tokens).sigmoid()
        for index, expert in enumerate(layer.experts.values()):
            shares = (weights * (ids == index)).sum(dim=1, keepdim=True)
            rows = shares[:, 0].nonzero()[:, 0]
            mixed = mixed.index_put((rows,), mixed[rows] + shares[rows] * expert(tokens[rows]))
        return mixed.unflatten(0, x.shape[:2]), None


def traceable_copy(model: UniPerceiver) -> UniPerceiver:
    """It keeps its routers and all its experts, since token routers cannot be folded."""
    copied = UniPerceiver(model.config, model.state_dict())
    for branch in [each for each in copied.modules() if isinstance(each, Branch)]:
        if isinstance(branch.mlp, TokenMoE):
            branch.mlp = _Gathering(branch.mlp)  # type: ignore[assignment]
    return copied.eval()
