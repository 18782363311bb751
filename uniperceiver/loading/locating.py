"""From what a user calls a model, a path or a hub id, to a model folder.

Models and adapters of other libraries are converted once, into the hub's cache of assets.
"""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.families.family import Whole
from uniperceiver.families.table import whole_model
from uniperceiver.files import atomic_folder, checksum, read_json, read_versioned_json, restore, write_json
from uniperceiver.hub import ADAPTER_CONFIG, NO_OPTIONS, SMALL_FILES, HubOptions, Repository
from uniperceiver.loading import storage
from uniperceiver.loading.adapters import TASK_FILE, check_plain_lora, write_adapter
from uniperceiver.loading.storage import CONFIG, MODEL_TYPE, SOURCE, WEIGHTS, Reference
from uniperceiver.model import Network

CONVERSION = 3
"""Raise it when a conversion changes, so that cached folders are made again."""

logger = logging.getLogger(__name__)


def at_revision(model: str | os.PathLike[str], revision: str | None) -> str:
    """A hub id at a branch, tag or commit, in the form `id@revision` that is accepted wherever an id is."""
    if revision is not None and Path(model).expanduser().exists():
        raise InputError(f"{model} is a local path, which has no revision {revision}. Leave the revision out.")
    return str(model) if revision is None else f"{model}@{revision}"


def find_folder(model: str | os.PathLike[str], options: HubOptions = NO_OPTIONS) -> Path:
    """A model folder, given as itself, as the run that holds it, or as a hub id."""
    path, name = Path(model).expanduser(), str(model).partition("@")[0]
    if path.is_file():
        raise InputError(f"{path} is a file, not a model folder. `uniperceiver convert` reads the original's files.")
    if path.is_dir() and not any((path / each).is_file() for each in (CONFIG, ADAPTER_CONFIG)):
        if not (path / "model" / CONFIG).is_file():
            raise InputError(f"{path} is not a model folder: it has no {CONFIG}. A finished run leaves one in model/.")
        model = path = path / "model"
    if not path.is_dir() and (not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or Path(name).parent.is_dir()):
        raise InputError(f"The model folder {path} does not exist.")
    repository = Repository(str(model), options)
    if (repository.folder / ADAPTER_CONFIG).is_file():
        return _converted_adapter(repository)
    stored = repository.description()
    if (
        "format_version" not in stored
        and stored.get("model_type", stored.get("architecture", MODEL_TYPE)) != MODEL_TYPE
    ):
        return _converted_model(repository)
    repository.fetch(["*.json", "*.safetensors", "*.onnx", "*.data"])
    return path if repository.is_local else repository.folder


def lineage(folder: Path, options: HubOptions = NO_OPTIONS) -> list[Path]:
    """A model folder, the one that it refers to for its other weights, and so on."""
    found = [folder.resolve()]
    while (base := read_versioned_json(file := found[-1] / CONFIG, storage.FORMAT_VERSION).get("base")) is not None:
        base = base if isinstance(base, dict) else {}
        if "id" in base:
            return [*found, _find_base(restore(Reference, base, f"{file}: base"), file, options)]
        places = [(found[-1] / str(base.get(key))).resolve() for key in ("relative_path", "path")]
        places += [storage.earlier_place(place, str(base.get("checksum"))) for place in places]
        there = (place for place in places if place not in found and (place / WEIGHTS).is_file())
        if (match := next((each for each in there if checksum(each / WEIGHTS) == base.get("checksum")), None)) is None:
            raise InputError(
                f"{found[-1]} holds only tuned weights, and the model they were tuned from ({places[0]}) has moved or "
                f"changed. Put it back, or give its new place as base.relative_path in {file}."
            )
        found.append(match)
    return found


def _find_base(wanted: Reference, file: Path, options: HubOptions) -> Path:
    """The converted folder of the model that `file` refers to, which is fetched if need be."""
    places = chain([file.parent / wanted.id, Path(wanted.id)], _known_folders(wanted.checksum))
    needs = f"{file.parent} holds only what was learned, and needs its starting model"
    for name in [wanted.name] if wanted.commit else (str(each) for each in places if (each / CONFIG).is_file()):
        try:
            found = _converted_model(Repository(name, options))
        except InputError as error:
            raise InputError(f"{needs}. {error}") from error
        if (source := Reference.of(found)) and source.checksum == wanted.checksum:
            return found
    raise InputError(
        f"{needs}. That was {wanted.name}, which has moved or whose weights are no longer those that it started from. "
        f"Put it back, or give its new place as base.id in {file}."
    )


def _known_folders(weights_checksum: str) -> Iterator[Path]:
    """The local folders with these weights that have been converted on this machine."""
    for path in _cache().glob(f"*/*/*/{SOURCE}"):
        with suppress(InputError, OSError):
            if (source := Reference.of(path.parent)) and source.checksum == weights_checksum and not source.commit:
                yield Path(source.id)


def _converted_model(repository: Repository) -> Path:
    """The model folder for a whole model that transformers saved."""
    if not _is_intact(folder := _place(repository)):
        _convert(repository, folder, partial(_write_model, repository, whole_model(repository)))
    return folder


def _write_model(repository: Repository, family: Whole, folder: Path) -> list[Path]:
    start = family.load(repository)
    assert start.tokenizer is not None
    weights = {name: _narrowest(value) for name, value in Network(start.config, start.weights).state_dict().items()}
    storage.write(folder, storage.Stored(start.config, weights, {}))
    storage.write_processor(folder, start.image_format, start.tokenizer)
    return repository.weight_files()


def _narrowest(value: Tensor) -> Tensor:
    """Weights that were published in bf16 take no more room here."""
    return value.bfloat16() if value.bfloat16().float().equal(value) else value


def _converted_adapter(adapter: Repository) -> Path:
    file, options = adapter.folder / ADAPTER_CONFIG, adapter.options
    check_plain_lora(adapter.name, settings := read_json(file), is_ours=adapter.file(TASK_FILE) is not None)
    if any(adapter.folder.glob("model*.safetensors")):
        raise InputError(f"{adapter.name} holds both a whole model and an adapter. Give each a folder of its own.")
    if own := adapter.json(TASK_FILE):
        wanted = restore(Reference, own.get("base"), f"{adapter.folder / TASK_FILE}: base")
        base = _find_base(wanted, adapter.folder / TASK_FILE, options)
    elif name := str(settings.get("base_model_name_or_path") or ""):
        local = next((str(place) for place in (adapter.folder / name, Path(name)) if place.is_dir()), None)
        try:
            base = _converted_model(Repository(local or at_revision(name, settings.get("revision")), options))
        except InputError as error:
            raise InputError(f"{file} gives {name} as base_model_name_or_path. {error}") from error
    else:
        raise InputError(f"{file} names no base model. Give its hub id or folder as base_model_name_or_path.")
    if not _is_intact(folder := _place(adapter, depends_on=base.name)):
        _convert(adapter, folder, partial(write_adapter, adapter, settings, base))
    return folder


def _cache() -> Path:
    return Path(constants.HF_ASSETS_CACHE).expanduser().resolve() / "uniperceiver"


def _place(repository: Repository, depends_on: str = "") -> Path:
    """In the cache. It changes with the commit, or with any file of a local folder that a conversion reads."""
    patterns = (*SMALL_FILES, "*.safetensors", "*.bin") if repository.is_local else ()
    files = sorted(path for pattern in patterns for path in repository.folder.glob(pattern) if path.is_file())
    facts = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    stamp = hashlib.blake2b(repr((repository.revision, facts, depends_on)).encode(), digest_size=20).hexdigest()
    label = repository.folder.name if repository.is_local else repository.name.replace("/", "--")
    return _cache() / label / "default" / f"{stamp}-{CONVERSION}"


def _convert(repository: Repository, folder: Path, write: Callable[[Path], list[Path]]) -> None:
    """`write` fills an empty folder, and returns the weight files that it read."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / ".lock"):
            if _is_intact(folder):  # Several ranks may arrive at once.
                return
            why = "Its cached copy is damaged." if folder.exists() else "This is done once."
            logger.info("Converting %s. %s", repository.name, why)
            # Under the lock, any unfinished folder is that of a conversion that was killed.
            for stale in (folder, *folder.parent.glob(".*.partial"), *folder.parent.glob("tmp*")):
                shutil.rmtree(stale, ignore_errors=True)
            with atomic_folder(folder) as temporary:
                source = Reference(repository.name, repository.revision, "-".join(map(checksum, write(temporary))))
                files = {path.name: checksum(path) for path in temporary.iterdir()}
                write_json(temporary / SOURCE, {"format_version": 1, "source": asdict(source), "files": files})
    except OSError as error:
        raise InputError(
            f"{repository.name} has to be converted into {folder.parent}, which cannot be written "
            f"({error.strerror or error}). Set HF_ASSETS_CACHE to a folder that can."
        ) from error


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
