"""Embeds the segments of a sequence and puts the lead and target prompts in front."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uniperceiver.layers.embeddings import PatchEmbedding, WordEmbedding
from uniperceiver.layers.layout import Run
from uniperceiver.model.config import ModelConfig
from uniperceiver.segments import EncodedImage, Modality, Segment


class Piece(NamedTuple):
    run: Run
    states: Tensor | EncodedImage
    """[B, L, D]"""
    read: Tensor | None = None
    is_lead: bool = False

    @property
    def _rows(self) -> Tensor:
        return self.states.pooled if isinstance(self.states, EncodedImage) else self.states

    @property
    def batch(self) -> int:
        return self._rows.shape[0]

    @property
    def device(self) -> torch.device:
        return self._rows.device

    def filled(self, given: Tensor | None, default: bool | int) -> Tensor:
        """[B, L]: `given`, or else `default` at each position."""
        return torch.full((self.batch, self.run.length), default, device=self.device) if given is None else given


class Embedder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        width, image, text, prompts = config.width, config.image, config.text, config.prompts

        def norm(modality: Modality, wanted: bool) -> nn.Module:
            return nn.LayerNorm(width, config.tower(modality).norm_eps) if wanted else nn.Identity()

        learned = config.lead == "learned"
        self.image = PatchEmbedding(
            width,
            image.size,
            image.patch,
            image.max_frames,
            lead=image.lead_tokens * learned,
            norm=norm("image", image.embed_norm and not config.share_embed_norm),
        )
        self.text = WordEmbedding(
            width,
            text.vocab_size,
            text.max_length,
            marker_id=text.marker_id,
            marker_prompt=prompts.marker,
            lead=text.lead_tokens * learned,
            norm=norm("text", text.embed_norm),
        )
        self.label_prompt = nn.Parameter(torch.zeros(prompts.classes, width)) if prompts.label else None
        self.target_prompt = nn.Parameter(torch.zeros(prompts.target_tokens, width)) if prompts.target_tokens else None

    def forward(self, segments: Sequence[Segment], opens: bool = True) -> list[Piece]:
        """`opens` is false for segments that continue a cached sequence, which has had its lead."""
        pieces = []
        for index, segment in enumerate(segments):
            route, data = segment.route, segment.data
            if isinstance(data, EncodedImage):
                pieces.append(Piece(Run(route, "full", data.keys_values.shape[-2]), data))
                continue
            # An image in a tower of its own is encoded as if it stood alone, wherever it stands.
            if (opens and index == 0) or self.config.tower_name(segment.modality) == "image":
                for rows in self._front(segment):
                    pieces.append(Piece(Run(route, "full", rows.shape[1]), rows, is_lead=True))
            if segment.modality == "image":
                states = self._image_norm(self.image(data, segment.positions))
                pieces.append(Piece(Run(route, "full", states.shape[1]), states, segment.read))
            else:
                attend = "causal" if self.config.text.causal and segment.attend == "full" else segment.attend
                run = Run(route, attend, data.shape[1], segment.real, segment.positions, segment.groups)
                pieces.append(Piece(run, self.text(data, segment.positions), segment.read))
        return pieces

    def _image_norm(self, states: Tensor) -> Tensor:
        return self.text.norm(states) if self.config.share_embed_norm else states

    def _front(self, segment: Segment) -> list[Tensor]:
        """The rows [B, n, D] that come before the first segment."""
        rows = [self._lead(segment.modality)]
        if segment.route.attributes.is_target:
            if self.label_prompt is not None and segment.classes is not None:
                rows.append(self.label_prompt[segment.classes, None])
            rows.append(self.target_prompt)
        return [each.expand(segment.batch, -1, -1) for each in rows if each is not None]

    def _lead(self, modality: Modality) -> Tensor | None:
        text, device = self.config.text, self.text.words.device
        if self.config.lead == "marker":
            return self.text.norm(self.text.look_up(torch.full((1,), text.marker_id, device=device)))
        if self.config.lead == "token":
            return self.text(torch.full((1, 1), text.lead_id, device=device))
        if modality == "text":
            return None if self.text.lead is None else self.text.norm(self.text.lead)
        return None if self.image.lead is None else self._image_norm(self.image.norm(self.image.lead))
