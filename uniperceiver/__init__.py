"""One transformer with conditional experts that captions, retrieves, classifies and answers questions."""

from typing import TYPE_CHECKING

from uniperceiver.errors import InputError
from uniperceiver.lazy import lazy_names

if TYPE_CHECKING:
    from uniperceiver.inference.combining import combine
    from uniperceiver.inference.exporting import export_task
    from uniperceiver.inference.folding import fold
    from uniperceiver.inference.predictor import Predictor
    from uniperceiver.loading.model import UniPerceiver
    from uniperceiver.loading.processor import UniPerceiverProcessor

__all__ = ["InputError", "Predictor", "UniPerceiver", "UniPerceiverProcessor", "combine", "export_task", "fold"]
__version__ = "0.1.0"

# Imported on first use: PyTorch and transformers take seconds to load, and `--help` needs neither.
_LAZY = {
    "combine": "uniperceiver.inference.combining",
    "export_task": "uniperceiver.inference.exporting",
    "fold": "uniperceiver.inference.folding",
    "Predictor": "uniperceiver.inference.predictor",
    "UniPerceiver": "uniperceiver.loading.model",
    "UniPerceiverProcessor": "uniperceiver.loading.processor",
}
__getattr__ = lazy_names(__name__, _LAZY)
