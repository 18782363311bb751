"""The files of an exported model: its graphs, the one file of weights that they share, and `export.json`."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from uniperceiver.errors import InputError, import_extra
from uniperceiver.files import checksum, read_versioned_json, restore, write_json
from uniperceiver.loading import storage
from uniperceiver.model import ModelConfig

FORMAT_VERSION = 1
MANIFEST, WEIGHTS = storage.EXPORT, "weights.data"

_INLINE_BYTES = 1024
"""Smaller tensors stay in their graph, where shape inference can read them."""
_ALIGNMENT = 64


@dataclass(frozen=True)
class StoredFile:
    name: str
    checksum: str


def read_graph_names(folder: Path) -> set[str]:
    """Damaged weights would load and give wrong results, so every file is checked first."""
    stored = read_versioned_json(folder / MANIFEST, FORMAT_VERSION)
    files = restore(tuple[StoredFile, ...], stored.get("files"), f"{folder / MANIFEST}: files")
    for file in files:
        path = folder / Path(file.name).name
        if not path.is_file() or checksum(path) != file.checksum:
            raise InputError(f"{path} is missing or damaged. Copy the whole folder again, or export again.")
    return {file.name.removesuffix(".onnx") for file in files if file.name != WEIGHTS}


class GraphWriter:
    """Writes into an empty folder. A tensor that several graphs hold is stored once."""

    def __init__(self, folder: Path) -> None:
        self._ir, self._folder = import_extra("onnx_ir", "onnx", "Exporting"), folder
        self._offsets: dict[bytes, int] = {}
        self.graphs: list[str] = []
        (folder / WEIGHTS).touch()

    def add(self, name: str, traced: Any, replacements: Mapping[str, Tensor]) -> None:
        """Write a traced graph, with the `replacements` in place of the weights of their names."""
        weights = traced.graph.initializers
        own = {key: value.const_value for key, value in weights.items()}
        for key, value in weights.items():
            value.const_value = self._stored(
                key, replacements[key].numpy(force=True) if key in replacements else own[key].numpy()
            )
        self._ir.save(traced, self._folder / f"{name}.onnx")
        for key, value in weights.items():
            value.const_value = own[key]
        self.graphs.append(name)

    def _stored(self, name: str, array: np.ndarray) -> Any:
        tensor = self._ir.tensor(array, name=name)
        if array.nbytes < _INLINE_BYTES:
            return tensor
        data = array.tobytes()
        if (digest := hashlib.sha256(data).digest()) not in self._offsets:
            with (self._folder / WEIGHTS).open("ab") as stream:
                self._offsets[digest] = stream.tell()
                stream.write(data)
                stream.write(bytes(-len(data) % _ALIGNMENT))
        return self._ir.ExternalTensor(
            WEIGHTS, self._offsets[digest], len(data), tensor.dtype, shape=tensor.shape, name=name
        )

    def finish(self, config: ModelConfig, tasks: Mapping[str, list[str]], int8: bool) -> None:
        """`tasks` names the graphs of each task, for those who run them without this package."""
        names = [*(f"{graph}.onnx" for graph in self.graphs), WEIGHTS]
        files = [dataclasses.asdict(StoredFile(name, checksum(self._folder / name))) for name in names]
        write_json(
            self._folder / MANIFEST, {"format_version": FORMAT_VERSION, "int8": int8, "tasks": tasks, "files": files}
        )
        storage.write_config(self._folder, config)
