"""The model: its description, the encoder and the similarity of what it encodes. It reads no file."""

from uniperceiver.lazy import lazy_names
from uniperceiver.model.cards import Clips, Decoding, TaskCard
from uniperceiver.model.config import (
    ChatConfig,
    ExpertConfig,
    ImageConfig,
    ModelConfig,
    PromptConfig,
    TextConfig,
    TokenConfig,
    TowerConfig,
)
from uniperceiver.model.network import Features, Network

__all__ = [
    "ChatConfig",
    "Clips",
    "Decoding",
    "ExpertConfig",
    "Features",
    "ImageConfig",
    "ModelConfig",
    "PromptConfig",
    "TaskCard",
    "TextConfig",
    "TokenConfig",
    "TowerConfig",
    "Network",
]
__getattr__ = lazy_names(__name__, {"UniPerceiver": "uniperceiver.loading.model"})
