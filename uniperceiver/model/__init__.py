"""The model: its description, the encoder, generation and its folder on disk."""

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
from uniperceiver.model.uniperceiver import Features, UniPerceiver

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
    "UniPerceiver",
]
