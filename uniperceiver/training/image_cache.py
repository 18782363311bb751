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
from safetensors import safe_open
from torch import Tensor

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.inputs.images import DecodedImages, ImageInput
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import captions, evaluating
from uniperceiver.progress import ProgressBar, track
from uniperceiver.seeding import derive_seed
from uniperceiver.segments import EncodedImage, Segment, States, Tiles, first_tensor
from uniperceiver.tasks import Task, TaskData, concatenate
from uniperceiver.tasks.visuals import TileLoader, Visual, VisualLoader, one_view
from uniperceiver.training.cache_files import fingerprint, read_entry, write_entry
from uniperceiver.training.precision import autocast

_NO_KEYS = (0, 2, 0, 0, 0)

Content = Literal["pooled", "keys_values", "states"]
"""What an entry holds: the pooled feature, that and the keys and values, or the states where the frozen part ends."""

logger = logging.getLogger(__name__)


class CachedLoader(VisualLoader):
    """Gives what the tower made of a file. Its index is in tensors, which loader processes share."""

    def __init__(self, plain: VisualLoader, folder: Path, entries: dict[Path, Path], content: Content) -> None:
        super().__init__(plain.format, plain.card, plain.augment)
        self.plain, self.folder, self.content = plain, folder, content
        files = sorted(entries, key=derive_seed)
        self.keys = torch.tensor([derive_seed(file) for file in files], dtype=torch.int64)
        self.digests = torch.tensor([list(bytes.fromhex(entries[file].stem)) for file in files], dtype=torch.uint8)

    def join(self, pictures: Sequence[Visual]) -> Visual | None:
        return self.plain.join(pictures)

    def training_view(self, file: Path, key: tuple[object, ...], decoded: DecodedImages | None = None) -> Visual:
        pages = self.views(file)
        return one_view(pages, derive_seed(*key) % len(first_tensor(pages)))

    def views(self, source: ImageInput) -> Visual:
        row = int(torch.searchsorted(self.keys, key := derive_seed(source)))
        if row == len(self.keys) or self.keys[row] != key:
            self.plain.views(source)  # It was unreadable, and this says why.
            raise InputError(f"{source!s} could not be read when the run began.")
        with safe_open(self.folder / f"{bytes(self.digests[row].tolist()).hex()}.safetensors", "pt") as stored:
            if isinstance(self.plain, TileLoader):
                return Tiles(stored.get_tensor("values"), stored.get_tensor("places"))
            if self.content == "states":
                return States(stored.get_tensor("states"))
            pooled = stored.get_tensor("pooled")
            is_pooled = self.content == "pooled"
            return EncodedImage(
                pooled, torch.empty(len(pooled), *_NO_KEYS) if is_pooled else stored.get_tensor("keys_values")
            )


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
    by_view: dict[tuple[object, ...], list[TaskData]] = {}
    cached_past_text = (model.config.states_layer("image") or 0) > model.config.text.first_layer
    for data in (data for data in tasks if data.task.card.media != "text"):
        options = data.task.options
        if data.task.reads_image_with_text and cached_past_text:
            logger.info("The text of %s reads the image below its experts, so the tower runs in every step.", data.name)
        elif data.task.visuals.is_fixed and not (options.mixup or options.cutmix or options.random_frame_offset):
            by_view.setdefault(_view(data.task.visuals), []).append(data)
        else:
            logger.info("The task %s has clips or augmentation, so the frozen tower runs in every step.", data.name)
    cache: dict[str, VisualLoader] = {}
    for group in by_view.values():
        plain, content = group[0].task.visuals, _content(model, (data.task for data in group))
        records = (each for data in group for each in chain(data.train, data.val, data.test))
        files = dict.fromkeys(file for record in records for file in record.files)
        place = folder / _fingerprint(model, plain, dtype, content)
        if ranks is not None:  # Each encodes its share, and then finds the rest on the disk.
            own = list(files)[comm.rank(ranks) :: comm.size(ranks)]
            _fill(model, plain, own, place, dtype, content)
            comm.barrier(ranks)
        entries = _fill(model, plain, files, place, dtype, content)
        for data in group:
            cache[data.name] = CachedLoader(data.task.visuals, place, entries, _content(model, [data.task]))
    return cache


def _view(loader: VisualLoader) -> tuple[object, ...]:
    """What decides the pixels that a file gives."""
    card, is_tiled = loader.card, isinstance(loader, TileLoader)
    tiling = (card.resolution, card.enlarge) if is_tiled and card.resolution > loader.format.size else None
    return loader.format, card.crop, is_tiled, tiling


def _fingerprint(model: UniPerceiver, loader: VisualLoader, dtype: torch.dtype, content: Content) -> str:
    """Everything but the file on which an entry depends."""
    config = model.config
    layer = {"states": config.states_layer("image"), "keys_values": config.text.first_layer}.get(content)
    image = replace(config.image, feature_dropout=0.0), config.shape("image"), config.lead, config.text.lead_id
    settings = image, content, layer, _view(loader)
    return fingerprint(model, _encoding_parameters(model), settings, dtype)


def _fill(
    model: UniPerceiver,
    loader: VisualLoader,
    files: Iterable[Path],
    folder: Path,
    dtype: torch.dtype,
    content: Content,
) -> dict[Path, Path]:
    """The entry of each readable file. Those that are missing or damaged are made."""
    entries, missing = {}, []
    for file in track(files, "Checking the cache"):
        try:
            with file.open("rb") as stream:
                path = folder / f"{hashlib.file_digest(stream, 'sha256').hexdigest()[:32]}.safetensors"
        except OSError:
            continue  # Training and evaluation report it when they come to it.
        if read_entry(path) is None:
            missing.append((file, path))
        else:
            entries[file] = path
    logger.info(
        "Frozen image tower: %d images are in %s, and %d are to be encoded.", len(entries), folder, len(missing)
    )
    size = model.encoder.images_at_once
    with ProgressBar("Encoding images", len(missing)) as bar:
        for start in range(0, len(missing), size):
            some = dict(missing[start : start + size])
            read = dict(zip(some, loader.views_of_all(list(some)), strict=True))
            views = {file: each for file, each in read.items() if not isinstance(each, InputError)}
            with evaluating(model), autocast(model.device, dtype):
                encoded = _encode(model, list(views.values()), dtype, content) if views else []
            for file, tensors in zip(views, encoded, strict=True):
                write_entry(entries.setdefault(file, some[file]), tensors)
            if start == 0 and views:
                _check_room(folder, entries[file].stat().st_size * (len(missing) - len(some)))
            bar.update(len(some))
    return entries


def _encode(model: UniPerceiver, views: list[Visual], dtype: torch.dtype, content: Content) -> list[dict[str, Tensor]]:
    """The tensors of each file's entry."""
    whole = concatenate(views)
    if isinstance(whole, Tiles):
        states, places = model.encoder.encode_tiles(whole).to("cpu")
        counts = enumerate(first_tensor(each).shape[1] for each in views)
        return [{"values": states[[row], :count].float(), "places": places[[row], :count]} for row, count in counts]
    encoded = model.encoder.encode_image(Segment(whole, captions.image_route("")).to(model.device)).to("cpu")
    tensors = {"states" if isinstance(encoded, States) else "pooled": encoded[0].float()}
    if isinstance(encoded, EncodedImage) and content == "keys_values":
        # Half the size, and already exact where the tower ran in bf16.
        tensors[content] = encoded.keys_values.to(torch.half if dtype == torch.float32 else dtype)
    parts = [each.split([len(pages) for pages in views]) for each in tensors.values()]
    return [dict(zip(tensors, own, strict=True)) for own in zip(*parts, strict=True)]


def _check_room(folder: Path, needed: int) -> None:
    """Now, rather than hours later when the disk is full."""
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"The image cache in {folder} needs another {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free. Point "
            "UNIPERCEIVER_CACHE at another disk, or set DATALOADER.CACHE_IMAGES false."
        )
    if needed > 1e9:
        logger.info("The cache will take another %.1f GB.", needed / 1e9)
