"""From pixels and token ids to the states that enter the first block. G is the side of the patch grid."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.errors import InputError


def sincos_positions(grid: int, width: int, scale: float = 1.0) -> Tensor:
    """[G * G, D]: sines and cosines of each patch's row, then of its column."""
    quarter = width // 4
    frequencies = 10000.0 ** (-torch.arange(quarter, dtype=torch.float64) / quarter)
    angles = torch.arange(grid, dtype=torch.float64)[:, None] * scale * frequencies
    waves = torch.cat([angles.sin(), angles.cos()], dim=1)
    table = torch.cat([waves.repeat_interleave(grid, dim=0), waves.repeat(grid, 1)], dim=1)
    return F.pad(table, (0, width - 4 * quarter)).float()


def resize_positions(table: Tensor, grid: int) -> Tensor:
    """Interpolate a square table [N, D] bicubically to [G * G, D]."""
    side = round(len(table) ** 0.5)
    image = table.float().T.reshape(1, -1, side, side)
    return F.interpolate(image, (grid, grid), mode="bicubic", align_corners=False).flatten(2)[0].T.contiguous()


class PatchEmbedding(nn.Module):
    """Patches with their place and frame. An image is a clip of one frame."""

    def __init__(self, width: int, size: int, patch: int, frames: int, *, class_tokens: int, norm: nn.Module) -> None:
        super().__init__()
        self.size = size
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.spatial = nn.Parameter(torch.zeros((size // patch) ** 2, width))
        self.temporal = nn.Parameter(torch.zeros(frames, width))
        self.lead = nn.Parameter(torch.zeros(class_tokens, width)) if class_tokens else None
        """The class tokens, under the name that they are stored with."""
        self.norm = norm

    def as_clips(self, pixels: Tensor) -> Tensor:
        """[B, 3, S, S] or [B, T, 3, S, S] to the latter."""
        clips = pixels[:, None] if pixels.dim() == 4 else pixels
        if clips.dim() != 5 or clips.shape[2:] != (3, self.size, self.size) or clips.shape[1] > len(self.temporal):
            raise InputError(
                f"Pixels have shape {list(pixels.shape)}, but this model reads [batch, 3, {self.size}, {self.size}] "
                f"or clips of at most {len(self.temporal)} such frames."
            )
        return clips

    def forward(self, pixels: Tensor, frames: Tensor | None = None) -> Tensor:
        """[B, 3, S, S] or [B, T, 3, S, S], with optional frame positions [B, T], to [B, T * G * G, D]."""
        clips = self.as_clips(pixels)
        patches = self.patches(clips.flatten(0, 1).to(self.spatial.dtype)).flatten(2).transpose(1, 2)
        times = self.temporal[None, : clips.shape[1]] if frames is None else F.embedding(frames, self.temporal)
        return self.norm((patches.unflatten(0, clips.shape[:2]) + (self.spatial + times[:, :, None])).flatten(1, 2))


class WordEmbedding(nn.Module):
    """Tokens with their position. `marker_id` is the mask token, which stands for a word to be predicted.

    With `rotary` there is no table of positions: attention applies them.
    """

    def __init__(
        self,
        width: int,
        words: int,
        length: int,
        *,
        marker_id: int,
        marker_prompt: bool,
        class_tokens: int,
        norm: nn.Module,
        rotary: bool = False,
    ) -> None:
        super().__init__()
        self.marker_id, self.length = marker_id, length
        self.words = nn.Parameter(torch.zeros(words, width))
        self.positions = None if rotary else nn.Parameter(torch.zeros(length, width))
        self.marker_prompt = nn.Parameter(torch.zeros(width)) if marker_prompt else None
        self.lead = nn.Parameter(torch.zeros(class_tokens, width)) if class_tokens else None
        """The class tokens, under the name that they are stored with."""
        self.norm = norm

    def look_up(self, ids: Tensor) -> Tensor:
        """[...] to [..., D], with no position or norm."""
        vectors = F.embedding(ids, self.words)
        if self.marker_prompt is None:
            return vectors
        return vectors + (ids == self.marker_id)[..., None] * self.marker_prompt

    def forward(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """[B, L], with optional positions [B, L], to [B, L, D]."""
        if positions is None and ids.shape[1] > self.length:
            raise InputError(f"A text has {ids.shape[1]} tokens, but this model reads at most {self.length}.")
        if self.positions is None:
            return self.norm(self.look_up(ids))
        places = self.positions[: ids.shape[1]] if positions is None else F.embedding(positions, self.positions)
        return self.norm(self.look_up(ids) + places)
