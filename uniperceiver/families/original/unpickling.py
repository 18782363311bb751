"""Reading the original's pickles without running anything that they name."""

import io
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from uniperceiver.errors import InputError

# What the optimizer, the scheduler and the loss scaler leave beside the weights.
_TRAINING_STATE = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
    "argparse.Namespace",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
)


class _Skipped:
    """Takes the place of an object that we have no use for, so that its own code never runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load_checkpoint(path: Path) -> object:
    """A torch file, with `weights_only`. It is mapped into memory, so optimizer moments are never read."""
    if not path.is_file():
        raise InputError(f"The checkpoint {path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}.")
    try:
        with torch.serialization.safe_globals([(_Skipped, name) for name in _TRAINING_STATE]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read, or is cut off: {error}.") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} holds a {refused[1]}, which is not safe to load. If you trust the file, save its weights "
                'alone: torch.save({"model": weights}, path).'
            ) from error
        raise InputError(f"{path} is not a PyTorch checkpoint, or is damaged or cut off.") from error


def _storage_from_bytes(content: bytes) -> object:
    """A plainly pickled tensor nests a torch file, which PyTorch's own function would load with no restriction."""
    with warnings.catch_warnings(action="ignore"):
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Fresh wrappers, because a pickle can set attributes on whatever it is handed.
        match module, name:
            case "torch.storage", "_load_from_bytes":
                return lambda content: _storage_from_bytes(content)
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: torch._utils._rebuild_tensor(
                    storage, offset, size, stride
                )
            case "collections", "OrderedDict":
                return OrderedDict
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, which is not safe to load")


def load_tensor_pickle(content: bytes) -> object:
    """A plain pickle of containers, numbers, strings and tensors. Anything else raises."""
    return _TensorUnpickler(io.BytesIO(content)).load()
