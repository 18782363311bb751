"""The model: its description, the encoder and the similarity of what it encodes. It reads no file."""

from uniperceiver.lazy import lazy_names
from uniperceiver.model.cards import Clips, Decoding, Media, TaskCard
from uniperceiver.model.config import (
    BASE,
    ChatConfig,
    ExpertConfig,
    ImageConfig,
    ModelConfig,
    PromptConfig,
    TextConfig,
    TokenConfig,
    TowerConfig,
)
from uniperceiver.model.encoder import evaluating
from uniperceiver.model.network import Features, Network

__all__ = ["ExpertConfig", "ImageConfig", "ModelConfig", "TextConfig"]
__getattr__ = lazy_names(__name__, {"UniPerceiver": "uniperceiver.loading.model"})
