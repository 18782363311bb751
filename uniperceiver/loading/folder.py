"""The files of a model folder, and how one refers to the model that it was made from."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uniperceiver.errors import InputError
from uniperceiver.files import read_versioned_json, restore, write_json, write_text
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import ModelConfig

FORMAT_VERSION = 1
MODEL_TYPE = "uniperceiver"
CONFIG, WEIGHTS = "config.json", "model.safetensors"
SETTINGS, TOKENIZER = "preprocessor_config.json", "tokenizer.json"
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
