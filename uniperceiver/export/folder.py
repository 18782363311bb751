"""The files of an exported model: its graphs, the one file of weights that they share, and `export.json`."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from uniperceiver.errors import InputError, import_extra
from uniperceiver.files import checksum, read_versioned_json, restore, write_json
from uniperceiver.model import ModelConfig, storage

FORMAT_VERSION = 1
MANIFEST, WEIGHTS = storage.EXPORT, "weights.data"

_INLINE_BYTES = 1024
"""Smaller tensors stay in their graph, where shape inference can read them."""
_ALIGNMENT = 64


@dataclass(frozen=True)
class StoredFile:
    name: str
    checksum: str


def is_exported(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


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

    def __init__(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        self._onnx = import_extra("onnx", "onnx", "Exporting")
        self._folder, self._weights = folder, weights
        self._offsets: dict[bytes, int] = {}
        self.graphs: list[str] = []
        (folder / WEIGHTS).touch()

    def add(self, name: str, traced: bytes) -> None:
        """Write a traced graph, with the `weights` that it reads in place of the inputs of their names."""
        model = self._onnx.load_from_string(traced)
        graph = model.graph
        used = {each for node in graph.node for each in node.input}
        for at in reversed(range(len(graph.input))):
            if (given := graph.input[at].name) in self._weights:
                del graph.input[at]
                if given in used:
                    self._store(graph, given, self._weights[given].detach().numpy())
        for at in reversed(range(len(graph.node))):
            node = graph.node[at]
            if node.op_type == "Constant" and node.attribute[0].t.ByteSize() >= _INLINE_BYTES:
                self._store(graph, node.output[0], self._onnx.numpy_helper.to_array(node.attribute[0].t))
                del graph.node[at]
        (self._folder / f"{name}.onnx").write_bytes(model.SerializeToString())
        self.graphs.append(name)

    def _store(self, graph: Any, name: str, array: Any) -> None:
        tensor = self._onnx.numpy_helper.from_array(array, name)
        if len(data := tensor.raw_data) >= _INLINE_BYTES:
            digest = hashlib.sha256(data).digest()
            if digest not in self._offsets:
                with (self._folder / WEIGHTS).open("ab") as stream:
                    self._offsets[digest] = stream.tell()
                    stream.write(data + bytes(-len(data) % _ALIGNMENT))
            self._onnx.external_data_helper.set_external_data(tensor, WEIGHTS, self._offsets[digest], len(data))
            tensor.ClearField("raw_data")
        graph.initializer.append(tensor)

    def finish(self, config: ModelConfig, tasks: Mapping[str, list[str]], int8: bool) -> None:
        """`tasks` names the graphs of each task, for those who run them without this package."""
        names = [*(f"{graph}.onnx" for graph in self.graphs), WEIGHTS]
        files = [dataclasses.asdict(StoredFile(name, checksum(self._folder / name))) for name in names]
        write_json(
            self._folder / MANIFEST, {"format_version": FORMAT_VERSION, "int8": int8, "tasks": tasks, "files": files}
        )
        description = {"model_type": "uniperceiver", "format_version": storage.FORMAT_VERSION}
        write_json(self._folder / storage.CONFIG, {**description, "architecture": dataclasses.asdict(config)})
