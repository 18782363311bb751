"""The one way from an image or a video to the pixels that the model reads."""

import dataclasses
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.inputs.augment import Augment, distort, random_region
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.images import DecodedImages, ImageInput, load_image, prepare_image
from uniperceiver.inputs.media_files import File, is_video
from uniperceiver.inputs.pages import Page
from uniperceiver.inputs.tiles import cut_tiles, own_resolution
from uniperceiver.inputs.transforms import (
    cut_squares,
    fit_image,
    normalize,
    resize_aliased,
    short_side,
    stretch,
    trim_strip,
)
from uniperceiver.inputs.video import DEFAULT_FPS, frame_indices, read_frames, scan_video
from uniperceiver.model import Clips, TaskCard
from uniperceiver.seeding import seeded
from uniperceiver.segments import Tiles


def load_views(source: ImageInput, format: ImageFormat, clips: Clips, crop: float) -> Tensor:
    """[views, T, 3, S, S], as evaluation and prediction see it. An image gives [1, 1, 3, S, S].

    A video file, or an array of frames [N, H, W, 3] taken to run at 30 a second, gives `clips.crops` views of each of
    its `clips.views * clips.interleave` runs, run by run. Frames are prepared as images are, unless the format has a
    `video_mean`: then they are prepared as the original's were, and `crop` does not apply.
    """
    if not _is_clip(source):
        return prepare_image(load_image(source), format, crop)[None, None]
    runs, frames = _sample(source, clips, None)
    as_original, format = bool(format.video_mean), _frame_format(format)
    prepared = {}
    for index, frame in frames:
        squares = _fit(frame, format, crop, clips.crops, as_original)
        prepared[index] = [normalize(square, format.mean, format.std) for square in squares]
    pixels = [prepared[index][place] for run in runs for place in range(clips.crops) for index in run]
    return torch.stack(pixels).unflatten(0, (-1, clips.frames))


def load_tiles(source: ImageInput, format: ImageFormat, card: TaskCard) -> Tiles:
    """One page as a chat model reads it for a task. A clip has one view of each frame, and a row for each run."""
    if _is_clip(source):
        return as_tiles(load_views(source, format, card.clips, card.crop))
    image = load_image(source)
    resolution = card.resolution if card.enlarge else min(card.resolution, own_resolution(image, format))
    if resolution <= format.size:
        return as_tiles(prepare_image(image, format, card.crop)[None, None])
    tiles = cut_tiles(image, format, resolution)
    # A reader thread that used PyTorch's threads would start a second team of them, which slows the model's by a third.
    pixels = torch.from_numpy(np.stack([normalize(each, format.mean, format.std) for each in tiles.values()]))
    return Tiles(pixels[None], torch.tensor([[(1, row, column, 0) for row, column in tiles]]))


def as_tiles(views: Tensor) -> Tiles:
    """[views, T, 3, S, S] as one picture in each row, whose frames are not cut up."""
    places = torch.tensor([(1, 0, 0, frame) for frame in range(views.shape[1])])
    return Tiles(views, places.repeat(len(views), 1, 1))


def join_tiles(parts: Sequence[Tiles], *, separate: bool) -> Tiles:
    """One after the other in each row: as `separate` pictures, or as the pages of one."""
    places = [each.places + torch.tensor([number * separate, 0, 0, 0]) for number, each in enumerate(parts)]
    return parts[0] if len(parts) == 1 else Tiles(torch.cat([each.values for each in parts], 1), torch.cat(places, 1))


def load_training_view(
    path: File | Page,
    format: ImageFormat,
    clips: Clips,
    crop: float,
    augment: Augment,
    decoded: DecodedImages | None = None,
) -> Tensor:
    """[T, 3, S, S]: one run of a video from a random time, with all frames augmented alike. An image gives T = 1.

    With no augmentation an image is exactly its evaluation view. With any, a large JPEG is decoded at reduced size.
    """
    if not _is_clip(path):
        needed = augment.source_side(format.size) if augment.min_scale < 1 else short_side(format.size, crop)
        image = (decoded.load if decoded else load_image)(path, None if augment == Augment() else needed)
        return _augmented(image, format, crop, augment, as_original=False)[None]
    (run,), frames = _sample(path, clips, random.random())
    as_original, format = bool(format.video_mean), _frame_format(format)
    draw, prepared = random.getrandbits(63), {}
    for index, frame in frames:
        with seeded(draw):  # timm's transforms take one picture, so each frame replays the same draws.
            prepared[index] = _augmented(frame, format, crop, augment, as_original)
    return torch.stack([prepared[index] for index in run])


def _is_clip(source: ImageInput) -> bool:
    return source.ndim == 4 if isinstance(source, np.ndarray | Tensor) else is_video(source)


def _sample(
    source: ImageInput, clips: Clips, position: float | None
) -> tuple[list[list[int]], Iterator[tuple[int, Image.Image]]]:
    """Runs of frame indices, and each frame that they use, decoded only when it is reached."""
    if isinstance(source, np.ndarray | Tensor):
        if not len(source):
            raise InputError(f"A clip of shape {list(source.shape)} has no frames.")
        runs = frame_indices(len(source), DEFAULT_FPS, clips, position)
        return runs, ((index, load_image(source[index])) for index in set().union(*runs))
    assert not isinstance(source, Image.Image | Page)
    video = scan_video(source)
    runs = frame_indices(len(video), video.fps, clips, position)
    return runs, read_frames(video, set().union(*runs))


def _frame_format(format: ImageFormat) -> ImageFormat:
    if not format.video_mean:
        return format
    return dataclasses.replace(format, mean=format.video_mean, std=format.video_std, resize="crop")


def _fit(image: Image.Image, format: ImageFormat, crop: float, count: int, as_original: bool) -> list[np.ndarray]:
    """`count` squares [S, S, 3] in 0..255."""
    if not as_original:
        return fit_image(image, format, crop, count)
    image = trim_strip(image)
    width, height = (side * format.size // min(image.size) for side in image.size)
    return cut_squares(resize_aliased(image, width, height), format, count)


def _augmented(image: Image.Image, format: ImageFormat, crop: float, augment: Augment, as_original: bool) -> Tensor:
    size = format.size
    if augment.min_scale == 1:
        (square,) = _fit(image, format, crop, 1, as_original)
    else:
        region = random_region(image, format, augment.min_scale)
        square = resize_aliased(region, size, size) if as_original else np.asarray(stretch(region, size, format))
    return distort(square, format, augment)
