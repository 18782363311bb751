"""Exporting a model: fold it, trace each pass that its tasks make, and check the result."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.errors import InputError, import_extra
from uniperceiver.export.calls import SCORING, Call, GraphEncoder, Tensors, words_graph
from uniperceiver.export.folder import GraphWriter
from uniperceiver.export.int8 import int8_scorer, use_int8
from uniperceiver.export.runtime import ExportedModel
from uniperceiver.export.tracing import compute, constant_graph, trace, trace_pass, traceable_copy
from uniperceiver.export.trials import KINDS, Sizes, Trial, kinds_of, run_trial, scores_words, trials_of
from uniperceiver.files import atomic_folder, vacant_folder
from uniperceiver.loading.locating import find_folder
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.model_card import write_model_card
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.loading.storage import is_exported
from uniperceiver.model import ModelConfig, TaskCard
from uniperceiver.model.config import BASE
from uniperceiver.model.encoder import Encoder, evaluating
from uniperceiver.model.folding import TOLERANCE, fold_routes, relative_difference
from uniperceiver.progress import track
from uniperceiver.segments import Route

LEAST_INT8_COSINE = 0.9

_TRACED = Sizes(batch=2, frames=2, length=5, beams=3)
"""`torch.export` takes a size of 1 for a constant."""
_CHECKED = (Sizes(batch=3, frames=1, length=7, beams=2), Sizes(batch=1, frames=2, length=2, beams=1))

logger = logging.getLogger(__name__)


class Exported(NamedTuple):
    tasks: list[str]
    graphs: list[str]
    bytes_before: int
    bytes_after: int
    difference: float
    """The largest from the source's outputs, on random inputs, relative to their size."""
    cosine: float
    """With those outputs: the mean over the rows of the pass that agrees least."""


def export(model: str | os.PathLike[str], out: str | os.PathLike[str], *, int8: bool = False) -> Exported:
    """Write a model folder that runs on ONNX Runtime, for the trained tasks and for the other kinds zero-shot."""
    for module in ("onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "Exporting")
    out, folder = vacant_folder(out), find_folder(model)
    if is_exported(folder):
        raise InputError(f"{folder} is already exported. Export the model that it came from.")
    source, processor = UniPerceiver.from_pretrained(folder), UniPerceiverProcessor.from_pretrained(folder)
    with atomic_folder(out) as temporary:
        processor.save_pretrained(temporary)
        return write_graphs(source, temporary, int8=int8)


def write_graphs(source: UniPerceiver, folder: Path, *, int8: bool = False) -> Exported:
    """All of an exported folder but the processor's files. `source` is in fp32 on the CPU."""
    config = source.config
    with evaluating(source):
        cards = _servable(source)
        routes = [route for card in cards for route in _routes(config, card)]
        names = {card.name for card in config.tasks} - {BASE} | {card.name for card in cards}
        copy = traceable_copy(source) if config.experts.by_token else fold_routes(source, routes, names)
        parameters = sum(each.numel() for each in copy.parameters())
        if int8:
            use_int8(copy.encoder.blocks)
        calls, trials, graphs_of = _record(copy, cards)
        scorers = {words_graph(copy.config, card): card for card in cards if scores_words(config, card)}
        writer = GraphWriter(folder)
        _write_passes(writer, copy.encoder, list(calls.values()))
        for name, card in scorers.items():
            # An encoded vocabulary stays exact: its cosines are scaled by up to 100, and so are their errors.
            rounded = int8_scorer(source.encoder.word_table) if int8 and config.vocabulary == "tied" else None
            logits = partial(_logits, rounded or source.word_scorer(card))
            writer.add(name, trace(rounded or nn.Module(), logits, {"input": _word_features(config, 2)}), {})
        if scoring := {name: value for name, value in copy.named_parameters() if not name.startswith("encoder.")}:
            writer.add(SCORING, constant_graph(scoring), {})
        writer.finish(copy.config, graphs_of, int8)
        write_model_card(folder, copy.config, parameters=parameters, exported="int8" if int8 else "fp32")
        difference, cosine = _compare(source, ExportedModel(folder), trials, list(scorers.values()))
    if int8 and not cosine >= LEAST_INT8_COSINE:
        raise InputError(f"int8 changes this model too much (a cosine of {cosine:.2f}). Export it without --int8.")
    if not int8 and not difference <= TOLERANCE:
        raise InputError(f"The exported model differs from its source by {difference:.1e}, so it was not kept.")
    before, after = sum(each.nbytes for each in source.parameters()), sum(f.stat().st_size for f in folder.iterdir())
    trained = list(dict.fromkeys(card.name for card in config.tasks if card in cards))
    return Exported(trained, writer.graphs, before, after, difference, cosine)


def _routes(config: ModelConfig, card: TaskCard) -> list[Route]:
    words = [Route.of_words(card.route_name)] if scores_words(config, card) and config.vocabulary == "encoded" else []
    return [*(route for trial in trials_of(config, card) for route in trial.routes), *words]


def _servable(model: UniPerceiver) -> list[TaskCard]:
    """The trained tasks and the default of each kind, less those whose routes were folded away or never learned."""
    config = model.config
    defaults = [config.cards(kind, media)[0] for kind in kinds_of(config) for media in ("image", "video")]
    cards = []
    for card in dict.fromkeys([*(card for card in config.tasks if card.name != BASE), *defaults]):
        if card.kind not in KINDS:
            logger.warning("The task %s is left out: only the built-in kinds are exported.", card.name)
            continue
        with suppress(InputError):
            model.encoder.gates(_routes(config, card))
            cards.append(card)
    if not cards:
        raise InputError("This model has the weights of no built-in kind of task, so there is nothing to export.")
    return cards


def _record(copy: UniPerceiver, cards: Sequence[TaskCard]) -> tuple[dict[str, Call], list[Trial], dict[str, list[str]]]:
    """An example for each graph, trials that between them run all graphs, and the graphs of each trained task."""
    config, calls, trials = copy.config, {}, []
    graphs_of: dict[str, list[str]] = {}
    results: dict[tuple[object, ...], Tensors] = {}
    met: list[str] = []

    def run(call: Call) -> Tensors:
        met.append(call.graph)
        key = call.graph, *(value.shape for value in call.inputs.values())
        if key not in results:  # Only shapes matter here, and many tasks share their graphs.
            calls[call.graph], results[key] = call, compute(copy.encoder, call, call.inputs)
        return results[key]

    for card in cards:
        met.clear()
        for trial in trials_of(config, card):
            known = len(calls)
            run_trial(GraphEncoder(config, run), trial, _TRACED)
            trials += [trial] if len(calls) > known else []
        if card in config.tasks:
            met += [words_graph(config, card)] * scores_words(config, card)
            graphs_of[card.name] = list(dict.fromkeys([*graphs_of.get(card.name, ()), *met]))
    return calls, trials, graphs_of


def _write_passes(writer: GraphWriter, encoder: Encoder, calls: Sequence[Call]) -> None:
    """Tracing is slow, so graphs that differ only in their experts share a trace."""
    names: dict[Tensor, str] = {weight: f"model.{name}" for name, weight in encoder.named_parameters()}
    traces: dict[tuple[object, ...], tuple[Any, list[Tensor]]] = {}
    for call in track(calls, "Exporting"):
        chosen = _chosen_weights(encoder, call)
        places = {weight: at for at, weight in enumerate(chosen)}  # Which routes share a weight is part of a graph.
        key = call.graph.partition("-")[0], *(places[weight] for weight in chosen)
        if key not in traces:
            traces[key] = trace_pass(encoder, call), chosen
        graph, traced = traces[key]
        writer.add(call.graph, graph, {names[old]: new for old, new in zip(traced, chosen, strict=True)})


def _chosen_weights(encoder: Encoder, call: Call) -> list[Tensor]:
    """The parameters of the folded experts that each route of the pass uses."""
    weights: list[Tensor] = []
    for route, layers in encoder.gates(segment.route for segment in call.segments).choices.items():
        for layer, choices in enumerate(layers):
            if any(choices):
                merged = encoder.blocks[layer].merge(encoder.config.expert_tower(route, layer), choices)  # type: ignore[operator]
                weights += [each for pair in merged if pair is not None for each in pair if each is not None]
    return weights


def _logits(scorer: Callable[[Tensor], Tensor], inputs: Tensors) -> Tensors:
    return {"logits": scorer(inputs["input"])}


def _word_features(config: ModelConfig, count: int) -> Tensor:
    width = config.shape("text").width if config.vocabulary == "tied" else config.features
    return torch.randn(count, width, generator=torch.Generator().manual_seed(0))


def _compare(
    source: UniPerceiver, exported: ExportedModel, trials: Sequence[Trial], scorers: Sequence[TaskCard]
) -> tuple[float, float]:
    """`Exported.difference` and `cosine`, at sizes other than those traced."""
    expected, found = (
        [
            *(rows for trial in trials for sizes in _CHECKED for rows in run_trial(model.encoder, trial, sizes)),
            *(model.word_scorer(card)(_word_features(source.config, 3)) for card in scorers),
        ]
        for model in (source, exported)
    )
    pairs = list(zip(expected, found, strict=True))
    differences = torch.stack([relative_difference(a, b) for a, b in pairs])
    cosines = torch.stack([F.cosine_similarity(a, b).mean() for a, b in pairs])
    return differences.max().item(), cosines.min().item()
