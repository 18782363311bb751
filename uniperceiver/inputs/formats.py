"""The preprocessing settings that are stored with a model."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ImageFormat:
    size: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    resize: Literal["crop", "squash"] = "crop"
    """Fit the short side and crop the centre, or stretch the whole picture to a square."""
    interpolation: Literal["bicubic", "bilinear", "lanczos"] = "bicubic"
    crop: float = 1.0
    """The share of the short side that a task keeps unless it says otherwise."""
    crop_rounding: Literal["even", "down"] = "even"
    """Where a centre crop starts when the excess is odd: as in torchvision, or as in transformers."""
    video_mean: tuple[float, ...] = ()
    """With `video_std`, marks a model whose clips are prepared as the original's were: resized bilinearly with no
    antialiasing, and normalised by these. Left empty, frames are treated exactly as images are."""
    video_std: tuple[float, ...] = ()
    longest_edge: int = 0
    """Above 0, a picture's long side is first resized to this, as Idefics3's processor does."""


@dataclass(frozen=True)
class ChatFormat:
    """How a chat model spells a conversation."""

    template: str
    """The source's own chat template."""
    picture: str
    """A template for what stands in place of one image: from `rows` and `columns`, both 0 for one view, to text with a
    `tile` for each square."""
    image_token: str = "<image>"
    variables: tuple[tuple[str, ...], ...] = ()
    """Pairs of name and text that `template` may use, such as `bos_token`."""


@dataclass(frozen=True)
class TextFormat:
    end_id: int
    marker_id: int
    start_id: int | None = None
    """A token put before every whole text, as CLIP's tower expects."""
    pad_to: int = 0
    """Whole texts are filled to this length with `pad_id`, and the filling is attended to, as SigLIP expects."""
    pad_id: int = 0
    clean: Literal["none", "clip"] = "none"
    """`clip` repairs mojibake, unescapes HTML and collapses white space first."""
    chat: ChatFormat | None = None
