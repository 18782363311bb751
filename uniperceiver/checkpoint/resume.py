"""Resume state: a folder per step, of safetensors files and one JSON file with their checksums."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.files import NewerFormatError, atomic_folder, checksum, read_versioned_json, write_json
from uniperceiver.model.storage import read_tensors, write_tensors

FORMAT_VERSION = 1
KEPT = 2
"""The one before the newest is there for when the newest is damaged."""

logger = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    step: int
    tensors: Mapping[str, Mapping[str, Tensor]]
    """For each of `weights`, `optimizer` and `average`, tensors of global shape by parameter name."""
    values: dict[str, Any]


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step_*") if path.name.removeprefix("step_").isdecimal()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    path = folder / f"step_{checkpoint.step:07d}"
    for left_by_a_kill in folder.glob(".step_*.partial"):
        shutil.rmtree(left_by_a_kill)
    with atomic_folder(path) as temporary:
        checksums = {}
        for part, tensors in checkpoint.tensors.items():
            write_tensors(temporary / f"{part}.safetensors", tensors)
            checksums[part] = checksum(temporary / f"{part}.safetensors")
        state = {"step": checkpoint.step, "checksums": checksums, "values": checkpoint.values}
        write_json(temporary / "state.json", {"format_version": FORMAT_VERSION, **state})
    stored = list_checkpoints(folder)
    for old in stored[: stored.index(path) + 1][:-KEPT]:
        shutil.rmtree(old)


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest whole checkpoint, or None if there has been none."""
    stored = list_checkpoints(folder)
    for path in reversed(stored):
        try:
            return _read(path)
        except NewerFormatError:
            raise
        except InputError as error:
            logger.warning("Passing over a damaged checkpoint: %s", error)
    if stored:
        raise InputError(f"Every checkpoint in {folder} is damaged. Remove that folder to start again.")
    return None


def _read(path: Path) -> Checkpoint:
    state = read_versioned_json(path / "state.json", FORMAT_VERSION)
    checksums = state.get("checksums")
    if not isinstance(checksums, dict) or "values" not in state or path.name != f"step_{state.get('step', -1):0>7}":
        raise InputError(f"{path / 'state.json'} is incomplete.")
    tensors = {}
    for part in ("weights", "optimizer", "average"):
        file = path / f"{part}.safetensors"
        if not file.is_file() or checksum(file) != checksums.get(part):
            raise InputError(f"{file} is missing or does not match its checksum.")
        tensors[part] = read_tensors(file)[0]
    return Checkpoint(state["step"], tensors, state["values"])
