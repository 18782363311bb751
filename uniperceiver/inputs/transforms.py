"""Resizing, cropping and normalising: from a decoded picture to the model's square."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.inputs.formats import ImageFormat

MAX_ASPECT = 32
"""Of a picture that is more times as long as it is wide, crops come from a middle stretch of this shape."""


def short_side(size: int, crop: float) -> int:
    """The length of which `size` is the share `crop`."""
    if not 0.1 <= crop <= 1:
        raise InputError(f"crop is {crop}, but is the share of the short side to keep: use 0.1 to 1.")
    return math.floor(size / crop + 1e-6)


def resampling(format: ImageFormat) -> Image.Resampling:
    return Image.Resampling[format.interpolation.upper()]


def fit_image(image: Image.Image, format: ImageFormat, crop: float, count: int = 1) -> list[np.ndarray]:
    """Resize an RGB image and cut `count` squares from it, each uint8 [S, S, 3]."""
    short = short_side(format.size, crop)
    if format.resize == "squash":
        image = stretch(to_longest_edge(image, format.longest_edge, format), short, format)
    else:
        image = trim_strip(image)
        width, height = (side * short // min(image.size) for side in image.size)
        if (width, height) != image.size:
            image = image.resize((width, height), resampling(format))
    return cut_squares(np.asarray(image), format, count)


def to_longest_edge(image: Image.Image, long: int, format: ImageFormat) -> Image.Image:
    """With its long side at `long`, and the other even, as Idefics3's processor has it. 0 leaves it as it is."""
    if not long:
        return image
    aspect, is_wide = image.width / image.height, image.width >= image.height
    short = int(long / aspect if is_wide else long * aspect)
    short = max(short + short % 2, 1)
    return image.resize((long, short) if is_wide else (short, long), resampling(format))


def stretch(image: Image.Image, side: int, format: ImageFormat) -> Image.Image:
    """The whole image as a square."""
    # Resizing takes one axis at a time, and could widen a thin strip before it shortens it.
    is_strip = max(image.size) > MAX_ASPECT * min(image.size)
    return image.resize((side, side), resampling(format), reducing_gap=3.0 if is_strip else None)


def trim_strip(image: Image.Image) -> Image.Image:
    """The middle of a very long image, all of which would not fit in memory once its short side is enlarged."""
    left, top = (max(0, side - MAX_ASPECT * min(image.size)) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top)) if left or top else image


def resize_aliased(image: Image.Image, width: int, height: int) -> np.ndarray:
    """Float [height, width, 3], bilinear with no antialiasing, which Pillow cannot do."""
    pixels = torch.from_numpy(np.array(image, dtype=np.float32)).permute(2, 0, 1)
    return F.interpolate(pixels[None], (height, width), mode="bilinear")[0].permute(1, 2, 0).numpy()


def cut_squares(pixels: np.ndarray, format: ImageFormat, count: int) -> list[np.ndarray]:
    """From [H, W, 3], the middle square, or three: the start, middle and end of the long side."""
    if count not in (1, 3):
        raise InputError(f"A frame is cut into 1 or 3 crops, not {count}.")
    size = format.size
    down, across = pixels.shape[0] - size, pixels.shape[1] - size
    top, left = (round(excess / 2) if format.crop_rounding == "even" else excess // 2 for excess in (down, across))
    # The original saw a lone square's offset rounded half to even, and the middle one of three rounded up.
    if count == 1:
        corners = [(top, left)]
    elif down > across:
        corners = [(y, left) for y in (0, math.ceil(down / 2), down)]
    else:
        corners = [(top, x) for x in (0, math.ceil(across / 2), across)]
    return [pixels[y : y + size, x : x + size] for y, x in corners]


def normalize(pixels: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """[S, S, 3] in 0..255 to float32 [3, S, S]. NumPy does this faster than torch at these sizes."""
    planes = np.array(pixels.transpose(2, 0, 1), dtype=np.float32, order="C")
    planes /= 255
    planes -= np.array(mean, dtype=np.float32)[:, None, None]
    planes /= np.array(std, dtype=np.float32)[:, None, None]
    return torch.from_numpy(planes)
