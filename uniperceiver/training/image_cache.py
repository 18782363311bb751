"""Encoding each image once, on disk, while its tower is frozen."""

import hashlib
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.inputs.decoded import DecodedImages
from uniperceiver.inputs.images import ImageInput
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import captions
from uniperceiver.model.encoder import evaluating
from uniperceiver.progress import track
from uniperceiver.seeding import derive_seed
from uniperceiver.segments import EncodedImage, Segment, States
from uniperceiver.tasks import Task
from uniperceiver.tasks.task_data import TaskData
from uniperceiver.tasks.visuals import Visual, VisualLoader, concatenate
from uniperceiver.training.cache_files import fingerprint, write_entry
from uniperceiver.training.precision import autocast

_BATCH = 16
_CPU_PATCHES = 2048
"""In a batch. With more, a CPU spends its time fetching fresh memory."""
_NO_KEYS = (1, 0, 2, 0, 0, 0)

Content = Literal["pooled", "keys_values", "states"]
"""What an entry holds: the pooled feature, that and the keys and values, or the states where the frozen part ends."""

logger = logging.getLogger(__name__)


class _Entries:
    """Each file's entry and any pooled feature, in tensors that loader processes share as they do a `RecordTable`."""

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
    """Gives what the tower made of a file. Pooled features stay in memory, and the rest is read when it is needed."""

    def __init__(self, plain: VisualLoader, entries: _Entries, content: Content) -> None:
        super().__init__(plain.format, plain.card, plain.augment)
        self.entries, self.content = entries, content

    def training_view(self, file: Path, key: tuple[object, ...], decoded: DecodedImages | None = None) -> Visual:
        return self.views(file)

    def views(self, source: ImageInput) -> Visual:
        entry = self.entries.find(source) if isinstance(source, Path) else None
        if entry is None:
            super().views(source)  # It was unreadable, and this says why.
            raise InputError(f"{source} could not be read when the run began.")
        path, pooled = entry
        if self.content == "pooled":
            return EncodedImage(pooled, torch.empty(_NO_KEYS))
        with safe_open(path, "pt") as stored:
            tensor = stored.get_tensor(self.content)
        return States(tensor) if self.content == "states" else EncodedImage(pooled, tensor)


def can_cache_images(model: UniPerceiver) -> bool:
    config, layer = model.config, model.config.states_layer("image")
    if config.image.tower is None or config.prompts.input_length or layer == config.image.first_layer:
        return False
    return not any(model.get_parameter(name).requires_grad for name in _encoding_parameters(model))


def _encoding_parameters(model: UniPerceiver) -> Iterator[str]:
    """Those on which an entry depends."""
    config, layer = model.config, model.config.states_layer("image")
    borrows_from_text = config.lead != "learned" or config.share_embed_norm
    for name, role in model.roles.items():
        if role.place == "embeddings":
            needed = role.tower == "image" or (role.tower == "text" and borrows_from_text)
        elif role.place == "blocks":
            needed = role.tower == "image" and (layer is None or (role.layer or 0) < layer)
        elif role.place == "connector":
            needed = layer == config.text.first_layer
        else:
            needed = role.tower == "image" and layer is None and role.part != "projection"
        if needed:
            yield name


def _content(model: UniPerceiver, tasks: Iterable[Task]) -> Content:
    if model.config.states_layer("image") is not None:
        return "states"
    return "keys_values" if any(task.reads_image_with_text for task in tasks) else "pooled"


def cache_images(
    model: UniPerceiver, tasks: Sequence[TaskData], folder: Path, dtype: torch.dtype, ranks: comm.Group = None
) -> dict[str, VisualLoader]:
    """Encode the images of every task that shows them unchanged."""
    by_crop: dict[float, list[TaskData]] = {}
    cached_past_text = (model.config.states_layer("image") or 0) > model.config.text.first_layer
    for data in (data for data in tasks if data.task.card.media != "text"):
        options = data.task.options
        if data.task.reads_image_with_text and cached_past_text:
            logger.info("The text of %s reads the image below its experts, so the tower runs in every step.", data.name)
        elif data.task.visuals.is_fixed and not (options.mixup or options.cutmix or options.random_frame_offset):
            by_crop.setdefault(data.task.card.crop, []).append(data)
        else:
            logger.info("The task %s has clips or augmentation, so the frozen tower runs in every step.", data.name)
    cache: dict[str, VisualLoader] = {}
    for group in by_crop.values():
        plain, content = group[0].task.visuals, _content(model, (data.task for data in group))
        files = dict.fromkeys(
            each.file for data in group for each in chain(data.train, data.val, data.test) if each.file
        )
        place = folder / _fingerprint(model, plain, dtype, content)
        if ranks is not None:  # Each encodes its share, and then finds the rest on the disk.
            own = list(files)[comm.rank(ranks) :: comm.size(ranks)]
            _fill(model, plain, own, place, dtype, content)
            comm.barrier(ranks)
        entries = _Entries(place, _fill(model, plain, files, place, dtype, content))
        for data in group:
            cache[data.name] = CachedLoader(data.task.visuals, entries, _content(model, [data.task]))
    return cache


def _fingerprint(model: UniPerceiver, loader: VisualLoader, dtype: torch.dtype, content: Content) -> str:
    """Everything but the file on which an entry depends."""
    config = model.config
    layer = {"states": config.states_layer("image"), "keys_values": config.text.first_layer}.get(content)
    image = replace(config.image, feature_dropout=0.0), config.shape("image"), config.lead, config.text.lead_id
    settings = image, content, layer, loader.format, loader.card.crop
    return fingerprint(model, _encoding_parameters(model), settings, dtype)


def _fill(
    model: UniPerceiver,
    loader: VisualLoader,
    files: Iterable[Path],
    folder: Path,
    dtype: torch.dtype,
    content: Content,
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
    route = captions.image_route("")
    patches = (model.config.image.size // model.config.image.patch) ** 2
    size = min(max(_CPU_PATCHES // patches, 1), _BATCH) if model.device.type == "cpu" else _BATCH
    for start in track(range(0, len(missing), size), "Encoding batches of images"):
        some = missing[start : start + size]
        read = loader.views_of_all([file for file, _ in some])
        readable = [entry for entry, view in zip(some, read, strict=True) if not isinstance(view, InputError)]
        views = [view for view in read if not isinstance(view, InputError)]
        if not views:
            continue
        with evaluating(model), autocast(model.device, dtype):
            image = Segment(concatenate(views), route).to(model.device)
            encoded = model.encoder.encode_image(image, model.encoder.routing([route])).to("cpu")
        for row, (file, path) in enumerate(readable):
            if isinstance(encoded, States):
                tensors = {"pooled": torch.empty(1, 0), "states": encoded.states[[row]].float()}
            else:
                tensors = {"pooled": encoded.pooled[[row]].float()}
                if content == "keys_values":  # Half the size, and already exact where the tower ran in bf16.
                    tensors[content] = encoded.keys_values[[row]].to(torch.half if dtype == torch.float32 else dtype)
            write_entry(path, tensors)
            entries[file] = path, tensors["pooled"]
        if start == 0:
            _check_room(folder, path.stat().st_size * (len(missing) - len(readable)))
    return entries


def _check_room(folder: Path, needed: int) -> None:
    """Now, rather than hours later when the disk is full."""
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"The image cache in {folder} needs another {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free. Point "
            "UNIPERCEIVER_CACHE at another disk, or set DATALOADER.CACHE_IMAGES false."
        )
    if needed > 1e9:
        logger.info("The cache will take another %.1f GB.", needed / 1e9)
