"""What a tower's source looks like before its weights are read."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import ImageConfig, TextConfig
from uniperceiver.moe.mlp import Activation

Weights = dict[str, Tensor]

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
class Source:
    name: str
    width: int
    depth: int
    heads: int
    read: Callable[[], Weights]
    """Fetches the weights, named within the tower: `embeddings.*`, `blocks.N.*`, `head.*` and perhaps `logit_scale`."""


@dataclass(frozen=True)
class ImageSource(Source):
    config: ImageConfig
    format: ImageFormat


@dataclass(frozen=True)
class TextSource(Source):
    config: TextConfig
    """It has no `tower` if the source gives only its word table."""
    tokenizer: TextTokenizer | None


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


def reason_of(error: Exception) -> str:
    """The first line of another library's message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
