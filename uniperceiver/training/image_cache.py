"""Encoding each image once, on disk, while its tower is frozen."""

import hashlib
import logging
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from tqdm import tqdm

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.model import UniPerceiver, captions
from uniperceiver.model.encoder import evaluating
from uniperceiver.processing.decoded import DecodedImages
from uniperceiver.processing.images import ImageInput
from uniperceiver.seeding import derive_seed
from uniperceiver.segments import EncodedImage, Segment
from uniperceiver.tasks.task_data import TaskData
from uniperceiver.tasks.visuals import ImageCache, Visual, VisualLoader, concatenate
from uniperceiver.training.parameters import select
from uniperceiver.training.precision import autocast

FORMAT_VERSION = 1
_BATCH = 16
_NO_MEMORY = (1, 0, 2, 0, 0, 0)

logger = logging.getLogger(__name__)


class _Entries:
    """Each file's entry and pooled feature, in three tensors that loader processes share as they do a `RecordTable`."""

    def __init__(self, folder: Path, entries: dict[Path, tuple[Path, Tensor]]) -> None:
        self.folder = folder
        files = sorted(entries, key=derive_seed)
        self.keys = torch.tensor([derive_seed(file) for file in files], dtype=torch.int64)
        self.digests = torch.tensor([list(bytes.fromhex(entries[file][0].stem)) for file in files], dtype=torch.uint8)
        self.pooled = torch.cat([entries[file][1] for file in files]) if files else torch.empty(0)

    def find(self, file: Path) -> tuple[Path, Tensor] | None:
        key = derive_seed(file)
        row = int(torch.searchsorted(self.keys, key))
        if row == len(self.keys) or self.keys[row] != key:
            return None
        return self.folder / f"{bytes(self.digests[row].tolist()).hex()}.safetensors", self.pooled[[row]]


class CachedLoader(VisualLoader):
    """Gives what the tower made of a file. Pooled features stay in memory; keys and values are read when needed."""

    def __init__(self, plain: VisualLoader, entries: _Entries, with_memory: bool) -> None:
        super().__init__(plain.format, plain.card, plain.augment)
        self.entries, self.with_memory = entries, with_memory

    def training_view(self, file: Path, key: tuple[object, ...], decoded: DecodedImages | None = None) -> Visual:
        return self.views(file)

    def views(self, source: ImageInput) -> Visual:
        entry = self.entries.find(source) if isinstance(source, Path) else None
        if entry is None:
            super().views(source)  # It was unreadable, and this says why.
            raise InputError(f"{source} could not be read when the run began.")
        path, pooled = entry
        if not self.with_memory:
            return EncodedImage(pooled, torch.empty(_NO_MEMORY))
        with safe_open(path, "pt") as stored:
            return EncodedImage(pooled, stored.get_tensor("keys_values"))


def can_cache(model: UniPerceiver) -> bool:
    if model.config.image.tower is None or model.config.prompts.input_length:
        return False
    return not any(
        model.get_parameter(name).requires_grad
        for name in select(model.config, model.state_dict(), "image", "MODEL.FREEZE")
    )


def cache_images(
    model: UniPerceiver, tasks: Sequence[TaskData], folder: Path, dtype: torch.dtype, ranks: comm.Group = None
) -> ImageCache:
    """Encode the images of every task that shows them unchanged."""
    by_crop: dict[float, list[TaskData]] = {}
    for data in (data for data in tasks if data.task.card.media != "text"):
        options = data.task.options
        if data.task.visuals.is_fixed and not (options.mixup or options.cutmix or options.random_frame_offset):
            by_crop.setdefault(data.task.card.crop, []).append(data)
        else:
            logger.info("The task %s has clips or augmentation, so the frozen tower runs in every step.", data.name)
    cache = {}
    for group in by_crop.values():
        plain, with_memory = group[0].task.visuals, any(data.task.reads_image_with_text for data in group)
        files = dict.fromkeys(
            each.file for data in group for each in chain(data.train, data.val, data.test) if each.file
        )
        place = folder / _fingerprint(model, plain, dtype, with_memory)
        if ranks is not None:  # Each encodes its share, and then finds the rest on the disk.
            own = list(files)[comm.rank(ranks) :: comm.size(ranks)]
            _fill(model, plain, own, place, dtype, with_memory)
            comm.barrier(ranks)
        entries = _Entries(place, _fill(model, plain, files, place, dtype, with_memory))
        for data in group:
            cache[data.name] = CachedLoader(data.task.visuals, entries, data.task.reads_image_with_text)
    return cache


def _fingerprint(model: UniPerceiver, loader: VisualLoader, dtype: torch.dtype, with_memory: bool) -> str:
    """Everything but the file on which an entry depends."""
    config = model.config
    first_memory = config.text.first_layer if with_memory else None
    settings = replace(config.image, feature_dropout=0.0), config.heads, first_memory, loader.format, loader.card.crop
    digest = hashlib.blake2b(repr((FORMAT_VERSION, settings, dtype)).encode(), digest_size=12)
    for name in sorted(select(model.config, model.state_dict(), "image", "MODEL.FREEZE")):
        digest.update(model.get_parameter(name).detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def _fill(
    model: UniPerceiver,
    loader: VisualLoader,
    files: Iterable[Path],
    folder: Path,
    dtype: torch.dtype,
    with_memory: bool,
) -> dict[Path, tuple[Path, Tensor]]:
    folder.mkdir(parents=True, exist_ok=True)
    entries, missing = {}, []
    for file in files:
        try:
            with file.open("rb") as stream:
                path = folder / f"{hashlib.file_digest(stream, 'sha256').hexdigest()[:32]}.safetensors"
        except OSError:
            continue  # Training and evaluation report it when they come to it.
        try:
            with safe_open(path, "pt") as stored:
                entries[file] = path, stored.get_tensor("pooled").clone()
        except (OSError, SafetensorError):
            missing.append((file, path))
    logger.info(
        "Frozen image tower: %d images are in %s, and %d are to be encoded.", len(entries), folder, len(missing)
    )
    began, route = time.monotonic(), captions.image_route("")
    bar = tqdm(range(0, len(missing), _BATCH), "Encoding images", unit_scale=_BATCH, leave=False, disable=None)
    for start in bar:
        if bar.disable and start and start % (64 * _BATCH) == 0:
            logger.info("Encoded %d of %d.", start, len(missing))
        readable, views = [], []
        for file, path in missing[start : start + _BATCH]:
            try:
                views.append(loader.views(file))
                readable.append((file, path))
            except InputError:
                continue
        if not views:
            continue
        with evaluating(model), autocast(model.device, dtype):
            image = Segment(concatenate(views), route).to(model.device)
            encoded = model.encoder.encode_image(image, model.encoder.routing([route])).to("cpu")
        for row, (file, path) in enumerate(readable):
            tensors = {"pooled": encoded.pooled[[row]].float()}
            if with_memory:  # Half the size, and already exact where the tower ran in bf16.
                tensors["keys_values"] = (
                    encoded.keys_values[[row]].to(torch.float16 if dtype == torch.float32 else dtype).contiguous()
                )
            _write(path, tensors)
            entries[file] = path, tensors["pooled"]
    if missing:
        logger.info("Encoded them in %s.", tqdm.format_interval(time.monotonic() - began))
    return entries


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    temporary = path.with_suffix(f".{os.getpid()}")  # Runs may share a cache.
    try:
        temporary.write_bytes(save(tensors))
        temporary.replace(path)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise InputError(
            f"The image cache in {path.parent} could not be written: {error.strerror}. Free some space, point "
            "UNIPERCEIVER_CACHE at another disk, lower MODEL.IMAGE.SIZE, or set DATALOADER.CACHE_IMAGES false."
        ) from error
