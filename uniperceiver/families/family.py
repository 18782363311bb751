"""What a family of models provides, and the towers that it describes before their weights are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.families.weights import Names, Weights
from uniperceiver.hub import Repository
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import ImageConfig, ModelConfig, TaskCard, TextConfig, TowerConfig
from uniperceiver.moe.mlp import Activation
from uniperceiver.segments import Modality

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_new",
    "gelu_fast": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
}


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


@dataclass(frozen=True)
class Tower:
    name: str
    width: int
    depth: int
    heads: int
    read: Callable[[], Weights]
    """Fetches the weights, named within the tower: `embeddings.*`, `blocks.N.*`, `head.*` and perhaps `logit_scale`."""


@dataclass(frozen=True)
class ImageTower(Tower):
    config: ImageConfig
    format: ImageFormat


@dataclass(frozen=True)
class TextTower(Tower):
    config: TextConfig
    """It has no `tower` if the source gives only its word table."""
    tokenizer: TextTokenizer | None


@dataclass(frozen=True)
class Whole:
    """A model that runs by itself, and so can have adapters and be exported."""

    load: Callable[[Repository], Pretrained]
    names: Mapping[Modality, Names]
    model_class: str
    """Its class in transformers."""
    export_inputs: Callable[[Path, TaskCard, ImageFormat, TextTokenizer], list[str]]
    """Sets the processor in an exported folder to a task's inputs. Returns what callers still have to do."""


@dataclass(frozen=True)
class Family:
    """What a model type can be. `image` takes the side of its pictures, or None for the source's own."""

    image: Callable[[Repository, int | None], ImageTower] | None = None
    text: Callable[[Repository], TextTower] | None = None
    whole: Whole | None = None


def sizes(name: str, theirs: Any) -> tuple[str, int, int, int]:
    """The first fields of a `Tower`, from a transformers config."""
    return name, theirs.hidden_size, theirs.num_hidden_layers, theirs.num_attention_heads


def block_config(name: str, theirs: Any) -> TowerConfig:
    """From a transformers config with the usual names."""
    ratio = theirs.intermediate_size / theirs.hidden_size
    return TowerConfig(ratio, activation(name, theirs.hidden_act), theirs.layer_norm_eps)


def refuse(name: str, problems: dict[str, object]) -> None:
    """Raise for the first of `problems` whose value is true."""
    for reason, applies in problems.items():
        if applies:
            raise InputError(f"{name} cannot be a tower: {reason}. Choose another source.")


def activation(name: str, theirs: str) -> Activation:
    """Our name for what transformers calls `theirs`."""
    refuse(name, {f"its activation is {theirs}, not GELU, ReLU or SiLU": theirs not in _ACTIVATIONS})
    return _ACTIVATIONS[theirs]


def side_of(name: str, what: str, size: int | list[int] | tuple[int, ...]) -> int:
    """The side of a square that is given as one number or as two."""
    sides = [size] if isinstance(size, int) else list(size)
    refuse(name, {f"its {what} is {sides}, which is not square": len(set(sides)) != 1})
    return sides[0]
