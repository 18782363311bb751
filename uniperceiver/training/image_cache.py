"""Encoding a run's images before its first step, so that loader processes read them from the store."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import torch

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.inputs.images import DecodedImages, ImageInput
from uniperceiver.progress import ProgressBar, track
from uniperceiver.seeding import derive_seed
from uniperceiver.segments import first_tensor
from uniperceiver.store import DiskStore
from uniperceiver.tasks import TaskData
from uniperceiver.tasks.frozen import Frozen, as_visual, digest
from uniperceiver.tasks.visuals import Visual, VisualLoader, one_view, read_ahead

logger = logging.getLogger(__name__)


class CachedLoader(VisualLoader):
    """Gives what the tower made of a file. Its index is in tensors, which loader processes share."""

    def __init__(self, plain: VisualLoader, store: DiskStore, entries: dict[Path, str], with_keys: bool) -> None:
        super().__init__(plain.format, plain.card, plain.augment)
        self.plain, self.store, self.with_keys = plain, store, with_keys
        files = sorted(entries, key=derive_seed)
        self.files = torch.tensor([derive_seed(file) for file in files], dtype=torch.int64)
        self.keys = torch.tensor([list(bytes.fromhex(entries[file])) for file in files], dtype=torch.uint8)

    def join(self, pictures: Sequence[Visual]) -> Visual | None:
        return self.plain.join(pictures)

    def training_view(self, file: Path, key: tuple[object, ...], decoded: DecodedImages | None = None) -> Visual:
        pages = self.views(file)
        return one_view(pages, derive_seed(*key) % len(first_tensor(pages)))

    def views(self, source: ImageInput) -> Visual:
        row = int(torch.searchsorted(self.files, file := derive_seed(source)))
        if row == len(self.files) or self.files[row] != file:
            self.plain.views(source)  # It was unreadable, and this says why.
            raise InputError(f"{source!s} could not be read when the run began.")
        if (entry := self.store.get(bytes(self.keys[row].tolist()).hex())) is None:
            raise OSError(f"The cache in {self.store.folder} has lost {source!s}. Add --resume to encode it again.")
        return as_visual({name: each for name, each in entry.items() if self.with_keys or name != "keys_values"})


def cache_images(frozen: Frozen, tasks: Sequence[TaskData], ranks: comm.Group = None) -> dict[str, VisualLoader]:
    """Encode the images of every task that shows them unchanged."""
    by_view: dict[tuple[object, ...], list[TaskData]] = {}
    config, store = frozen.model.config, frozen.store
    cached_past_text = (config.states_layer("image") or 0) > config.text.first_layer
    for data in (data for data in tasks if data.task.card.media != "text" and "tower" in frozen.parts):
        task, options = data.task, data.task.options
        if task.reads_image_with_text and cached_past_text:
            logger.info("The text of %s reads the image below its experts, so the tower runs in every step.", data.name)
        elif task.visuals.is_fixed and not (options.mixup or options.cutmix or options.random_frame_offset):
            by_view.setdefault((task.visuals.view, frozen.name("tower", task.card.route_name)), []).append(data)
        else:
            logger.info("The task %s has clips or augmentation, so the frozen tower runs in every step.", data.name)
    assert isinstance(store, DiskStore)
    cache: dict[str, VisualLoader] = {}
    for view, group in by_view.items():
        plain, with_keys = group[0].task.visuals, any(data.task.reads_image_with_text for data in group)
        records = (each for data in group for each in chain(data.train, data.val, data.test))
        files = dict.fromkeys(file for record in records for file in record.files)
        if ranks is not None:  # Each encodes its share, and then finds the rest on the disk.
            _fill(frozen, store, plain, list(files)[comm.rank(ranks) :: comm.size(ranks)], view, with_keys)
            comm.barrier(ranks)
        entries = _fill(frozen, store, plain, files, view, with_keys)
        for data in group:
            cache[data.name] = CachedLoader(data.task.visuals, store, entries, data.task.reads_image_with_text)
    return cache


def _fill(
    frozen: Frozen, store: DiskStore, loader: VisualLoader, files: Iterable[Path], view: object, with_keys: bool
) -> dict[Path, str]:
    """The key of each readable file. That follows from its pixels, so a note under its bytes spares decoding it."""
    keys, notes, task = {}, {}, loader.card.route_name
    for file in track(files, "Checking the cache"):
        try:
            with file.open("rb") as stream:
                name = digest((view, with_keys, hashlib.file_digest(stream, "sha256").hexdigest()))
        except OSError:
            continue  # Training and evaluation report it when they come to it.
        if (note := store.get(name)) and store.get(key := bytes(note["key"].tolist()).hex()):
            keys[file] = key
        else:
            notes[file] = name
    logger.info(
        "Frozen image tower: %d images are in %s, and %d are to be encoded.", len(keys), store.folder, len(notes)
    )
    with ProgressBar("Encoding images", len(notes)) as bar:
        for some, read in read_ahead(loader, list(notes), frozen.model.encoder.images_at_once):
            views = {file: each for file, each in zip(some, read, strict=True) if not isinstance(each, InputError)}
            frozen.visuals(list(views.values()), task, with_keys=with_keys, needed=True)
            for file, key in zip(views, frozen.keys(list(views.values()), task, with_keys=with_keys), strict=True):
                keys[file] = key
                store.put(notes[file], {"key": torch.tensor(list(bytes.fromhex(key)), dtype=torch.uint8)}, needed=True)
            if not bar.done and views:
                _check_room(store, store.path(key).stat().st_size * (len(notes) - len(some)))
            bar.update(len(some))
    return keys


def _check_room(store: DiskStore, needed: int) -> None:
    """Now, rather than hours later when the disk is full."""
    if needed > (free := store.free()):
        raise InputError(
            f"The image cache in {store.folder} needs another {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free. "
            "Point UNIPERCEIVER_CACHE at another disk, or set DATALOADER.CACHE_IMAGES false."
        )
    if needed > 1e9:
        logger.info("The cache will take another %.1f GB.", needed / 1e9)
    if needed > store.limit:
        logger.info("That is more than UNIPERCEIVER_CACHE_GB, so only a part will be kept for the next run.")
