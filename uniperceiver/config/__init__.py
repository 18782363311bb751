"""The edge: YAML is merged, checked and frozen here, and only typed objects go further."""

from uniperceiver.config.load import load_config
from uniperceiver.config.run import train

__all__ = ["load_config", "train"]
