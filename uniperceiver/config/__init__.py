"""The edge: YAML is merged, checked and frozen here, and only `run` and the commands read the result."""

from typing import TYPE_CHECKING

from uniperceiver.config.load import load_config
from uniperceiver.renamed import old_names

if TYPE_CHECKING:
    from uniperceiver.run.train import train

__all__ = ["load_config", "train"]
__getattr__ = old_names(__name__)
