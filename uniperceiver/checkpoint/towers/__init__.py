"""Pretrained vision and text transformers as the towers of one model."""

from uniperceiver.checkpoint.towers.loading import from_towers, load_towers

__all__ = ["from_towers", "load_towers"]
