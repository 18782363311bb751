"""From the arguments of a `from_pretrained` in transformers to a folder on this machine."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uniperceiver.errors import InputError, suggest
from uniperceiver.hub import download
from uniperceiver.loading.locating import find_folder
from uniperceiver.loading.processor import UniPerceiverProcessor

_DOWNLOAD = ("revision", "cache_dir", "token", "local_files_only", "force_download")
# What the Auto classes pass on to every model, or what our models do in any case.
_HARMLESS = ("name_or_path", "trust_remote_code", "use_fast", "use_safetensors", "low_cpu_mem_usage", "adapter_kwargs")


def load_processor(model: str | os.PathLike[str], options: Mapping[str, Any]) -> UniPerceiverProcessor:
    """Pipelines and AutoTokenizer hand a processor the model's options too."""
    own = {
        name: value for name, value in options.items() if name not in ("config", "dtype", "torch_dtype", "device_map")
    }
    return UniPerceiverProcessor.from_pretrained(locate(model, own, ["*.json"]), hub_options=cache_options(own))


def locate(model: str | os.PathLike[str], options: Mapping[str, Any], files: Sequence[str]) -> Path:
    """The folder of a path or a hub id. Of the latter, only the `files` that match these patterns are fetched."""
    given = {name: value for name, value in options.items() if value is not None and name not in _HARMLESS}
    subfolder = given.pop("subfolder", "")
    given = {name: value for name, value in given.items() if not name.startswith("_")}  # Private to transformers.
    for name in (name for name in given if name not in _DOWNLOAD):
        raise InputError(f"from_pretrained has no option {name} for this model. {suggest(name, _DOWNLOAD)}")
    path = Path(model).expanduser()
    if not isinstance(model, str) or path.exists() or path.is_absolute():
        return find_folder(path.absolute() / subfolder, cache_options(options))
    patterns = [(Path(subfolder) / pattern).as_posix() for pattern in files]
    return find_folder(download(model, patterns, given) / subfolder, cache_options(options))


def cache_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that apply to a base model too, which has a revision of its own."""
    return {name: options[name] for name in _DOWNLOAD if name != "revision" and options.get(name) is not None}
