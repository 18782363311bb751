"""The files of the image and text caches: a folder for each frozen tower, and in it an entry for each input."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.loading.model import UniPerceiver

FORMAT_VERSION = 1


def fingerprint(model: UniPerceiver, parameters: Iterable[str], settings: object, dtype: torch.dtype) -> str:
    """A folder's name, from everything but the input on which an entry depends."""
    digest = hashlib.blake2b(repr((FORMAT_VERSION, settings, dtype)).encode(), digest_size=12)
    for name in sorted(parameters):
        digest.update(model.get_parameter(name).detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def write_entry(path: Path, tensors: dict[str, Tensor]) -> None:
    temporary = path.with_suffix(f".{os.getpid()}")  # Runs may share a cache.
    try:
        temporary.write_bytes(save({name: each.contiguous() for name, each in tensors.items()}))
        temporary.replace(path)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise InputError(
            f"The cache in {path.parent} could not be written: {error.strerror}. Free some space, point "
            "UNIPERCEIVER_CACHE at another disk, lower MODEL.IMAGE.SIZE, or set DATALOADER.CACHE_IMAGES false."
        ) from error
