"""The index file: a vector for each file or page in a folder, and the model that made them."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.files import NewerFormatError, check_version, checksum, read_json, restore
from uniperceiver.inputs.media_files import is_video
from uniperceiver.loading.storage import CONFIG, SETTINGS, TOKENIZER, Reference, relative
from uniperceiver.model import ModelConfig
from uniperceiver.segments import Route
from uniperceiver.tensor_files import read_tensors, write_tensors

FORMAT_VERSION = 2
DEFAULT_NAME = ".uniperceiver-index"
_WEIGHT_SUFFIXES = (".safetensors", ".onnx", ".data")
_TABLES = ("stamps", "digests", "pages", "vectors")

Stamp = tuple[int, int, int]
"""A file's size and its times of modification and of change. While they stay the same, it is not read again."""


class Entry(NamedTuple):
    stamp: Stamp
    digest: bytes
    """32 bytes that stand for the content, by which a renamed or copied file is recognised."""
    vectors: np.ndarray
    """[pages, F]"""


@dataclass(frozen=True)
class Place:
    """Where a folder was: in full, and as seen from the index, in case both move together."""

    path: str
    relative_path: str

    @classmethod
    def of(cls, folder: Path, index_file: Path) -> "Place":
        full = str(folder.resolve())
        return cls(full, relative(Path(full), index_file.resolve().parent) or full)

    def candidates(self, index_file: Path) -> list[Path]:
        places = (Path(self.path), index_file.resolve().parent / self.relative_path)
        return [place.resolve() for place in places if place.is_dir()]


@dataclass(frozen=True)
class Origin:
    folder: Place
    model: Place
    fingerprint: str
    task: str | None = None
    """The trained task that embeds everything, if one was asked for or had to be chosen."""
    source: str | None = None
    """An outside model's id and commit, from which its converted folder can be made again."""

    def has_files_of(self, folder: Path) -> bool:
        with suppress(InputError):  # A damaged config is not the one that it had.
            return any(fingerprint(folder, with_base_place=old) == self.fingerprint for old in (False, True))
        return False

    def is_model(self, folder: Path) -> bool:
        """For a result of `find_folder`. A commit on the hub is one model, whichever release has converted it."""
        source = Reference.of(folder)
        return bool(source and source.commit and source.name == self.source) or self.has_files_of(folder)


@dataclass(frozen=True)
class Index:
    origin: Origin
    names: list[str]
    """Paths within the folder, with forward slashes."""
    stamps: Tensor
    """[n, 3]"""
    digests: Tensor
    """[n, 32]"""
    pages: Tensor
    """[n]: how many vectors each file has."""
    vectors: Tensor
    """[all pages, F], of unit length."""

    @classmethod
    def of(cls, origin: Origin, entries: Mapping[str, Entry]) -> "Index":
        names = sorted(entries)
        rows = [entries[name] for name in names]
        stamps = torch.tensor([row.stamp for row in rows], dtype=torch.int64).reshape(-1, 3)
        digests = _tensor(b"".join(row.digest for row in rows)).reshape(-1, 32)
        pages = torch.tensor([len(row.vectors) for row in rows], dtype=torch.int64)
        vectors = torch.from_numpy(np.concatenate([row.vectors for row in rows])) if rows else torch.zeros(0, 0)
        return cls(origin, names, stamps, digests, pages, vectors)

    def entries(self) -> dict[str, Entry]:
        by_file = np.split(self.vectors.numpy(), self.pages.cumsum(0).tolist())[:-1]
        columns = zip(self.names, self.stamps.tolist(), self.digests.numpy(), by_file, strict=True)
        return {name: Entry(tuple(stamp), digest.tobytes(), vectors) for name, stamp, digest, vectors in columns}

    def write(self, file: Path) -> None:
        # Names are kept as bytes, because they need not be valid in any encoding.
        names = _tensor(b"".join(os.fsencode(name) + b"\0" for name in self.names))
        tensors = {"names": names, **{key: getattr(self, key) for key in _TABLES}}
        origin = json.dumps(dataclasses.asdict(self.origin))
        write_tensors(file, tensors, {"format_version": str(FORMAT_VERSION), "origin": origin})

    @classmethod
    def read(cls, file: Path) -> "Index":
        try:
            tensors, metadata = read_tensors(file)
            check_version(file, version := int(metadata["format_version"]), FORMAT_VERSION)
            origin = restore(Origin, json.loads(metadata["origin"]), "origin")
            names = [os.fsdecode(name) for name in tensors["names"].numpy().tobytes().split(b"\0")[:-1]]
            if version == 1:  # It holds only a TIFF's first page, so the next update must not recognise that file.
                tiffs = [row for row, name in enumerate(names) if name.lower().endswith((".tif", ".tiff"))]
                tensors["stamps"][tiffs] = tensors["digests"][tiffs] = 0
                tensors["pages"] = torch.ones(len(names), dtype=torch.int64)
            stamps, digests, pages, vectors = (tensors[key] for key in _TABLES)
            shapes, n = (stamps.shape, digests.shape, pages.shape, vectors.shape[:-1]), len(names)
            if shapes != ((n, 3), (n, 32), (n,), (int(pages.sum()),)) or (pages < 1).any():
                raise ValueError("Its tables differ in length.")
        except NewerFormatError:
            raise
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{file} is not a readable search index. Check the name or, if it is a damaged one, "
                "delete it and run `uniperceiver index` again."
            ) from error
        return cls(origin, names, stamps, digests, pages, vectors.float())


def fingerprint(model_folder: Path, *, with_base_place: bool = False) -> str:
    """Stands for the content of the files that decide a model's results. Its place, that of its base and its card make
    no difference. Indexes of earlier releases were made `with_base_place`."""
    parts = {
        file.name: checksum(file)
        for file in sorted(model_folder.iterdir())
        if not file.name.startswith(".") and file.is_file()
        if file.name in (CONFIG, SETTINGS, TOKENIZER) or file.suffix in _WEIGHT_SUFFIXES
    }
    if (
        CONFIG in parts
        and not with_base_place
        and isinstance((stored := read_json(model_folder / CONFIG)).get("base"), dict)
    ):
        parts[CONFIG] = json.dumps(stored | {"base": stored["base"].get("checksum")}, sort_keys=True)
    return hashlib.sha256(json.dumps(list(parts.items())).encode()).hexdigest()[:16]


def _tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def common_task(config: ModelConfig, names: Sequence[str]) -> tuple[str | None, set[str]]:
    """The task that must embed all these files, and those of them for which the model would have chosen another.

    Vectors that different experts made cannot be ranked against each other. So where pictures and clips have
    different experts, it is that of the commoner kind. Elsewhere no task is needed.
    """
    (for_images, *older), (for_clips, *_) = config.cards("retrieval", "image"), config.cards("retrieval", "video")
    routes = [Route.of(card.route_name, "image", reads=("image",)) for card in (for_images, for_clips)]
    if len({config.experts.route_key(route) for route in routes}) == 1:
        return for_images.name if older else None, set()  # Of several, earlier releases took the newest unasked.
    clips = set(filter(is_video, names))
    return (for_clips.name, set(names) - clips) if 2 * len(clips) > len(names) else (for_images.name, clips)
