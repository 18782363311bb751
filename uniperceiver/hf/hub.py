"""From the arguments of a `from_pretrained` in transformers to a folder on this machine."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uniperceiver.errors import InputError, suggest
from uniperceiver.model.locating import download, find_folder

_DOWNLOAD = ("revision", "cache_dir", "token", "local_files_only", "force_download")
# What the Auto classes pass on to every model, or what our models do in any case.
_HARMLESS = ("_from_auto", "name_or_path", "trust_remote_code", "use_fast", "use_safetensors", "low_cpu_mem_usage")


def locate(model: str | os.PathLike[str], options: Mapping[str, Any], files: Sequence[str]) -> Path:
    """The folder of a path or a hub id. Of the latter, only the `files` that match these patterns are fetched."""
    given = {name: value for name, value in options.items() if value is not None and name not in _HARMLESS}
    subfolder = given.pop("subfolder", "")
    given.pop("adapter_kwargs", None)  # Where peft is installed, AutoModel always fills this in.
    for name in (name for name in given if name not in _DOWNLOAD):
        raise InputError(f"from_pretrained has no option {name} for this model. {suggest(name, _DOWNLOAD)}")
    path = Path(model).expanduser()
    if not isinstance(model, str) or path.exists() or path.is_absolute():
        return find_folder(path.absolute() / subfolder)
    patterns = [(Path(subfolder) / pattern).as_posix() for pattern in files]
    return find_folder(download(model, patterns, given) / subfolder)
