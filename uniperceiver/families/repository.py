"""The files of a local folder or a Hugging Face model. Weights are downloaded only when they are asked for."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from uniperceiver import hub
from uniperceiver.errors import InputError, reason_of
from uniperceiver.families.weights import Checkpoint, Weights
from uniperceiver.files import read_json
from uniperceiver.tensor_files import read_tensors

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
SETTINGS = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model")
"""The small files that describe a model, its processor and its tokenizer."""
MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Repository:
    """`name` is a folder, or a hub id that may end in `@revision`. That is pinned to a commit at once."""

    def __init__(self, name: str, options: hub.HubOptions = hub.NO_OPTIONS) -> None:
        path, hub_id = Path(name).expanduser(), name.partition("@")[0]
        if path.is_file():
            raise InputError(f"{path} is a file. Give the folder that holds config.json and the weights.")
        if not path.is_dir() and (path.is_absolute() or name.startswith(".") or hub_id.count("/") > 1):
            raise InputError(f"The folder {path} does not exist.")
        self.is_local, self.options = path.is_dir(), options
        self.folder = (
            path.resolve() if self.is_local else hub.download(name, [CONFIG, ADAPTER_CONFIG], options, quiet=True)
        )
        self.name = str(self.folder) if self.is_local else hub_id
        self.revision = None if self.is_local else self.folder.name

    def _fetch(self, patterns: list[str], *, quiet: bool = False) -> None:
        if not self.is_local and not all((self.folder / pattern).is_file() for pattern in patterns):
            hub.download(f"{self.name}@{self.revision}", patterns, self.options, quiet=quiet)

    @cached_property
    def settings(self) -> Path:
        """The folder, once it holds all the `SETTINGS` files."""
        self._fetch(list(SETTINGS), quiet=True)
        return self.folder

    def file(self, filename: str) -> Path | None:
        """One of the `SETTINGS` files, or None if the model has no such file."""
        if (self.folder / filename).is_file() or (self.settings / filename).is_file():
            return self.folder / filename
        if self.revision:
            hub.check_absent(self.name, self.revision, filename, self.options)
        return None

    def json(self, filename: str) -> dict[str, Any] | None:
        return read_json(path) if (path := self.file(filename)) else None

    def description(self) -> dict[str, Any]:
        """config.json, as it is written."""
        if (stored := self.json(CONFIG)) is None:
            raise InputError(f"{self.name} has no config.json, so it is not a transformers or timm model.")
        return stored

    def config(self) -> Any:
        """The transformers config, with its defaults filled in."""
        from transformers import CONFIG_MAPPING

        stored = self.description()
        if any(isinstance(part, dict) and part.get("quantization_config") for part in (stored, *stored.values())):
            raise InputError(
                f"{self.name} is quantized: it has a quantization_config. Use the model that it was made from."
            )
        # It would warn of SigLIP's default token ids, which lie outside that vocabulary and which nothing uses.
        their_logger = logging.getLogger("transformers")
        level = their_logger.level
        their_logger.setLevel(logging.ERROR)
        try:
            return CONFIG_MAPPING[stored["model_type"]].from_dict(stored)
        except Exception as error:  # Each config class validates in its own way.
            raise InputError(f"The config.json of {self.name} is not valid: {reason_of(error)}") from error
        finally:
            their_logger.setLevel(level)

    def checkpoint(self, prefix: str) -> Checkpoint:
        return Checkpoint(self.name, self.tensors(), prefix)

    def tensors(self, filenames: tuple[str, ...] = MODEL_WEIGHTS) -> Weights:
        """The weights under their names on disk, which stay the same when transformers renames its modules."""
        return {name: value for path in self.weight_files(filenames) for name, value in _read(path).items()}

    def weight_files(self, filenames: tuple[str, ...] = MODEL_WEIGHTS) -> list[Path]:
        """The first of `filenames` that the model has, or its shards."""
        for filename in filenames:
            index = None if (self.folder / filename).is_file() else self.json(f"{filename}.index.json")
            shards = sorted(set(index.get("weight_map", {}).values())) if index else [filename]
            self._fetch(shards)
            missing = [shard for shard in shards if not (self.folder / shard).is_file()]
            if not missing:
                return [self.folder / shard for shard in shards]
            if index:
                raise InputError(f"{self.name} lacks {missing[0]}, which {filename}.index.json lists.")
        raise InputError(f"{self.name} has no {' or '.join(filenames)}.")


def _read(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        return read_tensors(path)[0]
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # The unpickler's, the archive reader's, or that it holds no mapping.
        raise InputError(f"{path} is damaged, or holds more than tensors and is not safe to load.") from error
