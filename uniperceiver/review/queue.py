"""Which picture to show next."""

from collections.abc import Iterable, Set
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

from uniperceiver.inputs.stills import load_still
from uniperceiver.review.suggester import Suggestion
from uniperceiver.seeding import derive_seed

_SIDE = 24
_NEAR = 0.97
"""The cosine of two sketches from which their pictures are near-copies."""


def sketch(file: Path) -> np.ndarray:
    """A unit vector of a picture's coarse shapes, which a smaller, brighter or recompressed copy keeps."""
    pixels = np.asarray(load_still(file, 8 * _SIDE).resize((_SIDE, _SIDE), Image.Resampling.BOX), dtype=np.float32)
    # The last value makes all blank pages alike.
    vector = np.append(pixels - pixels.mean(), np.float32(_SIDE))
    return vector / np.linalg.norm(vector)


class Queue:
    """The model reads the pictures in a shuffled order. Of those that it has read, the unfamiliar come first, then the
    unsure, and last the near-copies of any that a person has seen."""

    def __init__(self, names: Iterable[str]) -> None:
        self.shuffled = sorted(names, key=derive_seed)
        self.suggestions: dict[str, Suggestion] = {}
        self.sketches: dict[str, np.ndarray] = {}
        self._copies: dict[str, set[str]] = {}

    def add_sketch(self, name: str, own: np.ndarray) -> None:
        self._copies[name] = {other for other, theirs in self.sketches.items() if own @ theirs > _NEAR}
        for other in self._copies[name]:
            self._copies[other].add(name)
        self.sketches[name] = own

    def order(self, gone: Set[str], seen: Set[str]) -> list[str]:
        """All but those that are `gone`. Those that the model has yet to read follow, in its order."""

        def rank(name: str) -> tuple[bool, bool, float]:
            found, is_copy = self.suggestions[name], not seen.isdisjoint(self._copies.get(name, ()))
            return is_copy, found.familiar is not False, fmean(list(found.confidence.values()) or [0])

        waiting = [name for name in self.shuffled if name not in gone]
        ready = sorted((name for name in waiting if name in self.suggestions), key=rank)
        return ready + [name for name in waiting if name not in self.suggestions]
