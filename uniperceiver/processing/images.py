"""Decoding and preparing images."""

import math
import os

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from uniperceiver.processing.formats import ImageFormat

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor


def load_image(source: ImageInput) -> Image.Image:
    """An upright RGB image."""
    return ImageOps.exif_transpose(source if isinstance(source, Image.Image) else Image.open(source)).convert("RGB")


def prepare_image(image: Image.Image, format: ImageFormat, crop: float = 1.0) -> Tensor:
    """[3, S, S], as evaluation and prediction see it."""
    size, short = format.size, math.floor(format.size / crop + 1e-6)
    image = image.resize([side * short // min(image.size) for side in image.size], Image.Resampling.BICUBIC)
    left, top = (round((side - size) / 2) for side in image.size)
    pixels = torch.from_numpy(np.array(image.crop((left, top, left + size, top + size)))) / 255
    return ((pixels - torch.tensor(format.mean)) / torch.tensor(format.std)).permute(2, 0, 1)
