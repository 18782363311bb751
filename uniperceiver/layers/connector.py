"""Turns the output of an image tower into tokens of a language model, as Idefics3 and SmolVLM do."""

import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.moe import Dense


class Connector(nn.Module):
    """The tower's final norm, a pixel shuffle that joins `scale` x `scale` patches, and a linear map."""

    def __init__(self, norm: nn.Module, image_width: int, text_width: int, grid: int, scale: int) -> None:
        super().__init__()
        self.norm, self.projection = norm, Dense(image_width * scale**2, text_width, bias=False)
        self.projection.matmul = F.linear
        self.side, self.scale = grid // scale, scale

    def forward(self, x: Tensor) -> Tensor:
        """[frames, class tokens + patches, image width] to [frames, patches / scale^2, text width]."""
        side, scale, width = self.side, self.scale, x.shape[2]
        patches = self.norm(x[:, -((side * scale) ** 2) :]).reshape(-1, side, scale, side, scale * width)
        return self.projection(patches.transpose(2, 3).reshape(-1, side * side, scale * scale * width))
