"""From a tower's last states to features, or to the tokens of a language model."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.moe import MLP, Dense
from uniperceiver.moe.fused import Choice
from uniperceiver.moe.mlp import Activation

Pool = Literal["lead", "last", "mean", "lead_mean", "attention"]


class AttentionPool(nn.Module):
    """A learned query reads all positions, and an MLP follows, as in SigLIP."""

    def __init__(self, width: int, heads: int, mlp_width: int, activation: Activation, norm_eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Parameter(torch.zeros(1, width))
        self.q, self.kv, self.out = Dense(width, width), Dense(width, 2 * width), Dense(width, width)
        self.norm = nn.LayerNorm(width, norm_eps)
        self.mlp = MLP(Dense(width, mlp_width), Dense(mlp_width, width), activation)

    def forward(self, x: Tensor) -> Tensor:
        """[B, L, D] to [B, D]."""
        # The one query goes through the keys' weight, and the values' weight comes after the mean: no position needs
        # a product of its own. The keys' bias shifts all scores alike.
        query, (keys, values) = self.q(self.query).view(self.heads, 1, -1), self.kv.weight.chunk(2)
        probes = (query @ keys.view(self.heads, -1, x.shape[2]))[:, 0] * query.shape[2] ** -0.5
        means = (probes @ x.mT).softmax(dim=2) @ x
        attended = torch.einsum("bhd,hwd->bhw", means, values.view(self.heads, -1, x.shape[2])).flatten(1)
        pooled = self.out(attended + self.kv.bias[x.shape[2] :])
        return pooled + self.mlp(self.norm(pooled))


class Head(nn.Module):
    """A tower's final norm, its pooling, and its projection into the space where inputs meet targets."""

    def __init__(
        self, norm: nn.Module, projection: nn.Module, attention: AttentionPool | None, *, norm_after_pool: bool
    ) -> None:
        super().__init__()
        self.norm, self.attention, self.projection = norm, attention, projection
        self.norm_after_pool = norm_after_pool

    def pool(self, x: Tensor, padding_mask: Tensor, class_tokens: int, pool: Pool) -> Tensor:
        """[B, L, D] to [B, D], or [B, 2D] for `lead_mean`. `lead` is the first class token; a mean leaves those out."""
        if pool == "lead":
            return self.norm(x[:, 0])
        if pool == "last":
            last = (padding_mask * torch.arange(x.shape[1], device=x.device)).argmax(dim=1)
            return self.norm(x[torch.arange(x.shape[0], device=x.device), last])
        if self.attention is not None:
            return self.attention(self.norm(x))
        x = x if self.norm_after_pool else self.norm(x)
        counted = padding_mask[:, class_tokens:, None]
        mean = (x[:, class_tokens:] * counted).sum(dim=1) / counted.sum(dim=1).clamp(min=1)
        if pool == "lead_mean":
            return torch.cat([x[:, 0], mean], dim=1)
        return self.norm(mean) if self.norm_after_pool else mean


class Connector(nn.Module):
    """As in Idefics3: the final norm, a pixel shuffle that joins `scale` x `scale` patches, and a linear map."""

    def __init__(self, norm: nn.Module, image_width: int, text_width: int, grid: int, scale: int) -> None:
        super().__init__()
        self.norm, self.projection = norm, Dense(image_width * scale**2, text_width, bias=False)
        self.projection.matmul = F.linear
        self.side, self.scale = grid // scale, scale

    def forward(self, x: Tensor, choice: Choice = None) -> Tensor:
        """[frames, class tokens + patches, image width] to [frames, patches / scale^2, text width]."""
        side, scale, width = self.side, self.scale, x.shape[2]
        patches = self.norm(x[:, -((side * scale) ** 2) :]).reshape(-1, side, scale, side, scale * width)
        return self.projection(patches.transpose(2, 3).reshape(-1, side * side, scale * scale * width), choice)
