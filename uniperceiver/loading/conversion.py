"""Models and adapters of other libraries, converted once into model folders in the hub's cache of assets."""

import dataclasses
import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.families import repository as repositories
from uniperceiver.families.repository import Repository
from uniperceiver.families.table import whole_model
from uniperceiver.files import atomic_folder, checksum, read_json, write_json
from uniperceiver.loading.folder import SOURCE, WEIGHTS, Reference, write_config, write_processor
from uniperceiver.model import Network
from uniperceiver.tensor_files import write_tensors

CONVERSION = 3
"""Raise it when a conversion changes, so that cached folders are made again."""

logger = logging.getLogger(__name__)


def converted_model(repository: Repository) -> Path:
    """The model folder for a whole model that transformers saved."""
    family = whole_model(repository)

    def write(folder: Path) -> list[Path]:
        start = family.load(repository)
        assert start.tokenizer is not None
        weights = Network(start.config, start.weights).state_dict()
        write_tensors(folder / WEIGHTS, {name: _narrowest(value) for name, value in weights.items()})
        write_config(folder, start.config)
        write_processor(folder, start.image_format, start.tokenizer)
        return repository.weight_files()

    return cached(repository, write)


def cached(repository: Repository, write: Callable[[Path], list[Path]], depends_on: str = "") -> Path:
    """The intact folder for a repository. If there is none, `write` fills one and returns the weight files it read."""
    label = repository.folder.name if repository.is_local else repository.name.replace("/", "--")
    folder = _cache() / label / "default" / f"{_stamp(repository, depends_on)}-{CONVERSION}"
    if _is_intact(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / ".lock"):  # Several ranks may arrive at once.
            if not _is_intact(folder):
                _convert(repository, write, folder)
    except OSError as error:
        raise InputError(
            f"{repository.name} has to be converted into {folder.parent}, which cannot be written "
            f"({error.strerror or error}). Set HF_ASSETS_CACHE to a folder that can."
        ) from error
    return folder


def known_folders(weights_checksum: str) -> Iterator[Path]:
    """The local folders with these weights that have been converted on this machine."""
    for path in _cache().glob(f"*/*/*/{SOURCE}"):
        with suppress(InputError, OSError):
            if (source := Reference.of(path.parent)) and source.checksum == weights_checksum and not source.commit:
                yield Path(source.id)


def _cache() -> Path:
    return Path(constants.HF_ASSETS_CACHE).expanduser().resolve() / "uniperceiver"


def _stamp(repository: Repository, depends_on: str) -> str:
    """Changes with the commit, or with any file of a local folder that a conversion reads."""
    patterns = (*repositories.SETTINGS, "*.safetensors", "*.bin") if repository.is_local else ()
    files = sorted(path for pattern in patterns for path in repository.folder.glob(pattern) if path.is_file())
    facts = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.blake2b(repr((repository.revision, facts, depends_on)).encode(), digest_size=20).hexdigest()


def _convert(repository: Repository, write: Callable[[Path], list[Path]], folder: Path) -> None:
    why = "Its cached copy is damaged." if folder.exists() else "This is done once."
    logger.info("Converting %s. %s", repository.name, why)
    # Under the lock, any unfinished folder is that of a conversion that was killed.
    for stale in (folder, *folder.parent.glob(".*.partial"), *folder.parent.glob("tmp*")):
        shutil.rmtree(stale, ignore_errors=True)
    with atomic_folder(folder) as temporary:
        source = Reference(repository.name, repository.revision, "-".join(map(checksum, write(temporary))))
        files = {path.name: checksum(path) for path in temporary.iterdir()}
        write_json(temporary / SOURCE, {"format_version": 1, "source": dataclasses.asdict(source), "files": files})


def _is_intact(folder: Path) -> bool:
    try:
        files = read_json(folder / SOURCE)["files"]
        return all(_checksum(folder / name, (folder / name).stat().st_ctime_ns) == files[name] for name in files)
    except (InputError, OSError, KeyError):
        return False


@lru_cache(maxsize=64)
def _checksum(path: Path, changed: int) -> str:
    """A process looks its model up several times, and reads a file again only if it has `changed`."""
    return checksum(path)


def _narrowest(value: Tensor) -> Tensor:
    """Weights that were published in bf16 take no more room here."""
    return value.bfloat16() if value.bfloat16().float().equal(value) else value
