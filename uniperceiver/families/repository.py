"""The files of a local folder or a Hugging Face model. Each is downloaded when it is first asked for."""

import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from uniperceiver.errors import InputError
from uniperceiver.families.source import Weights, reason_of, refuse
from uniperceiver.hub import hub_error
from uniperceiver.tensor_files import read_tensors

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_UNFIT = {
    "rotary positions over an image": ("dinov3_vit",),
    "relative position biases": ("beit", "data2vec-vision", "t5"),
    "windowed attention": ("swin", "swinv2"),
    "convolutional blocks": ("resnet", "convnext", "convnextv2"),
    "post-norm blocks": ("openai-gpt", "bart"),
    "images of varying shape": ("siglip2", "siglip2_vision_model"),
}  # fmt: skip


class Repository:
    """`name` is a folder, or a hub id that may end in `@revision`."""

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        if path.is_file():
            raise InputError(f"{path} is a file. Give the folder that holds config.json and the weights.")
        self.is_local, (hub_id, _, revision) = path.is_dir(), name.partition("@")
        if not self.is_local and (path.is_absolute() or name.startswith(".") or hub_id.count("/") > 1):
            raise InputError(f"The folder {path} does not exist.")
        self.name = str(path.resolve()) if self.is_local else hub_id
        self.revision = None if self.is_local else revision or None

    def file(self, filename: str) -> Path | None:
        """None if there is no such file."""
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except Exception as error:  # The hub client's errors have no common base.
            if isinstance(error, LocalEntryNotFoundError):  # Offline, only the cache knows what does not exist.
                if not isinstance(try_to_load_from_cache(self.name, filename, revision=self.revision), str | None):
                    return None
            elif isinstance(error, EntryNotFoundError):
                return None
            # A mirror may say no more than 404. Once the config is known to exist, that means this file does not.
            answers = (each.response for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError))
            if filename != "config.json" and any(answer.status_code == 404 for answer in answers):
                return None
            raise hub_error(self.name, error) from error

    def json(self, filename: str) -> dict[str, Any] | None:
        path = self.file(filename)
        if path is None:
            return None
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}.") from error
        if not isinstance(stored, dict):
            raise InputError(f"{path} is damaged: it does not hold a JSON object.")
        return stored

    def description(self) -> dict[str, Any]:
        """config.json, as it is written."""
        stored = self.json("config.json")
        if stored is None:
            raise InputError(f"{self.name} has no config.json, so it is not a transformers or timm model.")
        return stored

    def config(self, modality: str, supported: Collection[str]) -> Any:
        """The transformers config with its defaults filled in, if its model type is one of `supported`."""
        stored = self.description()
        kind = str(stored.get("model_type", stored.get("architecture")))
        refuse(self.name, {f"{kind} models have {what}": kind in kinds for what, kinds in _UNFIT.items()})
        if kind not in supported:
            raise InputError(
                f"{self.name} is a {kind} model, which cannot be the {modality} tower. "
                f"These types can: {', '.join(supported)}."
            )
        from transformers import CONFIG_MAPPING

        # It would warn of SigLIP's default token ids, which lie outside that vocabulary and which nothing uses.
        their_logger = logging.getLogger("transformers")
        level = their_logger.level
        their_logger.setLevel(logging.ERROR)
        try:
            return CONFIG_MAPPING[kind].from_dict(stored)
        except Exception as error:  # Each config class validates in its own way.
            raise InputError(f"The config.json of {self.name} is not valid: {reason_of(error)}") from error
        finally:
            their_logger.setLevel(level)

    def tensors(self) -> Weights:
        """The weights under their names on disk, which stay the same when transformers renames its modules."""
        return {name: value for path in self.weight_files() for name, value in _read(path).items()}

    def weight_files(self) -> list[Path]:
        found, paths = self._weights_file(), []
        is_index = found.endswith(".json")
        for shard in sorted(set((self.json(found) or {}).get("weight_map", {}).values())) if is_index else [found]:
            if not (path := self.file(shard)):
                raise InputError(f"{self.name} lacks {shard}, which {found} lists.")
            paths.append(path)
        return paths

    def _weights_file(self) -> str:
        errors = []
        for filename in _WEIGHTS:
            try:
                if self.file(filename):
                    return filename
            except InputError as error:  # Some mirrors answer for a missing file as if they were out of reach.
                errors.append(error)
        raise errors[0] if errors else InputError(f"{self.name} has no model.safetensors or pytorch_model.bin.")


def _read(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        return read_tensors(path)[0]
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # The unpickler's, the archive reader's, or that it holds no mapping.
        raise InputError(f"{path} is damaged, or holds more than tensors and is not safe to load.") from error
