"""From the arguments of a `from_pretrained` in transformers to a folder on this machine."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uniperceiver.errors import InputError, suggest
from uniperceiver.hub import HubOptions, download
from uniperceiver.loading.locating import find_folder
from uniperceiver.loading.processor import UniPerceiverProcessor

_DOWNLOAD = ("revision", "cache_dir", "token", "local_files_only", "force_download")
# What the Auto classes pass on to every model, or what our models do in any case.
_HARMLESS = ("name_or_path", "trust_remote_code", "use_fast", "use_safetensors", "low_cpu_mem_usage", "adapter_kwargs")
_OF_MODELS = ("config", "dtype", "torch_dtype", "device_map")


def load_processor(model: str | os.PathLike[str], options: Mapping[str, Any]) -> UniPerceiverProcessor:
    """Pipelines and AutoTokenizer hand a processor the model's options too."""
    own = {name: value for name, value in options.items() if name not in _OF_MODELS}
    folder, for_base = locate(model, own, ["*.json"])
    return UniPerceiverProcessor.from_pretrained(folder, hub_options=for_base)


def locate(model: str | os.PathLike[str], options: Mapping[str, Any], files: Sequence[str]) -> tuple[Path, HubOptions]:
    """The folder of a path or a hub id, and the options for its base model, which has a revision of its own.

    Of a hub id, only the `files` that match these patterns are fetched.
    """
    given = {name: value for name, value in options.items() if value is not None and name not in _HARMLESS}
    subfolder = given.pop("subfolder", "")
    given = {name: value for name, value in given.items() if not name.startswith("_")}  # Private to transformers.
    for name in (name for name in given if name not in _DOWNLOAD):
        raise InputError(f"from_pretrained has no option {name} for this model. {suggest(name, _DOWNLOAD)}")
    path, for_base = Path(model).expanduser(), {name: value for name, value in given.items() if name != "revision"}
    if isinstance(model, str) and not path.exists() and not path.is_absolute():
        path = download(model, [(Path(subfolder) / pattern).as_posix() for pattern in files], given)
    return find_folder(path.absolute() / subfolder, for_base), for_base
