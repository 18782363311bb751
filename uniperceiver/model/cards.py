"""What a model remembers of each task, so that its folder alone is enough to predict."""

import math
from dataclasses import dataclass, field
from typing import Literal

from uniperceiver.errors import InputError

Media = Literal["image", "video", "text"]

_LIMITS = {
    "beams": (1, 1024),
    "length_penalty": (-100, 100),
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "temperature": (1e-20, math.inf),
    "top_k": (0, math.inf),
    "top_p": (1e-20, 1),
    "no_repeat_ngram": (0, math.inf),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True)
class Decoding:
    """How captions are generated. A finished beam's score is divided by its length to the power `length_penalty`."""

    beams: int = 1
    length_penalty: float = 1.0
    max_tokens: int = 20
    min_tokens: int = 0
    sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    """0 keeps every word."""
    top_p: float = 1.0
    no_repeat_ngram: int = 0
    """No run of this many tokens is written twice; 0 for no such rule."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens that were already written."""
    taught_tokens: int = 0
    """The longest reply of training. Up to that length, no repetition is taken for a loop."""

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            if not least <= (value := getattr(self, name)) <= most:
                allowed = f"be at least {least}" if most == math.inf else f"lie between {least} and {most}"
                raise InputError(f"{name} (--{name.replace('_', '-')}) is {value}, but must {allowed}.")
        if self.sample and self.beams > 1:
            raise InputError(f"Sampling follows one caption per image, so it cannot use {self.beams} beams.")
        if not self.sample and (self.temperature, self.top_k, self.top_p) != (1.0, 0, 1.0):
            raise InputError(
                "temperature, top_k and top_p apply to sampling only: turn sampling on, or leave them out."
            )


@dataclass(frozen=True)
class Clips:
    """How a video becomes views: `views` * `interleave` runs of frames, each cut into `crops` squares."""

    frames: int = 1
    stride: int = 0
    """The step between frames, counted at 30 frames a second. With 0 they are spread over the whole video."""
    views: int = 1
    """Runs that start at evenly spaced times."""
    interleave: int = 1
    """Sample this many times as densely, and deal the frames out to this many runs."""
    consecutive: bool = False
    """Deal them out as one stretch after another, rather than in turn."""
    crops: int = 1
    """1, or 3 along the long side."""


@dataclass(frozen=True)
class Calibration:
    """The log-odds that a value is right, as a weighted sum. By default they are the model's own."""

    terms: tuple[str, ...] = ("log-odds",)
    weights: tuple[float, ...] = (1.0,)


@dataclass(frozen=True)
class Familiarity:
    """What the pictures of one run were like, in the states of the frozen image tower."""

    layer: int | None
    """The one that those states enter. None for the tower's pooled output."""
    radius: float
    """A familiar picture lies this near to one of the `means`."""
    means: str = field(repr=False)
    """Those of groups of pictures, [groups, D], as little-endian float16 in base64."""


@dataclass(frozen=True)
class TaskCard:
    name: str
    kind: str
    """A key of `TASK_TYPES`, such as `caption`, or a user's own."""
    media: Media = "image"
    route: str = ""
    """The task whose experts it borrows under the `task` router. By default its own."""
    temperature: str = ""
    """The name of its learned logit scale. By default that of its kind."""
    labels: tuple[str, ...] = ()
    """Class names or answers."""
    label_texts: tuple[str, ...] = ()
    """The words that stand for each label, where they are not the label itself."""
    template: str = "{}"
    """The text around a class name, or around the sentences of a text classification."""
    class_prompts: bool = False
    """Whether the model's label and FC prompts belong to this task's classes."""
    fitted: bool = False
    """Whether the model has a linear classifier for its labels, which adds to their names' similarities."""
    logit_bias: float | None = None
    """For a model that was trained with a sigmoid: added to a label's logit, it gives the log-odds that it fits."""
    max_length: int = 32
    """Texts are cut to this many tokens."""
    crop: float = 1.0
    """The share of the short side that the evaluation crop keeps."""
    clips: Clips = Clips()
    decoding: Decoding = Decoding()
    prompt: str = ""
    """The instruction that follows the image, or the question."""
    prompt_ids: tuple[int, ...] = ()
    """Its tokens, so that the model can follow it without a tokenizer."""
    trained_on: tuple[str, ...] = ()
    """A digest of each whole data set that it was trained on, which says nothing of any one picture."""
    resolution: int = 0
    """The longest side of a picture before a chat model cuts it into tiles. Up to the tile's side, it is one view."""
    enlarge: bool = False
    """Whether a smaller picture is enlarged to that, rather than kept at its own size."""
    schema: str = ""
    """The JSON Schema of its fields."""
    calibration: Calibration = Calibration()
    has_known_values: bool = False
    """Whether its run kept values from training, to replace near misses with."""
    familiarity: tuple[Familiarity, ...] = ()
    """One for each run that taught it."""
    dtype: Literal["float32", "int8"] = "float32"
    """What it was trained with on a CPU, and runs in there unless told otherwise."""

    @property
    def route_name(self) -> str:
        return self.route or self.name

    @property
    def temperature_name(self) -> str:
        return self.temperature or self.kind
