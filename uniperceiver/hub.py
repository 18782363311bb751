"""The files of a model, in a folder or on the Hugging Face hub, and what to do when the hub does not serve them."""

import errno
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from uniperceiver.errors import InputError, reason_of
from uniperceiver.files import read_json
from uniperceiver.progress import logging_from
from uniperceiver.tensor_files import read_tensors

HubOptions = Mapping[str, Any]
"""Arguments of `snapshot_download`, such as `token`, `cache_dir` and `local_files_only`."""
NO_OPTIONS: HubOptions = MappingProxyType({})

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model")
"""Those that describe a model, its processor and its tokenizer."""
MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Repository:
    """`name` is a folder, or a hub id that may end in `@revision`. That is pinned to a commit at once.

    Weights are downloaded only when they are asked for.
    """

    def __init__(self, name: str, options: HubOptions = NO_OPTIONS) -> None:
        path, hub_id = Path(name).expanduser(), name.partition("@")[0]
        if path.is_file():
            raise InputError(f"{path} is a file. Give the folder that holds config.json and the weights.")
        if not path.is_dir() and (path.is_absolute() or name.startswith(".") or hub_id.count("/") > 1):
            raise InputError(f"The folder {path} does not exist.")
        self.is_local, self.options = path.is_dir(), options
        self.folder = path.resolve() if self.is_local else download(name, [CONFIG, ADAPTER_CONFIG], options, quiet=True)
        self.name = str(self.folder) if self.is_local else hub_id
        self.revision = None if self.is_local else self.folder.name

    def fetch(self, patterns: Sequence[str], *, quiet: bool = False) -> None:
        if not self.is_local and not all((self.folder / pattern).is_file() for pattern in patterns):
            download(f"{self.name}@{self.revision}", patterns, self.options, quiet=quiet)

    @cached_property
    def settings(self) -> Path:
        """The folder, once it holds all the `SMALL_FILES` files."""
        self.fetch(SMALL_FILES, quiet=True)
        return self.folder

    def file(self, filename: str) -> Path | None:
        """One of the `SMALL_FILES` files, or None if the model has no such file."""
        if (self.folder / filename).is_file() or (self.settings / filename).is_file():
            return self.folder / filename
        if self.revision:
            self._check_absent(filename)
        return None

    def _check_absent(self, filename: str) -> None:
        """Offline, a snapshot is whatever was fetched before. Refuse unless the cache knows the file is absent."""
        from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

        try:  # With this listing, `snapshot_download` has checked that nothing is missing.
            get_cached_repo_tree(self.name, revision=self.revision, cache_dir=self.options.get("cache_dir"))
        except errors.CachedRepoTreeNotFoundError as error:
            if try_to_load_from_cache(self.name, filename, self.options.get("cache_dir"), self.revision) is None:
                raise InputError(
                    f"The cache of downloads holds only part of {self.name}, without {filename}. Run this once online."
                ) from error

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
        try:
            with logging_from("transformers", logging.ERROR):
                return CONFIG_MAPPING[stored["model_type"]].from_dict(stored)
        except Exception as error:  # Each config class validates in its own way.
            raise InputError(f"The config.json of {self.name} is not valid: {reason_of(error)}") from error

    def tensors(self, filenames: tuple[str, ...] = MODEL_WEIGHTS) -> dict[str, Tensor]:
        """The weights under their names on disk, which stay the same when transformers renames its modules."""
        return {name: value for path in self.weight_files(filenames) for name, value in _read(path).items()}

    def weight_files(self, filenames: tuple[str, ...] = MODEL_WEIGHTS) -> list[Path]:
        """The first of `filenames` that the model has, or its shards."""
        for filename in filenames:
            index = None if (self.folder / filename).is_file() else self.json(f"{filename}.index.json")
            shards = sorted(set(index.get("weight_map", {}).values())) if index else [filename]
            self.fetch(shards)
            missing = [shard for shard in shards if not (self.folder / shard).is_file()]
            if not missing:
                return [self.folder / shard for shard in shards]
            if index:
                raise InputError(f"{self.name} lacks {missing[0]}, which {filename}.index.json lists.")
        raise InputError(f"{self.name} has no {' or '.join(filenames)}.")


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return read_tensors(path)[0]
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # The unpickler's, the archive reader's, or that it holds no mapping.
        raise InputError(f"{path} is damaged, or holds more than tensors and is not safe to load.") from error


def download(name: str, patterns: Sequence[str], options: HubOptions = NO_OPTIONS, *, quiet: bool = False) -> Path:
    """The folder, named by its commit, with those files of `id` or `id@revision` that match `patterns`."""
    from huggingface_hub import snapshot_download, utils

    hub_id, _, revision = name.partition("@")
    options = {**options, "revision": revision} if revision else options
    try:
        with utils.disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(hub_id, allow_patterns=list(patterns), **options))
    except Exception as error:  # The hub client's errors have no common base.
        raise hub_error(hub_id, error) from error


def hub_error(name: str, error: BaseException) -> InputError:
    """For an error from fetching the hub id `name`, whether the hub client raised it or a library wrapped it."""
    return InputError(f"{name} is not a folder, and {_reason(name, list(_causes(error)))}")


def _reason(name: str, causes: list[BaseException]) -> str:
    from huggingface_hub import errors

    def among(kind: type[BaseException]) -> bool:
        return any(isinstance(each, kind) for each in causes)

    if any(isinstance(each, OSError) and each.errno in (errno.EACCES, errno.EROFS) for each in causes):
        return "the cache of downloads cannot be written. Set HF_HOME to a folder that can."
    answer = next((each for each in causes if isinstance(each, errors.HfHubHTTPError)), None)
    if among(errors.GatedRepoError):  # It is a kind of RepositoryNotFoundError, so it comes first.
        return (
            f"the model of that name is gated. Ask for access at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if among(errors.RepositoryNotFoundError):
        return "the hub has no such model. Check the spelling or, if it is private, run `hf auth login`."
    if among(errors.RevisionNotFoundError):
        return "the model of that name has no such branch, tag or commit."
    if among(errors.HFValidationError):
        return "not a Hugging Face id, which looks like owner/name."
    if answer is not None and answer.response.status_code == 401:
        return "the hub did not accept your token. Run `hf auth login` again, or correct HF_TOKEN."
    if answer is not None:
        status, said = answer.response.status_code, answer.server_message or answer.response.reason_phrase
        later = " Try again later." if status == 429 or status >= 500 else ""
        return f"the hub answered {status}: {' '.join(said.split()).rstrip('.')}.{later}"
    if among(errors.OfflineModeIsEnabled):
        return "it is not in the cache of downloads. Unset HF_HUB_OFFLINE to fetch it."
    if among(errors.LocalEntryNotFoundError):
        # With no cause, the client was told not to ask.
        asked = not isinstance(causes[-1], errors.LocalEntryNotFoundError)
        return "it is not in the cache of downloads" + (
            ". The hub cannot be reached: check the network, or give a folder that holds the model." if asked else "."
        )
    return f"it could not be fetched: {' '.join(str(causes[0]).split()) or type(causes[0]).__name__}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
