"""How a task gets at images and clips, and runs a model over their views."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from uniperceiver import comm
from uniperceiver.data import Record
from uniperceiver.errors import InputError
from uniperceiver.inputs.augment import Augment
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.images import DecodedImages, ImageInput
from uniperceiver.inputs.media_files import is_video
from uniperceiver.inputs.pages import Page, pages_of
from uniperceiver.inputs.views import as_tiles, join_tiles, load_tiles, load_training_view, load_views
from uniperceiver.model import TaskCard
from uniperceiver.moe.matmul import joined
from uniperceiver.seeding import derive_seed, reseed
from uniperceiver.segments import EncodedImage, States, Tiles, Visual, first_tensor

AnyVisual = TypeVar("AnyVisual", Tensor, EncodedImage, States, Tiles, Visual)

_MOST_THREADS = 8


class TooManyTiles(InputError):
    """A sound file, for which the model has no room."""


class VisualLoader:
    """Reads files as one task wants them, as views [n, T, 3, S, S]. Each page of a file is a view."""

    def __init__(self, format: ImageFormat, card: TaskCard, augment: Augment) -> None:
        self.format, self.card, self.augment = format, card, augment
        self.is_fixed = card.media == "image" and augment == Augment()
        """Whether training sees a file exactly as evaluation does."""

    @property
    def view(self) -> tuple[object, ...]:
        """What decides the pixels that a file gives."""
        return self.format, self.card.crop, self.card.clips

    def views(self, source: ImageInput) -> Visual:
        """All views that a prediction averages over."""
        pages = [load_views(page, self.format, self.card.clips, self.card.crop) for page in self._pages(source)]
        return pages[0] if len(pages) == 1 else torch.cat(pages)

    def training_view(self, file: Path, key: tuple[object, ...], decoded: DecodedImages | None = None) -> Visual:
        """One view, whose random choices depend on `key` alone. The caller restores the ambient generators."""
        pages = self._pages(file)
        frames = self._augmented(pages[derive_seed(*key) % len(pages)], key, decoded)
        # A still among clips is shown for the length of one, so that they share a batch.
        return frames.expand(self.card.clips.frames if self.card.media == "video" else -1, -1, -1, -1)[None]

    def _pages(self, source: ImageInput) -> list[ImageInput]:
        if len(pages := pages_of(source)) > 1 and self.card.kind == "caption":
            raise InputError(f"{pages[1]!s}: only a chat model such as SmolVLM describes several pages together.")
        return pages

    def _augmented(self, page: Any, key: tuple[object, ...], decoded: DecodedImages | None) -> Tensor:
        if not self.is_fixed:
            reseed(*key)
        return load_training_view(page, self.format, self.card.clips, self.card.crop, self.augment, decoded)

    def join(self, pictures: Sequence[Visual]) -> Visual | None:
        """The files of one record as one visual."""
        if len(pictures) > 1:
            raise InputError(f"It shows {len(pictures)} pictures, and only a chat model such as SmolVLM reads several.")
        return pictures[0] if pictures else None

    def for_training(
        self, record: Record, key: tuple[object, ...], decoded: DecodedImages | None = None
    ) -> Visual | None:
        return self.join([self.training_view(file, key, decoded) for file in record.files])

    def views_of_all(self, sources: Sequence[ImageInput]) -> list[Visual | InputError]:
        """The `views` of each source, or why it has none. Files are decoded side by side, so a GPU waits less."""

        def attempt(source: ImageInput) -> Visual | InputError:
            try:
                return self.views(source)
            except InputError as error:
                return error

        threads = min(len(sources), torch.get_num_threads(), _MOST_THREADS)
        if threads < 2 or not all(isinstance(source, str | os.PathLike | Page) for source in sources):
            return list(map(attempt, sources))  # One PIL image may be given twice, and loads itself when it is read.
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(attempt, sources))


class TileLoader(VisualLoader):
    """Reads files as a chat model does: all pages together, each cut into tiles. It has room for `most` of those."""

    def __init__(self, format: ImageFormat, card: TaskCard, augment: Augment, most: int) -> None:
        super().__init__(format, card, augment)
        self.most = most

    @property
    def view(self) -> tuple[object, ...]:
        return *super().view, self.card.resolution > self.format.size and (self.card.resolution, self.card.enlarge)

    def views(self, source: ImageInput) -> Tiles:
        return self._all_pages(source, lambda page: load_tiles(page, self.format, self.card))

    def training_view(self, file: Path, key: tuple[object, ...], decoded: DecodedImages | None = None) -> Visual:
        if self.augment == Augment() and not is_video(file):
            return self.views(file)
        return self._all_pages(file, lambda page: as_tiles(self._augmented(page, key, decoded)[None]))

    def join(self, pictures: Sequence[Visual]) -> Tiles:
        tiles = [each for each in pictures if isinstance(each, Tiles)]
        if not tiles:
            size = self.format.size
            return Tiles(torch.zeros(1, 1, 3, size, size), torch.zeros(1, 1, 4, dtype=torch.long))
        return tiles[0] if len(tiles) == 1 else join_tiles([middle_view(each) for each in tiles], separate=True)

    def _all_pages(self, source: ImageInput, load: Callable[[ImageInput], Tiles]) -> Tiles:
        pages: list[Tiles] = []
        for page in pages_of(source):
            pages.append(load(page))
            if sum(each.values.shape[1] for each in pages) > self.most:
                name = page if isinstance(page, str | os.PathLike | Page) else "The picture"
                raise TooManyTiles(
                    f"{name} brings the tiles to over {self.most}, which is all that this model has room for. Use a "
                    "lower resolution, or fewer pages."
                )
        return join_tiles(pages, separate=False)


def read_ahead(
    loader: VisualLoader, sources: Sequence[Any], size: int
) -> Iterator[tuple[Sequence[Any], list[Visual | InputError]]]:
    """The sources, `size` at a time, with their views. The next ones are decoded while the caller works."""
    chunks = [sources[start : start + size] for start in range(0, len(sources), size)]
    with ThreadPoolExecutor(1) as pool:
        read = loader.views_of_all(chunks[0]) if chunks else []
        for at, chunk in enumerate(chunks, start=1):
            coming = pool.submit(loader.views_of_all, chunks[at] if at < len(chunks) else [])
            yield chunk, read
            read = coming.result()


def concatenate(visuals: Sequence[Visual]) -> Visual:
    if isinstance(visuals[0], Tiles):
        return _stack_tiles([each for each in visuals if isinstance(each, Tiles)])
    pixels = [each for each in visuals if isinstance(each, Tensor)]
    return torch.cat(pixels) if pixels else type(visuals[0])(*map(joined, zip(*visuals, strict=True)))


def _stack_tiles(rows: Sequence[Tiles]) -> Tiles:
    """Rows with fewer tiles are filled up with blank ones."""
    longest = max(rows, key=lambda each: int((each.places[0, :, 0] > 0).sum()))
    whole = Tiles(*(each.new_zeros(sum(len(row.places) for row in rows), *each.shape[1:]) for each in longest))
    start = 0
    for values, places in rows:
        if places.any():
            whole.values[start : start + len(values), : values.shape[1]] = values
            whole.places[start : start + len(values), : values.shape[1]] = places
        start += len(values)
    return whole


def one_view(visual: AnyVisual, index: int) -> AnyVisual:
    if isinstance(visual, Tensor):
        return visual[index][None]
    return type(visual)(*(each[index][None] for each in visual))


def middle_view(visual: AnyVisual) -> AnyVisual:
    return one_view(visual, len(first_tensor(visual)) // 2)


def view_batches(visuals: Sequence[Visual], group: comm.Group = None) -> Iterator[tuple[Visual, list[int]]]:
    """The views in batches of equally many frames or tiles, and for each view the index of its visual.

    All ranks of `group` get equally many batches: one that has fewer repeats its last.
    """
    by_frames: dict[int, list[int]] = {}
    for index, visual in enumerate(visuals):
        frames = first_tensor(visual).shape[1] if isinstance(visual, Tensor | Tiles) else 1
        by_frames.setdefault(frames, []).append(index)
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
