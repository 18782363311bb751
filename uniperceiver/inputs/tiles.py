"""Cutting a picture into the squares that a chat model reads, by the rules of Idefics3's processor. S is their side."""

import math

import numpy as np
from PIL import Image

from uniperceiver.errors import InputError
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.transforms import resampling, to_longest_edge

MAX_RESOLUTION = 4096
"""transformers has the same limit."""
_MOST_ACROSS = 8
SLACK = 1.125
"""A picture up to this much longer than a whole number of tiles is shrunk, rather than given another row of them."""


def most_detail(format: ImageFormat) -> int:
    """The resolution that the source's processor uses by default."""
    return format.longest_edge or 4 * format.size


def check_resolution(resolution: int, format: ImageFormat, name: str) -> None:
    most = min(max(_MOST_ACROSS * format.size, format.longest_edge), MAX_RESOLUTION)
    if not format.size <= resolution <= most:
        raise InputError(f"{name} is {resolution}, but must lie between {format.size}, which is one view, and {most}.")


def tiles_across(image: Image.Image, format: ImageFormat, zoom: float = 1.0) -> int:
    """How many tiles along its long side keep a picture's own detail. One that needs several gets `zoom` times it."""
    across = max(image.size) / (SLACK * format.size)
    return math.ceil(across * zoom if across > 1 else across)


def own_resolution(image: Image.Image, format: ImageFormat) -> int:
    """The longest side at which a picture keeps its detail, and no tile is spent on enlarging it."""
    return min(max(image.size), tiles_across(image, format) * format.size)


def stretch_to_grid(image: Image.Image, format: ImageFormat, resolution: int) -> Image.Image:
    """The picture with its long side at `resolution`, and then stretched so that both sides are multiples of S."""
    image, side = to_longest_edge(image, resolution, format), format.size
    aspect, long = image.width / image.height, math.ceil(max(image.size) / side) * side
    is_wide = image.width >= image.height
    short = max(math.ceil(int(long / aspect if is_wide else long * aspect) / side), 1) * side
    return image.resize((long, short) if is_wide else (short, long), resampling(format))


def cut_tiles(image: Image.Image, format: ImageFormat, resolution: int) -> dict[tuple[int, int], np.ndarray]:
    """uint8 [S, S, 3] by row and column, counted from 1. Last comes an overview of the whole, at (0, 0)."""
    image, side = stretch_to_grid(image, format, resolution), format.size
    pixels = np.asarray(image)
    tiles = {
        (top // side + 1, left // side + 1): pixels[top : top + side, left : left + side]
        for top in range(0, image.height, side)
        for left in range(0, image.width, side)
    }
    return tiles | {(0, 0): np.asarray(image.resize((side, side), resampling(format)))}
