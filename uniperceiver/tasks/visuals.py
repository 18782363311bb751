"""How a task gets at images and clips, and runs a model over their views."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.inputs.augment import Augment
from uniperceiver.inputs.decoded import DecodedImages
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.images import ImageInput
from uniperceiver.inputs.views import load_training_view, load_views
from uniperceiver.model import TaskCard
from uniperceiver.seeding import reseed
from uniperceiver.segments import Visual, first_tensor

_MOST_THREADS = 8


class VisualLoader:
    """Reads files as one task wants them, as views [n, T, 3, S, S]."""

    def __init__(self, format: ImageFormat, card: TaskCard, augment: Augment) -> None:
        self.format, self.card, self.augment = format, card, augment
        self.is_fixed = card.media == "image" and augment == Augment()
        """Whether training sees a file exactly as evaluation does."""

    def training_view(self, file: Path, key: tuple[object, ...], decoded: DecodedImages | None = None) -> Visual:
        """One view, whose random choices depend on `key` alone. The caller restores the ambient generators."""
        if not self.is_fixed:
            reseed(*key)
        frames = load_training_view(file, self.format, self.card.clips, self.card.crop, self.augment, decoded)
        # A still among clips is shown for the length of one, so that they share a batch.
        return frames.expand(self.card.clips.frames if self.card.media == "video" else -1, -1, -1, -1)[None]

    def views(self, source: ImageInput) -> Visual:
        """All views that a prediction averages over."""
        return load_views(source, self.format, self.card.clips, self.card.crop)

    def views_of_all(self, sources: Sequence[ImageInput]) -> list[Visual | InputError]:
        """The `views` of each source, or why it has none. Files are decoded side by side, so a GPU waits less."""

        def attempt(source: ImageInput) -> Visual | InputError:
            try:
                return self.views(source)
            except InputError as error:
                return error

        threads = min(len(sources), torch.get_num_threads(), _MOST_THREADS)
        if threads < 2 or not all(isinstance(source, str | os.PathLike) for source in sources):
            return list(map(attempt, sources))  # One PIL image may be given twice, and loads itself when it is read.
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(attempt, sources))


def concatenate(visuals: Sequence[Visual]) -> Visual:
    pixels = [each for each in visuals if isinstance(each, Tensor)]
    return torch.cat(pixels) if pixels else type(visuals[0])(*map(torch.cat, zip(*visuals, strict=True)))


def middle_view(visual: Visual) -> Visual:
    return visual[len(visual) // 2][None] if isinstance(visual, Tensor) else visual


def view_batches(visuals: Sequence[Visual], group: comm.Group = None) -> Iterator[tuple[Visual, list[int]]]:
    """The views in batches of equal length, and for each view the index of its visual.

    All ranks of `group` get equally many batches: one that has fewer repeats its last.
    """
    by_frames: dict[int, list[int]] = {}
    for index, visual in enumerate(visuals):
        by_frames.setdefault(visual.shape[1] if isinstance(visual, Tensor) else 1, []).append(index)
    batches = list(by_frames.values())
    for members in batches + batches[-1:] * (comm.all_reduce_max([len(batches)], group)[0] - len(batches)):
        owners = [index for index in members for _ in first_tensor(visuals[index])]
        yield concatenate([visuals[index] for index in members]), owners


def over_views(
    visuals: Sequence[Visual], run: Callable[[Visual, list[int]], Tensor], group: comm.Group = None
) -> list[Tensor]:
    """For each visual, the rows [views, ...] that `run` gives for its views in `view_batches`."""
    results: dict[int, Tensor] = {}
    for views, owners in view_batches(visuals, group):
        counts = Counter(owners)
        results.update(zip(counts, run(views, owners).split(list(counts.values())), strict=True))
    return [results[index] for index in range(len(visuals))]
