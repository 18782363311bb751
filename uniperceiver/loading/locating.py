"""From what a user calls a model, a path or a hub id, to a model folder."""

import dataclasses
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uniperceiver.errors import InputError
from uniperceiver.files import read_versioned_json, restore, write_json
from uniperceiver.hub import hub_error

CONFIG, SOURCE = "config.json", "source.json"
MODEL_TYPE = "uniperceiver"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """The outside model that a folder was converted from."""

    id: str
    """A hub id, or the full path of a folder."""
    commit: str | None
    checksum: str
    """Of its weight files."""

    @property
    def name(self) -> str:
        """What `find_folder` takes to reach exactly this model again."""
        return at_revision(self.id, self.commit)

    @classmethod
    def of(cls, folder: Path) -> "Source | None":
        """None for a folder that was not converted."""
        if not (folder / SOURCE).is_file():
            return None
        return restore(cls, read_versioned_json(folder / SOURCE, 1).get("source"), str(folder / SOURCE))

    def write(self, folder: Path) -> None:
        write_json(folder / SOURCE, {"format_version": 1, "source": dataclasses.asdict(self)})


def at_revision(model: str | os.PathLike[str], revision: str | None) -> str:
    """A hub id at a branch, tag or commit, in the form `id@revision` that is accepted wherever an id is."""
    if revision is not None and Path(model).expanduser().exists():
        raise InputError(f"{model} is a local path, which has no revision {revision}. Leave the revision out.")
    return str(model) if revision is None else f"{model}@{revision}"


def find_folder(model: str | os.PathLike[str]) -> Path:
    """A model folder, given as itself, as the run that holds it, or as a hub id. An outside model is converted."""
    path = Path(model).expanduser()
    if (path / CONFIG).is_file():
        return _converted(str(path)) if _is_outside(path) else path
    if (path / "model" / CONFIG).is_file():
        logger.info("Using the run's final model, %s.", path / "model")
        return find_folder(path / "model")
    if path.is_file():
        raise InputError(f"{path} is a file, not a model folder. `uniperceiver convert` reads the original's files.")
    if path.is_dir():
        raise InputError(f"{path} is not a model folder: it has no {CONFIG}. A finished run leaves one in model/.")
    name, _, revision = str(model).partition("@")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or Path(name).parent.is_dir():
        raise InputError(f"The model folder {path} does not exist.")
    from huggingface_hub import hf_hub_download

    try:  # The config alone, so that a model which cannot run here is refused before its weights are fetched.
        snapshot = Path(hf_hub_download(name, CONFIG, revision=revision or None)).parent
    except Exception as error:  # The hub client's errors have no common base.
        raise hub_error(name, error) from error
    if _is_outside(snapshot):
        return _converted(f"{name}@{snapshot.name}")
    return download(name, ["*.json", "*.safetensors", "*.onnx", "*.data"], {"revision": snapshot.name})


def download(model: str, patterns: list[str], options: Mapping[str, Any]) -> Path:
    """The folder with those files of a hub id that match `patterns`. `options` go to `snapshot_download`."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=patterns, **options))
    except Exception as error:
        raise hub_error(model, error) from error


def _is_outside(folder: Path) -> bool:
    try:
        stored = json.loads((folder / CONFIG).read_bytes())
    except (ValueError, RecursionError):
        return False  # Reading it as ours says what is wrong.
    described = isinstance(stored, dict) and "format_version" not in stored
    return described and stored.get("model_type", stored.get("architecture", MODEL_TYPE)) != MODEL_TYPE


def _converted(name: str) -> Path:
    from uniperceiver.loading.conversion import converted_folder  # It builds models, so it cannot be imported first.

    return converted_folder(name)
