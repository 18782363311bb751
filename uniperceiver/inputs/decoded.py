"""Decoded pictures, kept for the next epoch."""

from PIL import Image

from uniperceiver.inputs.images import load_image
from uniperceiver.inputs.media_files import File
from uniperceiver.inputs.pages import Page


class DecodedImages:
    """Keeps the first that fit in `budget` bytes. Every epoch is shuffled, so no others would be met more often."""

    def __init__(self, budget: int) -> None:
        self.room = budget
        self._kept: dict[tuple[object, ...], Image.Image] = {}

    def load(self, path: File | Page, at_least: int | None) -> Image.Image:
        """What `load_image` gives. The caller must leave it unchanged."""
        file = path.source if isinstance(path, Page) else path
        key = path, getattr(file, "extent", None), at_least  # A tar may hold one name twice.
        if key in self._kept:
            return self._kept[key]
        image = load_image(path, at_least)
        size = 4 * image.width * image.height + 1024  # Pillow pads RGB to four bytes, and the entry takes room too.
        if size <= self.room:
            self.room -= size
            self._kept[key] = image.copy()  # A copy holds none of the file's metadata.
        return image
