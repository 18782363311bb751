"""What every source of weights hands over."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import ModelConfig


@dataclass(frozen=True)
class Pretrained:
    """A starting point. `UniPerceiver(config, weights)` builds it, and initialises whatever `weights` lacks."""

    config: ModelConfig = ModelConfig()
    weights: dict[str, Tensor] = field(default_factory=dict)
    image_format: ImageFormat = ImageFormat()
    tokenizer: TextTokenizer | None = None
    """None if the source has no text side."""
    vocabularies: dict[str, Tensor] = field(default_factory=dict)
    """Encoded with exactly these weights."""
    folder: Path | None = None
    """The model folder that it was read from, if any."""
