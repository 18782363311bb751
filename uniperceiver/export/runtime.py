"""An exported folder as a model, on ONNX Runtime."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from uniperceiver.errors import InputError, import_extra
from uniperceiver.export.calls import SCORING, GraphEncoder, Tensors, words_graph
from uniperceiver.export.folder import read_graph_names
from uniperceiver.loading import storage
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import ModelConfig, TaskCard
from uniperceiver.model.captions import one_view_tokens
from uniperceiver.segments import Segment


class _Sessions:
    """A graph is loaded when it is first run, so those of other tasks take no memory."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._runtime, self._config = import_extra("onnxruntime", "onnx", "An exported model"), config
        self._folder, self.names = folder.absolute(), read_graph_names(folder)
        self._loaded: dict[str, Any] = {}

    def run(self, graph: str, inputs: Tensors) -> Tensors:
        if graph not in self._loaded:
            self._loaded[graph] = self._load(graph)
        session = self._loaded[graph]
        feed = {each.name: inputs[each.name].detach().contiguous().numpy() for each in session.get_inputs()}
        if "tokens" in inputs and "tokens" not in feed:  # Such a graph puts its own tokens around the frames.
            usual = one_view_tokens(self._config, inputs["pixels"].shape[1])
            if any(row != usual for row in inputs["tokens"].tolist()):
                raise InputError(f"An earlier release exported {self._folder}: its text must follow the pictures.")
        names = [each.name for each in session.get_outputs()]
        return dict(zip(names, map(torch.from_numpy, session.run(names, feed)), strict=True))

    def _load(self, graph: str) -> Any:
        if graph not in self.names:
            raise InputError(
                f"{self._folder} was exported without the weights for what was asked. Use the model that it came "
                "from or, if that was folded, fold the original for more tasks and export again."
            )
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        # Each graph has its own threads, which would otherwise keep the cores busy while the next one runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return self._runtime.InferenceSession(self._folder / f"{graph}.onnx", options, ["CPUExecutionProvider"])


class ExportedModel(UniPerceiver):
    """Predicts as its source does, with graphs in place of the encoder. It cannot be trained or saved."""

    def __init__(self, folder: Path, device: torch.device | str = "cpu", dtype: torch.dtype | None = None) -> None:
        if torch.device(device).type != "cpu" or dtype not in (None, torch.float32):
            raise InputError(
                f"{folder} is an exported model, which runs on the CPU in the precision that it was exported in. "
                "Leave out the device and dtype, or use the model that it came from."
            )
        with torch.device("meta"):
            super().__init__(storage.read_config(folder))
        sessions = self._sessions = _Sessions(folder, self.config)
        del self.encoder
        self.encoder = GraphEncoder(self.config, lambda call: sessions.run(call.graph, call.inputs))  # type: ignore[assignment]
        self.load_state_dict(sessions.run(SCORING, {}) if SCORING in sessions.names else {}, assign=True)
        self.requires_grad_(False).eval()

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def word_scorer(self, card: TaskCard) -> Callable[[Tensor], Tensor]:
        graph = words_graph(self.config, card)
        return lambda features: self._sessions.run(graph, {"input": features})["logits"]

    def forward(self, inputs: Sequence[Segment], targets: Segment | None, noise_seed: int | None = None) -> NoReturn:
        raise InputError("An exported model only predicts. Train the model that it came from.")

    def save_pretrained(self, folder: str | os.PathLike[str], *, base: str | os.PathLike[str] | None = None) -> None:
        raise InputError("An exported model has no PyTorch weights to save. Copy its folder instead.")
