"""From a pass of the encoder to an ONNX graph.

This uses PyTorch's TorchScript exporter, which is several times quicker than the one built on `torch.export`. It can
freeze a size without saying so, which is why every graph is then checked at other sizes.
"""

import io
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uniperceiver.export.calls import FIELDS, Call, Tensors, form_of
from uniperceiver.layers.attention import KeysValues, KVCache, LayerCache, join
from uniperceiver.model.encoder import Encoder

OPSET = 20


class _GrowingCache(LayerCache):
    """A graph cannot write into its inputs, so `buffer` holds just the past, and is replaced at each step."""

    def __init__(self, past: Tensor | None) -> None:
        super().__init__(room=0)
        self.buffer = past

    def extend(self, keys_values: KeysValues, keep: int) -> KeysValues:
        added = torch.stack(keys_values)[:, :, :, :keep]
        if self.buffer is None:
            self.buffer = added
            return keys_values
        past, self.buffer = self.buffer, torch.cat([self.buffer, added], dim=3)
        return join([(past[0], past[1]), keys_values], past.dtype)


def compute(encoder: Encoder, call: Call, inputs: Tensors) -> dict[str, Tensor]:
    """What the graph of `call` gives for `inputs`."""
    segments = []
    for segment in call.segments:
        names = FIELDS[form_of(encoder.config, segment)].items()
        given: dict[str, Any] = {field: inputs[name] for field, name in names if getattr(segment, field) is not None}
        segments.append(replace(segment, **given))
    routing, cache, outputs = encoder.routing(segment.route for segment in segments), None, {}
    if call.cached:
        cache = KVCache(0, room=0, groups=inputs["visible"].shape[1] if "visible" in inputs else 1)
        cache.layers = [_GrowingCache(inputs.get(f"past.{at}")) for at in range(encoder.config.depth)]
        cache.visible = inputs.get("visible")
    if cache is not None and cache.visible is None:
        encoder.prefill(segments, routing, cache)
    else:
        done = encoder.advance(encoder.begin(segments, cache), routing, cache)
        outputs = {"features": encoder.finish(done), "states": encoder.finish(done, project=False)}
        if cache is not None and cache.visible is not None:
            outputs["next_visible"] = cache.visible
    layers = [] if cache is None else cache.layers
    return outputs | {f"present.{at}": layer.buffer for at, layer in enumerate(layers) if layer.buffer is not None}


def trace(model: nn.Module, function: Callable[[Tensors], Tensors], inputs: Tensors) -> bytes:
    """A graph without weights. The parameters of `model` are inputs, named `model.` and then as in its state."""
    outputs, stream = function(inputs), io.BytesIO()
    with warnings.catch_warnings():
        # Of the exporter's age, and of every check on a size that the encoder makes.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Traced(model, function, list(inputs)).eval(),
            tuple(value.clone() for value in inputs.values()),
            stream,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            export_params=False,
            do_constant_folding=False,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: _axes(name, "visible" in inputs) for name in inputs},
        )
    return stream.getvalue()


def _axes(name: str, is_step: bool) -> dict[int, str]:
    if name.startswith("past."):
        return {1: "batch", 3: f"{name}.length"}
    others = {"pixels": ["frames"], "visible": ["beams", "words"], "classes": [], "input": []}
    return dict(enumerate(["batch", *others.get(name, ["beams" if is_step else "length"])]))


class _Traced(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[[Tensors], Tensors], names: list[str]) -> None:
        super().__init__()
        self.model, self.function, self.names = model, function, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with _Exportable():
            return tuple(self.function(dict(zip(self.names, inputs, strict=True))).values())


class _Exportable(TorchFunctionMode):
    """Respells the operators that the exporter lacks or ONNX Runtime cannot run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        respelled: dict[Any, Callable[..., Tensor]] = {
            Tensor.unflatten: _unflatten,
            Tensor.take_along_dim: _take_along_dim,
            Tensor.argsort: _argsort,
            torch.eye: _eye,
            torch.full: _full,
            F.layer_norm: _layer_norm,
        }
        return respelled.get(func, func)(*args, **(kwargs or {}))


def _unflatten(x: Tensor, dim: int, sizes: tuple[int, ...]) -> Tensor:
    """The exporter's own forgets how many axes the result has."""
    dim %= x.dim()
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _take_along_dim(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    return x.gather(dim, indices.expand(*x.shape[:dim], indices.shape[dim], *x.shape[dim + 1 :]))


def _full(size: tuple[int, ...], value: float, device: torch.device) -> Tensor:
    """The tracer cannot record a boolean fill value."""
    return torch.tensor(value, device=device).expand(size)


def _layer_norm(x: Tensor, shape: tuple[int, ...], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """The normalised width must be a constant."""
    return F.layer_norm(x, [int(size) for size in shape], weight, bias, eps)


def _argsort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """It becomes ONNX's TopK, which is always stable."""
    return x.topk(x.shape[dim], dim, largest=descending).indices


def _eye(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    places = torch.arange(size, device=device)
    return (places[:, None] == places).to(dtype)
