"""The files of a model folder, and how one refers to the model that it was made from."""

import dataclasses
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.files import atomic_folder, checksum, read_versioned_json, restore, write_json, write_text
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import ModelConfig
from uniperceiver.tensor_files import read_tensors, write_tensors

FORMAT_VERSION = 1
MODEL_TYPE = "uniperceiver"
CONFIG, WEIGHTS, VOCABULARY = "config.json", "model.safetensors", "vocabulary.safetensors"
SETTINGS, TOKENIZER = "preprocessor_config.json", "tokenizer.json"
EXPORT = "export.json"
"""Marks a folder that holds ONNX graphs in place of the weights."""
SOURCE = "source.json"
"""Only in the cache: what a folder was converted from, and the checksums of its files."""


@dataclass(frozen=True)
class Reference:
    """A model or an adapter in another library's layout."""

    id: str
    """A hub id, or the path of a folder."""
    commit: str | None
    """None for a folder."""
    checksum: str
    """Of its weight files."""

    @property
    def name(self) -> str:
        """What `find_folder` takes to reach exactly this model again."""
        return self.id if self.commit is None else f"{self.id}@{self.commit}"

    @classmethod
    def of(cls, folder: Path) -> "Reference | None":
        """What a folder was converted from, if it was."""
        if not (folder / SOURCE).is_file():
            return None
        return restore(cls, read_versioned_json(folder / SOURCE, 1).get("source"), str(folder / SOURCE))

    def seen_from(self, folder: Path) -> "Reference":
        """With no absolute path, for a `folder` that may be published or moved together with this model."""
        return (
            self if self.commit else dataclasses.replace(self, id=relative(Path(self.id), folder) or Path(self.id).name)
        )


def relative(path: Path, folder: Path) -> str | None:
    """The way from `folder` to `path`, with forward slashes. None if they lie on two Windows drives."""
    try:
        return Path(os.path.relpath(path, folder.resolve())).as_posix()
    except ValueError:
        return None


def is_exported(folder: Path) -> bool:
    return (folder / EXPORT).is_file()


def read_config(folder: Path) -> ModelConfig:
    stored = read_versioned_json(folder / CONFIG, FORMAT_VERSION)
    config = restore(ModelConfig, stored.get("architecture"), f"{folder / CONFIG}: architecture")
    try:
        config.check()
    except InputError as error:
        raise InputError(f"{folder / CONFIG}: {error}") from error
    return config


def write_config(folder: Path, config: ModelConfig, base: Mapping[str, Any] | None = None) -> None:
    description = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION} | ({"base": base} if base else {})
    write_json(folder / CONFIG, {**description, "architecture": dataclasses.asdict(config)})


def write_processor(folder: Path, image_format: ImageFormat, tokenizer: TextTokenizer) -> None:
    write_text(folder / TOKENIZER, tokenizer.backend.to_str())
    formats = {"image": dataclasses.asdict(image_format), "text": dataclasses.asdict(tokenizer.format)}
    write_json(folder / SETTINGS, {"format_version": FORMAT_VERSION, **formats})


class Stored(NamedTuple):
    config: ModelConfig
    weights: dict[str, Tensor]
    vocabularies: dict[str, Tensor]
    """Encoded vocabularies [V, F] that were computed from exactly these weights."""


def read(line: Sequence[Path]) -> Stored:
    """The model in the first folder of a `lineage`. Its weights are mapped from the files."""
    folder, weights = line[0], dict[str, Tensor]()
    if is_exported(folder):
        raise InputError(
            f"{folder} is an exported model, which only predicts: it has no PyTorch weights to train, fold, inspect "
            "or load. Use the model that it came from, or `Predictor`."
        )
    for each in reversed(line):
        weights |= read_tensors(each / WEIGHTS, mapped=True)[0]
    tables, metadata = read_tensors(folder / VOCABULARY) if (folder / VOCABULARY).exists() else ({}, {})
    is_current = tables and metadata.get("weights") == checksum(folder / WEIGHTS)
    return Stored(read_config(folder), weights, tables if is_current else {})


def earlier_place(folder: Path, weights_checksum: str) -> Path:
    return folder.parent / f"earlier-{weights_checksum}"


def keep_earlier(folder: Path) -> Path:
    """Copy a model that is about to be replaced to where the models that were tuned from it will look for it."""
    place = earlier_place(folder, checksum(folder / WEIGHTS))
    if not place.exists():
        with atomic_folder(place) as temporary:
            shutil.copytree(folder, temporary, symlinks=True, dirs_exist_ok=True)
    return place


def write(folder: Path, stored: Stored, base: Path | None = None) -> None:
    """With `base`, a model folder that refers to no other, only the weights that differ from its own are kept."""
    weights, reference = stored.weights, None if base is None else _reference(base, folder)
    if base is not None and reference is not None:
        original = read_tensors(base / WEIGHTS, mapped=True)[0]
        weights = {
            name: value
            for name, value in weights.items()
            if name not in original or not value.cpu().equal(original[name].to(value.dtype))
        }
    write_tensors(folder / WEIGHTS, weights)
    if stored.vocabularies:
        write_tensors(folder / VOCABULARY, stored.vocabularies, {"weights": checksum(folder / WEIGHTS)})
    else:
        (folder / VOCABULARY).unlink(missing_ok=True)
    write_config(folder, stored.config, reference)


def _reference(base: Path, folder: Path) -> dict[str, str] | None:
    """Never an absolute path, since users publish their folders. None if there is no other way to name `base`."""
    if base == folder.resolve():
        raise InputError(f"{folder} cannot be its own base model.")
    if source := Reference.of(base):
        return dataclasses.asdict(source.seen_from(folder))
    way = relative(base, folder)
    return None if way is None else {"relative_path": way, "checksum": checksum(base / WEIGHTS)}
