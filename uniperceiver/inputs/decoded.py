"""Decoded pictures, kept for the next epoch."""

import os

from PIL import Image

from uniperceiver.inputs.images import load_image


class DecodedImages:
    """Keeps the first that fit in `budget` bytes. Every epoch is shuffled, so no others would be met more often."""

    def __init__(self, budget: int) -> None:
        self.room = budget
        self._kept: dict[tuple[object, ...], Image.Image] = {}

    def load(self, path: str | os.PathLike[str], at_least: int | None) -> Image.Image:
        """What `load_image` gives. The caller must leave it unchanged."""
        key = os.fspath(path), getattr(path, "extent", None), at_least  # A tar may hold one name twice.
        if key in self._kept:
            return self._kept[key]
        image = load_image(path, at_least)
        size = 4 * image.width * image.height + 1024  # Pillow pads RGB to four bytes, and the entry takes room too.
        if size <= self.room:
            self.room -= size
            self._kept[key] = image.copy()  # A copy holds none of the file's metadata.
        return image
