"""Resume state: a folder per step, of safetensors files and one JSON file with their checksums.

Each rank writes the parts that it is first to hold, with their regions. Reading puts a tensor together from its parts,
so it does not depend on the layout that wrote it.
"""

import json
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.files import NewerFormatError, atomic_folder, checksum, read_versioned_json, write_json
from uniperceiver.parallel import Region, on_first, together
from uniperceiver.tensor_files import write_tensors

FORMAT_VERSION = 1
KINDS = ("weights", "optimizer", "average")
KEPT = 2
"""The one before the newest is there for when the newest is damaged."""

logger = logging.getLogger(__name__)

Parts = Mapping[str, Mapping[str, tuple[Tensor, Region]]]
"""For each of `KINDS`, what one rank saves, by name."""


class Checkpoint(NamedTuple):
    step: int
    tensors: Mapping[str, Mapping[str, Tensor]]
    """For each of `KINDS`, tensors of global shape by name. Each is read when it is asked for."""
    values: dict[str, Any]


def is_checkpoint(path: str | Path | None) -> bool:
    folder = Path(path or "").expanduser()
    return bool(re.fullmatch(r"step_\d+", folder.name)) and any(map(_is_ours, folder.glob("*")))


def _is_ours(file: Path) -> bool:
    return bool(re.fullmatch(rf"state\.json|({'|'.join(KINDS)})(\.\d+)?\.safetensors", file.name))


def _remove(checkpoint: Path) -> None:
    """All but what a user has put there."""
    for file in list(filter(_is_ours, checkpoint.iterdir())):
        file.unlink()
    with suppress(OSError):
        checkpoint.rmdir()


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = filter(is_checkpoint, folder.glob("step_*"))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))


class CheckpointWriter:
    """Saves for all ranks of `group` together. In the `background`, the group must be used for nothing else."""

    def __init__(self, folder: Path, group: comm.Group = None, *, background: bool = False) -> None:
        self.folder, self.group = folder, group
        self._thread = ThreadPoolExecutor(1) if background else None
        self._pending: Future[None] | None = None

    def save(self, step: int, parts: Parts, values: dict[str, Any]) -> None:
        self.close()
        if self._thread is None:
            self._write(step, parts, values)
            return
        copies = {
            kind: {name: (value.detach().to("cpu", copy=True), region) for name, (value, region) in some.items()}
            for kind, some in parts.items()
        }
        self._pending = self._thread.submit(self._write, step, copies, values)

    def close(self) -> None:
        """Wait until the last checkpoint is whole on the disk. Raises what kept it from being so."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _write(self, step: int, parts: Parts, values: dict[str, Any]) -> None:
        path, rank = self.folder / f"step_{step:07d}", comm.rank(self.group)
        with ExitStack() as stack:

            def begin() -> Path:
                for left_by_a_kill in self.folder.glob(".step_*.partial"):
                    shutil.rmtree(left_by_a_kill)
                return stack.enter_context(atomic_folder(path))

            def write_own() -> dict[str, str]:
                checksums = {}
                for kind in (kind for kind in KINDS if parts[kind] or rank == 0):
                    file = temporary / f"{kind}{f'.{rank}' if rank else ''}.safetensors"
                    regions = {name: region for name, (_, region) in parts[kind].items() if not region.is_whole}
                    tensors = {name: value for name, (value, _) in parts[kind].items()}
                    write_tensors(file, tensors, {"regions": json.dumps(regions)})
                    checksums[file.stem] = checksum(file)
                return checksums

            def finish() -> None:
                state = {"step": step, "checksums": checksums, "values": values}
                write_json(temporary / "state.json", {"format_version": FORMAT_VERSION, **state})
                stack.close()
                stored = list_checkpoints(self.folder)
                for old in stored[: stored.index(path) + 1][:-KEPT]:
                    _remove(old)

            temporary = on_first(self.group, begin)
            checksums = {stem: value for each in together(self.group, write_own) for stem, value in each.items()}
            on_first(self.group, finish)


def load_checkpoint(folder: Path, group: comm.Group = None) -> Checkpoint | None:
    """The newest whole checkpoint, or None if there has been none. The ranks of `group` share the checking."""
    stored = on_first(group, list_checkpoints, folder)
    for path in reversed(stored):
        try:
            return read_checkpoint(path, group)
        except NewerFormatError:
            raise
        except InputError as error:
            logger.warning("Passing over a damaged checkpoint: %s", error)
    if stored:
        raise InputError(f"Every checkpoint in {folder} is damaged. Remove that folder to start again.")
    return None


def read_checkpoint(path: Path, group: comm.Group = None) -> Checkpoint:
    state = together(group, lambda: _check(path, group))[0]
    files = [path / f"{stem}.safetensors" for stem in state["checksums"]]
    tensors = {kind: _Stored([file for file in files if file.name.startswith(kind)]) for kind in KINDS}
    return Checkpoint(state["step"], tensors, state["values"])


def _check(path: Path, group: comm.Group) -> dict[str, Any]:
    state = read_versioned_json(path / "state.json", FORMAT_VERSION)
    checksums = state.get("checksums")
    listed = isinstance(checksums, dict) and set(KINDS) <= checksums.keys()
    if not listed or "values" not in state or path.name != f"step_{state.get('step', -1):0>7}":
        raise InputError(f"{path / 'state.json'} is incomplete.")
    for stem in sorted(state["checksums"])[comm.rank(group) :: comm.size(group)]:
        file = path / f"{stem}.safetensors"
        if not file.is_file() or checksum(file) != state["checksums"][stem]:
            raise InputError(f"{file} is missing or does not match its checksum.")
    return state


class _Stored(Mapping[str, Tensor]):
    def __init__(self, files: list[Path]) -> None:
        self._places: dict[str, list[tuple[Any, Region | None]]] = {}
        for file in files:
            opened = safe_open(file, "pt")
            regions = json.loads((opened.metadata() or {}).get("regions", "{}"))
            for name in opened.keys():  # noqa: SIM118
                region = Region(tuple(regions[name][0]), regions[name][1]) if name in regions else None
                self._places.setdefault(name, []).append((opened, region))

    def __getitem__(self, name: str) -> Tensor:
        whole = None
        for opened, region in self._places[name]:
            part = opened.get_tensor(name)
            if region is None:
                return part
            whole = part.new_empty(region.shape) if whole is None else whole
            region.paste(part, whole)
        assert whole is not None
        return whole

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
