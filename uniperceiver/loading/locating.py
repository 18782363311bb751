"""From what a user calls a model, a path or a hub id, to a model folder."""

import os
import re
from itertools import chain
from pathlib import Path

from uniperceiver.errors import InputError
from uniperceiver.families.repository import ADAPTER_CONFIG, Repository
from uniperceiver.files import read_json, restore
from uniperceiver.hub import NO_OPTIONS, HubOptions, download
from uniperceiver.loading.adapters import TASK_FILE, check_plain_lora, converted_adapter
from uniperceiver.loading.conversion import converted_model, known_folders
from uniperceiver.loading.folder import CONFIG, MODEL_TYPE, Reference


def at_revision(model: str | os.PathLike[str], revision: str | None) -> str:
    """A hub id at a branch, tag or commit, in the form `id@revision` that is accepted wherever an id is."""
    if revision is not None and Path(model).expanduser().exists():
        raise InputError(f"{model} is a local path, which has no revision {revision}. Leave the revision out.")
    return str(model) if revision is None else f"{model}@{revision}"


def find_folder(model: str | os.PathLike[str], options: HubOptions = NO_OPTIONS) -> Path:
    """A model folder, given as itself, as the run that holds it, or as a hub id. Models and adapters of other
    libraries are converted."""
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
        return _adapter(repository)
    stored = repository.description()
    if (
        "format_version" not in stored
        and stored.get("model_type", stored.get("architecture", MODEL_TYPE)) != MODEL_TYPE
    ):
        return converted_model(repository)
    patterns = ["*.json", "*.safetensors", "*.onnx", "*.data"]
    return path if repository.is_local else download(f"{name}@{repository.revision}", patterns, options)


def find_base(wanted: Reference, file: Path, options: HubOptions) -> Path:
    """The converted folder of the model that `file` refers to, which is fetched if need be."""
    places = chain([file.parent / wanted.id, Path(wanted.id)], known_folders(wanted.checksum))
    needs = f"{file.parent} holds only what was learned, and needs its starting model"
    for name in [wanted.name] if wanted.commit else (str(each) for each in places if (each / CONFIG).is_file()):
        try:
            found = converted_model(Repository(name, options))
        except InputError as error:
            raise InputError(f"{needs}. {error}") from error
        if (source := Reference.of(found)) and source.checksum == wanted.checksum:
            return found
    raise InputError(
        f"{needs}. That was {wanted.name}, which has moved or whose weights are no longer those that it started from. "
        f"Put it back, or give its new place as base.id in {file}."
    )


def _adapter(adapter: Repository) -> Path:
    file, options = adapter.folder / ADAPTER_CONFIG, adapter.options
    check_plain_lora(adapter.name, settings := read_json(file), is_ours=adapter.file(TASK_FILE) is not None)
    if any(adapter.folder.glob("model*.safetensors")):
        raise InputError(f"{adapter.name} holds both a whole model and an adapter. Give each a folder of its own.")
    if own := adapter.json(TASK_FILE):
        wanted = restore(Reference, own.get("base"), f"{adapter.folder / TASK_FILE}: base")
        return converted_adapter(adapter, settings, find_base(wanted, adapter.folder / TASK_FILE, options))
    if not (name := str(settings.get("base_model_name_or_path") or "")):
        raise InputError(f"{file} names no base model. Give its hub id or folder as base_model_name_or_path.")
    local = next((str(place) for place in (adapter.folder / name, Path(name)) if place.is_dir()), None)
    try:
        base = converted_model(Repository(local or at_revision(name, settings.get("revision")), options))
    except InputError as error:
        raise InputError(f"{file} gives {name} as base_model_name_or_path. {error}") from error
    return converted_adapter(adapter, settings, base)
