"""The files of the image and text caches: a folder for each frozen tower, and in it an entry for each input."""

import hashlib
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.loading.model import UniPerceiver

FORMAT_VERSION = 2


def fingerprint(model: UniPerceiver, parameters: Iterable[str], settings: object, dtype: torch.dtype) -> str:
    """A folder's name, from everything but the input on which an entry depends."""
    digest = hashlib.blake2b(repr((FORMAT_VERSION, settings, dtype)).encode(), digest_size=12)
    for name in sorted(parameters):
        digest.update(model.get_parameter(name).detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def read_entry(path: Path) -> dict[str, Tensor] | None:
    """None for one that is missing or damaged, and must be made again."""
    try:
        with safe_open(path, "pt") as stored:
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
            return tensors if (stored.metadata() or {}).get("crc32") == _crc32(tensors) else None
    except (OSError, SafetensorError):
        return None


def _crc32(tensors: dict[str, Tensor]) -> str:
    return " ".join(str(zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data)) for name in sorted(tensors))


def write_entry(path: Path, tensors: dict[str, Tensor]) -> None:
    tensors = {name: each.contiguous() for name, each in tensors.items()}
    temporary = path.with_suffix(f".{os.getpid()}")  # Runs may share a cache.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(save(tensors, {"crc32": _crc32(tensors)}))
        temporary.replace(path)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise InputError(
            f"The cache in {path.parent} could not be written: {error.strerror}. Free some space, point "
            "UNIPERCEIVER_CACHE at another disk, lower MODEL.IMAGE.SIZE, or set DATALOADER.CACHE_IMAGES false."
        ) from error
