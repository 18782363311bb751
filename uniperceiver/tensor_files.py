"""Reading and writing safetensors files, with errors that name the file."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.files import atomic_file


def read_tensors(path: Path, *, mapped: bool = False) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of a safetensors file, and its metadata.

    `mapped` tensors take no memory until they are read, but change with the file. Copy them before keeping them.
    """
    try:
        with safe_open(path, "pt", backend="mmap" if mapped else "pread") as stored:
            return {name: stored.get_tensor(name) for name in stored.keys()}, stored.metadata() or {}  # noqa: SIM118
    except FileNotFoundError as error:
        # safetensors says the same of a file that this user may not read.
        raise InputError(
            f"{path} {'cannot be read: check its permissions' if path.exists() else 'is missing'}."
        ) from error
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or cut off: {error}") from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_file(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # By the umask, where safetensors would let no other user read the file.
        try:
            save_file(plain, temporary, {"format": "pt", **(metadata or {})})
        except SafetensorError as error:  # How it reports a full disk.
            raise OSError(f"Could not write {path}: {error}") from error
        temporary.chmod(mode)
