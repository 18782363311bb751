"""What a `Predictor` is given: images and clips to run in batches, lists of texts, and data to score."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from uniperceiver.data.records import Record, Source
from uniperceiver.errors import InputError, UnreadableInputs
from uniperceiver.model import TaskCard
from uniperceiver.model.cards import Media
from uniperceiver.processing.images import ImageInput
from uniperceiver.processing.media_files import is_video
from uniperceiver.tasks import Task
from uniperceiver.tasks.visuals import Visual, VisualLoader

Inputs = ImageInput | Iterable[ImageInput]
Result = TypeVar("Result")
Run = Callable[[list[Visual], list[int]], list[Result]]
"""From a batch of views, and their places among the inputs, to a result for each."""

logger = logging.getLogger(__name__)


def listed(inputs: Inputs) -> list[ImageInput]:
    return [inputs] if isinstance(inputs, str | os.PathLike | Image.Image | np.ndarray | Tensor) else list(inputs)


def distinct(texts: Sequence[str], what: str) -> list[str]:
    names = list(dict.fromkeys([texts] if isinstance(texts, str) else texts))
    if not names:
        raise InputError(f"The list of {what} is empty.")
    return names


def in_batches(items: Sequence[Result], size: int) -> list[Sequence[Result]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def map_inputs(
    inputs: Inputs,
    card_for: Callable[[Media], TaskCard],
    start: Callable[[TaskCard], tuple[Run[Result], VisualLoader]],
    batch_size: int,
) -> list[Result]:
    """Images and clips each go to the task that suits them, which `start` prepares. A bad file stops no other."""
    sources = listed(inputs)
    by_card: dict[TaskCard, list[int]] = {}
    cards = {media: card_for(media) for media in {_media(source) for source in sources}}
    for place, source in enumerate(sources):
        by_card.setdefault(cards[_media(source)], []).append(place)
    results: dict[int, Any] = {}
    for card, places in by_card.items():
        run, loader = start(card)
        for some in in_batches(places, batch_size):
            visuals = {}
            for place in some:
                try:
                    visuals[place] = loader.views(sources[place])
                except InputError as error:
                    results[place] = error
            if visuals:
                results.update(zip(visuals, run(list(visuals.values()), list(visuals)), strict=True))
    ordered = [results[place] for place in range(len(sources))]
    if any(isinstance(result, InputError) for result in ordered):
        raise UnreadableInputs(ordered)
    return ordered


def _media(source: ImageInput) -> Media:
    if isinstance(source, str | os.PathLike):
        return "video" if is_video(source) else "image"
    return "video" if getattr(source, "ndim", 3) == 4 else "image"


def records_to_score(task_type: type[Task], data: str | os.PathLike[str] | Source) -> list[Record]:
    """Unless a split is named: `test`, else `val`, else everything."""
    source = data if isinstance(data, Source) else Source(Path(data))
    records = task_type.read(source)
    for split in ("test", "val") if source.split is None else ():
        if marked := [record for record in records if record.split == split]:
            logger.info("Scoring the %s split.", split)
            return marked
    return records
