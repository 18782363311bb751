"""Training augmentation. Everything here draws from the ambient generators, which `seeding.seeded` sets."""

import functools
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.transforms import normalize

_RATIOS = (3 / 4, 4 / 3)
# timm passes over parts that it does not know, so a misspelt one would silently change the recipe.
_NUMBER = r"\d+(\.\d+)?"
_POLICY = re.compile(
    rf"rand(-((m|n|mmax)\d+|(mstd|p){_NUMBER}|inc[01]|t(weights|3aw?)))*"
    rf"|augmix(-((m|d)\d+|w[1-9]\d*|(mstd|a(?=[0.]*[1-9])){_NUMBER}|b[01]))*"
    rf"|(v0r?|originalr?|3a)(-mstd{_NUMBER})?"
)


@dataclass(frozen=True)
class Augment:
    """What is done to a training picture, in this order. The defaults do nothing."""

    min_scale: float = 1.0
    """Below 1, a random region with at least this share of the area replaces the evaluation crop."""
    flip: float = 0.0
    """The chance of mirroring left and right."""
    color_jitter: float = 0.0
    """Brightness, contrast and saturation are each scaled by up to this much either way."""
    auto_augment: str = ""
    """A timm policy, such as `rand-m9-mstd0.5-inc1`, `augmix-m3`, `original` or `3a`."""
    erase: float = 0.0
    """The chance of filling a random rectangle with noise."""

    def __post_init__(self) -> None:
        if self.auto_augment and not _POLICY.fullmatch(self.auto_augment):
            raise InputError(
                f"auto_augment is {self.auto_augment!r}, which is not a timm policy. "
                "Try rand-m9-mstd0.5-inc1, augmix-m3, original, v0 or 3a."
            )

    def source_side(self, size: int) -> int:
        """The short side that a picture needs for its smallest random region to still be `size` across."""
        return math.ceil(size / math.sqrt(self.min_scale * _RATIOS[0]))


def random_region(image: Image.Image, format: ImageFormat, min_scale: float) -> Image.Image:
    """A random part of the image, not yet resized: near square, or for a model that squashes near the image's shape."""
    from timm.data import RandomResizedCropAndInterpolation

    shape = image.width / image.height if format.resize == "squash" else 1.0
    ratios = [ratio * shape for ratio in _RATIOS]
    top, left, height, width = RandomResizedCropAndInterpolation.get_params(image, (min_scale, 1.0), ratios)
    return image.crop((left, top, left + max(1, width), top + max(1, height)))


def distort(square: np.ndarray, format: ImageFormat, augment: Augment) -> Tensor:
    """Mirror, recolour, normalise and erase: [S, S, 3] in 0..255 to [3, S, S]."""
    if augment.flip and random.random() < augment.flip:
        square = square[:, ::-1]
    if augment.color_jitter or augment.auto_augment:
        image = Image.fromarray(square if square.dtype == np.uint8 else square.round().astype(np.uint8))
        square = np.asarray(_recolouring(augment, format)(image))
    pixels = normalize(square, format.mean, format.std)
    if not augment.erase:
        return pixels
    from timm.data.random_erasing import RandomErasing

    return RandomErasing(augment.erase, mode="pixel", device="cpu")(pixels)


@functools.lru_cache(maxsize=64)
def _recolouring(augment: Augment, format: ImageFormat) -> Callable[[Image.Image], Image.Image]:
    from timm.data import create_transform
    from torchvision.transforms import ColorJitter, Compose

    _, policy, _ = create_transform(
        format.size,
        is_training=True,
        color_jitter=None,
        auto_augment=augment.auto_augment,
        interpolation=format.interpolation,
        mean=format.mean,
        separate=True,
    )
    return Compose([ColorJitter(*[augment.color_jitter] * 3), policy]) if augment.color_jitter else policy


def mix_pairs(
    pixels: Tensor,
    labels: Tensor,
    classes: int,
    mixup: float,
    cutmix: float,
    probability: float = 1.0,
    switch: float = 0.5,
) -> tuple[Tensor, Tensor]:
    """Mix samples 0 and 1 into each other, then 2 and 3, and so on; an odd last sample stays as it is.

    Takes `pixels` [B, T, 3, S, S] and `labels` [B], and returns new pixels and each class's share [B, classes].
    `mixup` and `cutmix` are Beta parameters, and 0 turns one off. Each pair has its own draw: it is mixed with
    `probability`, and where both kinds are on, by cutmix with probability `switch`.
    """
    mixed, shares = pixels.clone(), F.one_hot(labels, classes).float()
    height, width = pixels.shape[-2:]
    for first in range(0, len(pixels) - 1, 2):
        if not (mixup or cutmix) or random.random() >= probability:
            continue
        pair = slice(first, first + 2)
        if cutmix and (not mixup or random.random() < switch):
            side = math.sqrt(random.betavariate(cutmix, cutmix))
            rows, columns = _random_span(height, side), _random_span(width, side)
            mixed[pair, ..., rows, columns] = pixels[pair, ..., rows, columns].flip(0)
            # The border may have clipped the box, so the labels follow the area that really moved.
            taken = (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width)
        else:
            taken = random.betavariate(mixup, mixup)
            mixed[pair].lerp_(pixels[pair].flip(0), taken)
        shares[pair] = torch.lerp(shares[pair], shares[pair].flip(0), taken)
    return mixed, shares


def _random_span(length: int, share: float) -> slice:
    middle, half = random.randrange(length), int(length * share) // 2
    return slice(max(0, middle - half), min(length, middle + half))
