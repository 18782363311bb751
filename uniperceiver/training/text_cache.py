"""Running each target text once through the frozen layers below the text tower's first experts."""

import hashlib
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import PromptConfig, evaluating
from uniperceiver.segments import Segment, States
from uniperceiver.training.cache_files import fingerprint, read_entry, write_entry
from uniperceiver.training.precision import autocast

_BATCH = 32
_SPARED_BYTES = 5e9
"""Of the disk. Texts that would cut into them are encoded each time."""


def can_cache_texts(model: UniPerceiver) -> bool:
    """Only on a CPU: a GPU computes the states in less time than it would take to read them."""
    config, layer = model.config, model.config.states_layer("text")
    stands_alone = config.lead == "learned" and not config.text.lead_tokens and config.prompts == PromptConfig()
    if model.device.type != "cpu" or config.text.tower is None or not stands_alone:
        return False
    if (layer or 0) <= max(config.text.first_layer, config.text.target_first_layer):
        return False
    return not any(model.get_parameter(name).requires_grad for name in _encoding_parameters(model))


def _encoding_parameters(model: UniPerceiver) -> Iterator[str]:
    layer = model.config.states_layer("text") or 0
    for name, role in model.roles.items():
        is_below = role.place == "embeddings" or (role.place == "blocks" and (role.layer or 0) < layer)
        if role.tower == "text" and is_below:
            yield name


class TextCache:
    """A text is encoded when it first comes up, since a short run draws only some of each image's captions."""

    def __init__(self, model: UniPerceiver, folder: Path, dtype: torch.dtype) -> None:
        config, self.model, self.dtype = model.config, model, dtype
        settings = replace(config.text, feature_dropout=0.0), config.shape("text"), config.states_layer("text")
        self.folder = folder / fingerprint(model, _encoding_parameters(model), settings, dtype)
        self.folder.mkdir(parents=True, exist_ok=True)

    def __call__(self, texts: Segment) -> Segment:
        """Token ids [B, L], padded on the right, to `States` [B, L, D]."""
        if not len(texts):
            return texts
        assert isinstance(texts.data, Tensor)
        real = torch.ones_like(texts.data, dtype=torch.bool) if texts.real is None else texts.real
        paths = [self._path(ids[mask]) for ids, mask in zip(texts.data, real, strict=True)]
        states, missing = torch.zeros(*real.shape, self.model.config.shape("text").width), []
        for row, path in enumerate(paths):
            if (entry := read_entry(path)) is None:
                missing.append(row)
            else:
                states[row, real[row]] = entry["states"]
        for rows in torch.tensor(missing).split(_BATCH) if missing else ():
            with evaluating(self.model), autocast(self.model.device, self.dtype):
                states[rows] = self.model.encoder.encode_text(texts[rows]).states.float() * real[rows, :, None]
            for row in rows.tolist() if shutil.disk_usage(self.folder).free > _SPARED_BYTES else ():
                write_entry(paths[row], {"states": states[row, real[row]]})
        return replace(texts, data=States(states), real=None if real.all() else real)

    def _path(self, ids: Tensor) -> Path:
        return self.folder / f"{hashlib.sha256(ids.numpy().tobytes()).hexdigest()[:32]}.safetensors"
