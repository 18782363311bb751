"""The `encoded` vocabulary, in which every word is a one-word text that runs through the encoder."""

from collections.abc import Mapping

import torch
from torch import Tensor

from uniperceiver.model.encoder import Encoder, evaluating
from uniperceiver.model.weight_cache import WeightCache
from uniperceiver.progress import track
from uniperceiver.segments import Route, Segment

_CHUNK = 1024


def word_targets(ids: Tensor, end_id: int, task: str) -> Segment:
    """The target texts [word, end] for token ids [n]."""
    return Segment(torch.stack([ids, torch.full_like(ids, end_id)], dim=1), Route.of_words(task))


class Vocabularies:
    """Encoded vocabularies [V, F], kept until a weight changes, because encoding one takes minutes at base size."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._tables: WeightCache[str, Tensor] = WeightCache()

    def adopt(self, tables: Mapping[str, Tensor]) -> None:
        """Take `tables` as belonging to the weights as they are now."""
        self._tables.clear()
        if tables:
            self._tables.valid_for(self.encoder).update(tables)

    def current(self) -> dict[str, Tensor]:
        """The tables that are still valid."""
        return dict(self._tables.valid_for(self.encoder)) if self._tables else {}

    def get(self, task: str) -> Tensor:
        """The vocabulary as `task` sees it."""
        experts = self.encoder.config.experts
        key = f"task.{task}" if experts.router == "task" or experts.stages else "words"
        tables = self._tables.valid_for(self.encoder)
        tables[key] = (tables[key] if key in tables else self._encode(task)).to(self.encoder.anchor.device)
        return tables[key]

    def _encode(self, task: str) -> Tensor:
        text = self.encoder.config.text
        ids = torch.arange(text.vocab_size, device=self.encoder.anchor.device)
        with evaluating(self.encoder):
            routing = self.encoder.routing([Route.of_words(task)])
            chunks = track(ids.split(_CHUNK), "Encoding the vocabulary")
            return torch.cat([self.encoder([word_targets(chunk, text.end_id, task)], routing) for chunk in chunks])
