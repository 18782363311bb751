"""What a `Predictor` is given: images and clips to run in batches, lists of texts, and data to score."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from uniperceiver.data import Record, Source
from uniperceiver.errors import InputError, UnreadableInputs
from uniperceiver.inference.results import with_familiar
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.inputs.images import ImageInput
from uniperceiver.inputs.media_files import in_memory, is_file, is_video
from uniperceiver.inputs.pages import Page
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import Media
from uniperceiver.model.encoder import Encoder
from uniperceiver.segments import Tiles
from uniperceiver.store import DiskStore
from uniperceiver.tasks import Task
from uniperceiver.tasks.familiarity import is_familiar, known_pictures
from uniperceiver.tasks.replies import Replying, warn_of_cut
from uniperceiver.tasks.visuals import Visual, middle_view, read_ahead

Inputs = ImageInput | Iterable[ImageInput]
Result = TypeVar("Result")
Seen = dict[object, list[Visual | InputError]]

logger = logging.getLogger(__name__)


def listed(inputs: Inputs) -> list[ImageInput]:
    """An open file is replaced by its bytes, since it is read more than once."""
    is_one = is_file(inputs) or isinstance(inputs, Page | Image.Image | np.ndarray | Tensor)
    return [in_memory(each) if is_file(each) else each for each in ([inputs] if is_one else inputs)]  # type: ignore[misc, union-attr]


def listed_texts(texts: str | Sequence[str] | None) -> list[str]:
    return [texts] if isinstance(texts, str) else list(() if texts is None else texts)


def distinct(texts: Sequence[str], what: str) -> list[str]:
    names = list(dict.fromkeys(listed_texts(texts)))
    if not names:
        raise InputError(f"The list of {what} is empty.")
    return names


def in_batches(items: Sequence[Result], size: int) -> list[Sequence[Result]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class MediaInputs:
    """Images and clips on their way through a prediction. A file that cannot be read stops no other."""

    def __init__(self, inputs: Inputs, model: UniPerceiver | None = None, seen: Seen | None = None) -> None:
        """With a `model`, each result says whether its picture is `familiar` to the task.

        Several tasks that read the same inputs share `seen`, so that each file is decoded and encoded once.
        """
        self.sources, self._model, self._seen = listed(inputs), model, seen
        self.places: dict[Media, list[int]] = {}
        """Where the images, and the clips, are among the inputs. Each may go to another task."""
        for place, source in enumerate(self.sources):
            self.places.setdefault(_media(source), []).append(place)
        self._results: dict[int, Any] = {}
        self._familiar: dict[int, bool | None] = {}

    def read(
        self, media: Media, task: Task, batch_size: int, questions: Sequence[str] = ()
    ) -> Iterator[tuple[list[int], list[Visual]]]:
        """Decode and preprocess a batch at a time. Yields the places of the usable inputs, and their views."""
        model, is_chat = self._model, bool(task.replies_in_words and task.config.chat)
        is_known = model is not None and bool(known_pictures(model, task.card))
        is_kept = task.cache.frozen is not None and isinstance(task.cache.frozen.store, DiskStore)
        if is_chat and model is not None and isinstance(model.encoder, Encoder):
            batch_size = min(batch_size, model.encoder.images_at_once)  # Tiles are large, and replies join one by one.
        for some, reads in self._views(self.places[media], task, batch_size):
            views = {}
            for place, read in zip(some, reads, strict=True):
                if isinstance(task, Replying) and isinstance(read, Tiles):
                    read = _if_it_fits(task, read, self.conversation(place, task, questions))
                if isinstance(read, InputError):
                    self._results[place] = read
                else:
                    views[place] = read
            if is_chat or is_known or is_kept or self._seen is not None:
                views = dict(zip(views, task.through_tower(list(views.values())), strict=True))
            if model is not None and is_known:
                self._familiar |= {place: is_familiar(model, task.card, each) for place, each in views.items()}
            if views:
                yield list(views), list(views.values())

    def conversation(self, place: int, task: Task, questions: Sequence[str] = ()) -> Conversation:
        asked = Conversation.about(self.sources[place], questions[place] if questions else "")
        return asked.with_instruction(task.card.prompt)

    def _views(self, places: list[int], task: Task, size: int) -> Iterator[tuple[Sequence[int], list[Any]]]:
        sources = [self.sources[place] for place in places]
        if self._seen is None:
            reads = (read for _, read in read_ahead(task.visuals, sources, size))
            return zip(in_batches(places, size), reads, strict=True)
        if (key := (task.visuals.view, *places)) not in self._seen:
            self._seen[key] = task.visuals.views_of_all(sources)
        return iter([(places, self._seen[key])])

    def keep(self, places: Sequence[int], results: Iterable[Any]) -> None:
        for place, result in zip(places, results, strict=True):
            self._results[place] = with_familiar(result, self._familiar.get(place))

    def outcomes(self) -> list[Any]:
        """In the order of the inputs: a result, or why there is none."""
        return [self._results[place] for place in range(len(self.sources))]

    def results(self) -> list[Any]:
        warn_of_cut(ordered := self.outcomes())
        if any(isinstance(result, InputError) for result in ordered):
            raise UnreadableInputs(ordered)
        return ordered


def _if_it_fits(task: Replying, tiles: Tiles, asked: Conversation) -> Tiles | InputError:
    try:
        task.prefix(middle_view(tiles), [asked])
    except InputError as error:
        (source,) = asked.pictures
        return InputError(f"{source}: {error}") if isinstance(source, str | os.PathLike | Page) else error
    return tiles


def _media(source: ImageInput) -> Media:
    if is_file(source):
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
