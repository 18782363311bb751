"""From a pass of the encoder to an ONNX graph, through `torch.export`."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import uniperceiver.export.int8  # noqa: F401  It registers our operator.
from uniperceiver.export.calls import FIELDS, Call, Tensors, form_of
from uniperceiver.layers.attention import KeysValues
from uniperceiver.layers.block import Branch
from uniperceiver.layers.cache import KVCache, LayerCache
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model.encoder import Encoder
from uniperceiver.moe import TokenMoE
from uniperceiver.progress import logging_from

OPSET = 23
"""The first with attention and RMS norm as single operators."""
_INPUT_ZERO = 128


class _GrowingCache(LayerCache):
    """A graph cannot write into its inputs, so `buffer` holds just the past, and is replaced at each step."""

    def __init__(self, past: Tensor | None) -> None:
        super().__init__(room=0)
        self.buffer = past

    def extend(self, keys_values: KeysValues, keep: int) -> KeysValues:
        whole = torch.stack(keys_values)
        whole = whole if self.buffer is None else torch.cat([self.buffer, whole], dim=3)
        self.buffer = whole[:, :, :, : whole.shape[3] - (keys_values[0].shape[2] - keep)]
        return whole[0], whole[1]


class _Gathering(nn.Module):
    """`TokenMoE` in evaluation. Each expert picks out its own tokens, since their number must stay a tensor."""

    def __init__(self, layer: TokenMoE) -> None:
        super().__init__()
        self.layer, self.reads_context = layer, layer.reads_context

    def forward(self, x: Tensor, real: Tensor | None, context: Tensor | None) -> tuple[Tensor, None]:
        layer, tokens = self.layer, x.flatten(0, 1)
        seen = x if context is None else torch.cat([x, context.expand_as(x)], dim=2)
        weights, ids = layer.router(seen.flatten(0, 1)).softmax(dim=1).topk(layer.top_k)
        weights = weights / weights.sum(dim=1, keepdim=True) if layer.top_k > 1 else weights
        mixed = torch.zeros_like(tokens) if layer.shared is None else layer.shared(tokens)
        mixed = mixed if layer.shared_gate is None else mixed * layer.shared_gate(tokens).sigmoid()
        for index, expert in enumerate(layer.experts.values()):
            shares = (weights * (ids == index)).sum(dim=1, keepdim=True)
            rows = shares[:, 0].nonzero()[:, 0]
            mixed = mixed.index_put((rows,), mixed[rows] + shares[rows] * expert(tokens[rows]))
        return mixed.unflatten(0, x.shape[:2]), None


def traceable_copy(model: UniPerceiver) -> UniPerceiver:
    """It keeps its routers and all its experts, since token routers cannot be folded."""
    copied = UniPerceiver(model.config, model.state_dict())
    for branch in [each for each in copied.modules() if isinstance(each, Branch)]:
        if isinstance(branch.mlp, TokenMoE):
            branch.mlp = _Gathering(branch.mlp)  # type: ignore[assignment]
    return copied.eval()


def compute(encoder: Encoder, call: Call, inputs: Tensors) -> dict[str, Tensor]:
    """What the graph of `call` gives for `inputs`."""
    segments = []
    for segment in call.segments:
        names = FIELDS[form_of(encoder.config, segment)].items()
        given: dict[str, Any] = {field: inputs[name] for field, name in names if getattr(segment, field) is not None}
        segments.append(replace(segment, **given))
    routing, cache, outputs = encoder.gates(segment.route for segment in segments), None, {}
    if call.cached:
        cache = KVCache(0, room=0, groups=inputs["visible"].shape[1] if "visible" in inputs else 1)
        cache.layers = [_GrowingCache(inputs.get(f"past.{at}")) for at in range(encoder.config.depth)]
        cache.visible = inputs.get("visible")
    if cache is not None and cache.visible is None:
        encoder.prefill(segments, routing, cache)
    else:
        done = encoder.advance(encoder.begin(segments, cache), routing, cache)
        states = encoder.finish(done, project=False)
        outputs = {"features": encoder.finish(done), "states": states}
    if cache is None or cache.visible is None:
        return outputs
    present = {f"present.{at}": layer.buffer for at, layer in enumerate(cache.layers) if layer.buffer is not None}
    return outputs | {"next_visible": cache.visible} | present


def trace_pass(encoder: Encoder, call: Call) -> Any:
    inputs, config = dict(call.inputs), encoder.config
    if "visible" in inputs and all(f"past.{at}" in inputs for at in range(config.text.first_layer, config.depth)):
        # The example may have cached no words yet. Two more keep that number from being taken for a constant.
        inputs = {name: F.pad(x, (0, 0, 0, 2)) if name.startswith("past.") else x for name, x in inputs.items()}
        inputs["visible"] = F.pad(inputs["visible"], (0, 2), value=True)
    return trace(encoder, partial(compute, encoder, call), inputs)


def trace(model: nn.Module, function: Callable[[Tensors], Tensors], inputs: Tensors) -> Any:
    """An `onnx_ir.Model`. The parameters of `model` that it reads are named `model.` and then as in its state."""
    from onnx_ir.passes import common

    outputs = list(function(inputs))
    axes = {name: _axes(name, value, "visible" in inputs) for name, value in inputs.items()}
    # The exporter warns of its own internals, and of packages whose operators it could also have translated.
    with logging_from("torch.onnx", logging.ERROR), warnings.catch_warnings(action="ignore"):
        program = torch.export.export(
            _Traced(model, function, list(inputs)),
            (tuple(value.clone(memory_format=torch.contiguous_format) for value in inputs.values()),),
            dynamic_shapes=(tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()),),
        )
        exported = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            custom_translation_table=_translations(),
            optimize=False,  # ONNX Runtime does the same when it loads a graph, many times as fast.
            verbose=False,
        )
    assert exported is not None
    # The notes hold stack traces, with this machine's paths.
    for step in (common.InlinePass(), common.RemoveUnusedNodesPass(), common.ClearMetadataAndDocStringPass()):
        step(exported.model)
    _name_axes(exported.model.graph, axes)
    return exported.model


def _translations() -> dict[Any, Callable[..., Any]]:
    """ONNX for our own operator, and for those that the exporter spells in many nodes. Decoding pays for each node.

    The exporter takes parameters without annotations for tensors. Cut axes have fixed sizes.
    """
    from onnx_ir import DataType, tensor
    from onnxscript import opset23 as op

    def integer_product(x, integers):  # type: ignore[no-untyped-def]
        zero = op.Constant(value=tensor(_INPUT_ZERO, DataType.UINT8))
        sums = op.MatMulInteger(op.QuantizeLinear(x, op.Constant(value_float=1.0), zero), integers, zero)
        return op.Cast(sums, to=DataType.FLOAT)

    def part(x: Any, start: int, end: int, dim: int) -> Any:
        bounds: list[Any] = [op.Constant(value_ints=[each]) for each in (start, end, dim)]
        return op.Slice(x, *bounds)

    def split(x, sizes: Sequence[int], dim: int = 0):  # type: ignore[no-untyped-def]
        return [part(x, start, end, dim) for start, end in pairwise(accumulate(sizes, initial=0))]

    def split_evenly(x, size: int, dim: int = 0):  # type: ignore[no-untyped-def]
        return [part(x, start, start + size, dim) for start in range(0, x.shape[dim], size)]

    def roll(x, shifts: Sequence[int], dims: Sequence[int]):  # type: ignore[no-untyped-def]
        (shift,), (dim,) = shifts, dims
        return op.Concat(part(x, -shift, x.shape[dim], dim), part(x, 0, -shift, dim), axis=dim)

    return {
        torch.ops.uniperceiver.integer_product.default: integer_product,
        torch.ops.aten.split_with_sizes.default: split,
        torch.ops.aten.split.Tensor: split_evenly,
        torch.ops.aten.roll.default: roll,
    }


def constant_graph(values: Tensors) -> Any:
    """An `onnx_ir.Model` with no inputs, which `torch.export` cannot make."""
    import onnx_ir as ir

    stored = [ir.val(f"model.{name}", const_value=ir.tensor(x.numpy(force=True))) for name, x in values.items()]
    outputs = [ir.val(name, ir.DataType.FLOAT, list(x.shape)) for name, x in values.items()]
    nodes = [ir.node("Identity", [each], outputs=[output]) for each, output in zip(stored, outputs, strict=True)]
    graph = ir.Graph([], outputs, nodes=nodes, initializers=stored, opset_imports={"": OPSET}, name="constants")
    return ir.Model(graph, ir_version=11)


def _axes(name: str, example: Tensor, is_step: bool) -> dict[int, str]:
    """The axes that may have any size. An example of size 0 or 1 says that one never changes."""
    if name.startswith("past."):
        return {1: "batch", 3: f"{name}.length"}
    others = {
        "pixels": ["frames"],
        "frames": ["frames"],
        "tokens": ["tokens"],
        "visible": ["beams", "words"],
        "classes": [],
        "input": [],
    }
    names = ["batch", *others.get(name, ["beams" if is_step else "length"])]
    return {axis: each for axis, each in enumerate(names) if example.shape[axis] > 1}


def _name_axes(graph: Any, axes: Mapping[str, Mapping[int, str]]) -> None:
    """Also drop the shapes inside: their formulas assume sizes above 1, and ONNX Runtime plans memory by them."""
    for value in (value for node in graph for value in node.outputs):
        value.shape = type(value.shape)([None] * len(value.shape)) if value.is_graph_output() else None
    for value in graph.inputs:
        value.shape = type(value.shape)([axes[value.name].get(axis, size) for axis, size in enumerate(value.shape)])


class _Traced(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[[Tensors], Tensors], names: list[str]) -> None:
        super().__init__()
        self.model, self.function, self.names = model, function, names

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        # The copies keep two outputs from being one value, which could have only one name.
        return tuple(each.clone() for each in self.function(dict(zip(self.names, inputs, strict=True))).values())
