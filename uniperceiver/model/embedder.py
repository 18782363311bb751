"""From the ids and pixels of segments to their vectors."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from uniperceiver.layers.embeddings import PatchEmbedding, WordEmbedding
from uniperceiver.model.assembly import build_norm
from uniperceiver.model.config import ChatConfig, ModelConfig
from uniperceiver.segments import Modality, Route, Segment, to_device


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
        data, config = segment.data, self.config
        if segment.modality == "text" and config.text.causal and segment.attend == "full":
            segment = replace(segment, attend="causal")
        if not isinstance(data, Tensor):
            return [segment]
        # An image in a tower of its own is encoded as if it stood alone, wherever it stands.
        front = self._front(segment) if opens or config.tower_name(segment.modality) == "image" else []
        if segment.modality == "text":
            embedded = replace(segment, data=self.text(data, segment.positions))
        else:
            patches = self._image_norm(self.image(data, segment.positions))
            if config.image.connector:  # Its tower sees each frame by itself.
                patches = patches.reshape(-1, len(self.image.spatial), patches.shape[2])
            embedded = Segment(patches, segment.route, read=segment.read)
        return [*(Segment(rows.expand(embedded.batch, -1, -1), segment.route) for rows in front), embedded]

    def image_as_text(self, tokens: Tensor, route: Route) -> Segment:
        """A connector's tokens [B, T, n, D], with the words that the chat template puts around each frame."""
        chat, (batch, frames) = self.config.chat or ChatConfig(), tokens.shape[:2]

        def words(ids: tuple[int, ...], sizes: tuple[int, ...]) -> list[Tensor]:
            vectors = self.text.look_up(to_device(torch.tensor(ids, dtype=torch.long), tokens.device))
            return [vectors.expand(*sizes, -1, -1)] if ids else []

        parts = [*words(chat.before_image, (batch, frames)), tokens, *words(chat.after_image, (batch, frames))]
        sequence = torch.cat([*words(chat.opening, (batch,)), torch.cat(parts, dim=2).flatten(1, 2)], dim=1)
        return Segment(sequence.to(self.text.words.dtype), route, "causal")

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
        text, device = self.config.text, self.text.words.device
        if self.config.lead == "marker":
            return self.text.norm(self.text.look_up(torch.full((1,), text.marker_id, device=device)))
        if self.config.lead == "token":
            return self.text(torch.full((1, 1), text.lead_id, device=device))
        if modality == "text":
            return None if self.text.lead is None else self.text.norm(self.text.lead)
        return None if self.image.lead is None else self._image_norm(self.image.norm(self.image.lead))
