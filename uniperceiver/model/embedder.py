"""From the ids and pixels of segments to the vectors that enter the first block. G is the side of the patch grid."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.errors import InputError
from uniperceiver.model.assembly import build_norm
from uniperceiver.model.captions import one_view_tokens
from uniperceiver.model.config import ModelConfig
from uniperceiver.segments import PAD, SLOT, Modality, Segment, States, first_tensor, to_device


def sincos_positions(grid: int, width: int, scale: float = 1.0) -> Tensor:
    """[G * G, D]: sines and cosines of each patch's row, then of its column."""
    quarter = width // 4
    frequencies = 10000.0 ** (-torch.arange(quarter, dtype=torch.float64) / quarter)
    angles = torch.arange(grid, dtype=torch.float64)[:, None] * scale * frequencies
    waves = torch.cat([angles.sin(), angles.cos()], dim=1)
    table = torch.cat([waves.repeat_interleave(grid, dim=0), waves.repeat(grid, 1)], dim=1)
    return F.pad(table, (0, width - 4 * quarter)).float()


def resize_positions(table: Tensor, grid: int, *, antialias: bool = False) -> Tensor:
    """Interpolate a square table [N, D] bicubically to [G * G, D]."""
    side = round(len(table) ** 0.5)
    image = table.float().T.reshape(1, -1, side, side)
    return F.interpolate(image, (grid, grid), mode="bicubic", antialias=antialias).flatten(2)[0].T.contiguous()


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

    def look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """[...] to [..., D], with no position or norm."""
        vectors = F.embedding(ids, self.words).to(dtype)
        if self.marker_prompt is None:
            return vectors
        return vectors + (ids == self.marker_id)[..., None] * self.marker_prompt

    def forward(self, ids: Tensor, dtype: torch.dtype, positions: Tensor | None = None) -> Tensor:
        """[B, L], with optional positions [B, L], to [B, L, D]."""
        if positions is None and ids.shape[1] > self.length:
            raise InputError(f"A text has {ids.shape[1]} tokens, but this model reads at most {self.length}.")
        if self.positions is None:
            return self.norm(self.look_up(ids, dtype))
        places = self.positions[: ids.shape[1]] if positions is None else F.embedding(positions, self.positions)
        return self.norm(self.look_up(ids, dtype) + places)


class Embedder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        image, text, prompts, width = config.image, config.text, config.prompts, config.shape("text").width

        def norm(modality: Modality, wanted: bool) -> nn.Module:
            return build_norm(config.tower(modality), config.shape(modality).width) if wanted else nn.Identity()

        learned = config.lead == "learned"
        self.image = PatchEmbedding(
            config.shape("image").width,
            image.size,
            image.patch,
            image.max_frames,
            class_tokens=image.lead_tokens * learned,
            norm=norm("image", image.embed_norm and not config.share_embed_norm),
        )
        self.text = WordEmbedding(
            width,
            text.vocab_size,
            text.max_length,
            marker_id=text.marker_id,
            marker_prompt=prompts.marker,
            class_tokens=text.lead_tokens * learned,
            norm=norm("text", text.embed_norm),
            rotary=bool(config.tower("text").rotary),
        )
        self.label_prompt = nn.Parameter(torch.zeros(prompts.classes, width)) if prompts.label else None
        self.target_prompt = nn.Parameter(torch.zeros(prompts.target_tokens, width)) if prompts.target_tokens else None

    def forward(self, segment: Segment, opens: bool) -> list[Segment]:
        """The segment with vectors [B, L, D] as its data. Class tokens and prompts go first if it `opens`."""
        config = self.config
        if segment.modality == "text" and config.text.causal and segment.attend == "full":
            segment = replace(segment, attend="causal")
        if segment.modality == "image" and config.image.connector and segment.attend == "full":
            segment = self._tile_by_tile(segment)
        if not isinstance(data := segment.data, Tensor):
            return [segment]
        # An image in a tower of its own is encoded as if it stood alone, wherever it stands.
        front = self._front(segment) if opens or config.tower_name(segment.modality) == "image" else []
        if segment.modality == "text":
            embedded = replace(segment, data=self.text(data, self.image.temporal.dtype, segment.positions))
        else:
            patches = self._image_norm(self.image(data, segment.positions))
            embedded = Segment(patches, segment.route, read=segment.read, tokens=segment.tokens, tiles=segment.tiles)
        return [*(Segment(rows.expand(embedded.batch, -1, -1), segment.route) for rows in front), embedded]

    def _tile_by_tile(self, image: Segment) -> Segment:
        """With a row for each tile or frame, since a connector's tower sees each by itself."""
        is_pixels = isinstance(image.data, Tensor)
        values = first_tensor(image.data)
        if is_pixels and (image.positions is None or values.dim() == 4):
            values = self.image.as_clips(values)
        times = torch.arange(values.shape[1], device=values.device).expand(values.shape[:2])
        values, times = values.flatten(0, 1), (times if image.positions is None else image.positions).flatten()
        if image.tiles is not None and not image.tiles.all():
            shown = to_device(image.tiles.flatten().nonzero()[:, 0], values.device)
            values, times = values.index_select(0, shown), times.index_select(0, shown)
        if is_pixels:
            return replace(image, data=values[:, None], positions=times[:, None])
        return replace(image, data=States(values), positions=None)

    def image_as_text(self, tiles: Tensor, image: Segment, batch: int) -> Segment:
        """A connector's tokens [tiles, n, D], each at its place among the tokens of its row."""
        if image.tiles is not None and not image.tiles.all():
            shown = to_device(image.tiles.flatten().nonzero()[:, 0], tiles.device)
            tiles = tiles.new_zeros(image.tiles.numel(), *tiles.shape[1:]).index_copy(0, shown, tiles)
        tiles = tiles.unflatten(0, (batch, tiles.shape[0] // batch if batch else 1))
        tokens, dtype = image.tokens, self.image.temporal.dtype
        if tokens is None and self.config.chat is None:
            return Segment(tiles.flatten(1, 2).to(dtype), image.route, "causal")
        if tokens is None:
            usual = torch.tensor(one_view_tokens(self.config, tiles.shape[1]))
            tokens = to_device(usual, tiles.device).expand(batch, -1)
        is_slot = tokens == SLOT
        order = (is_slot.cumsum(dim=1) - 1).clamp(min=0, max=tiles.shape[1] * tiles.shape[2] - 1)
        placed = tiles.flatten(1, 2).gather(1, order[:, :, None].expand(-1, -1, tiles.shape[3])).to(dtype)
        vectors = placed.where(is_slot[:, :, None], self.text.look_up(tokens.clamp(min=0), dtype))
        return Segment(vectors, image.route, "causal", None if image.tokens is None else tokens != PAD, read=image.read)

    def _image_norm(self, states: Tensor) -> Tensor:
        return self.text.norm(states) if self.config.share_embed_norm else states

    def _front(self, segment: Segment) -> list[Tensor]:
        rows = [self._class_tokens(segment.modality)]
        if segment.route.attributes.is_target:
            if self.label_prompt is not None and segment.classes is not None:
                rows.append(self.label_prompt[segment.classes, None])
            rows.append(self.target_prompt)
        return [each for each in rows if each is not None]

    def _class_tokens(self, modality: Modality) -> Tensor | None:
        text, device, dtype = self.config.text, self.text.words.device, self.image.temporal.dtype
        if self.config.lead == "marker":
            return self.text.norm(self.text.look_up(torch.full((1,), text.marker_id, device=device), dtype))
        if self.config.lead == "token":
            return self.text(torch.full((1, 1), text.lead_id, device=device), dtype)
        if modality == "text":
            return None if self.text.lead is None else self.text.norm(self.text.lead)
        return None if self.image.lead is None else self._image_norm(self.image.norm(self.image.lead))
