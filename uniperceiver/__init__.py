"""One transformer with conditional experts that captions, retrieves, classifies and answers questions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from uniperceiver.errors import InputError

if TYPE_CHECKING:
    from uniperceiver.inference.folding import fold
    from uniperceiver.inference.predictor import Predictor
    from uniperceiver.inference.shipping import export_task
    from uniperceiver.model import UniPerceiver
    from uniperceiver.processing.processor import UniPerceiverProcessor

__all__ = ["InputError", "Predictor", "UniPerceiver", "UniPerceiverProcessor", "export_task", "fold"]
__version__ = "0.1.0"

# Imported on first use: PyTorch and transformers take seconds to load, and `--help` needs neither.
_LAZY = {
    "export_task": "uniperceiver.inference.shipping",
    "fold": "uniperceiver.inference.folding",
    "Predictor": "uniperceiver.inference.predictor",
    "UniPerceiver": "uniperceiver.model",
    "UniPerceiverProcessor": "uniperceiver.processing.processor",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'uniperceiver' has no attribute {name!r}")
