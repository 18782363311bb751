"""Exporting a model: fold it, trace each pass that its tasks make, and check the result."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from uniperceiver.errors import InputError, import_extra
from uniperceiver.export.calls import SCORING, Call, GraphEncoder, Tensors, words_graph
from uniperceiver.export.folder import GraphWriter, is_exported
from uniperceiver.export.int8 import use_int8
from uniperceiver.export.runtime import ExportedModel
from uniperceiver.export.token_experts import traceable_copy
from uniperceiver.export.tracing import compute, trace
from uniperceiver.export.trials import KINDS, Sizes, Trial, run_trial, scores_words, trials_of
from uniperceiver.files import atomic_folder, vacant_folder
from uniperceiver.model import ModelConfig, TaskCard, UniPerceiver
from uniperceiver.model.encoder import evaluating
from uniperceiver.model.folding import TOLERANCE, fold_routes, relative_difference
from uniperceiver.model.locating import find_folder
from uniperceiver.processing.processor import UniPerceiverProcessor
from uniperceiver.segments import Route

LEAST_INT8_COSINE = 0.9

_TRACED = Sizes(batch=2, frames=1, length=5, beams=3)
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
    for module in ("onnx", "onnxruntime"):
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
        names = [card.name for card in config.tasks]
        copy = traceable_copy(source) if config.experts.by_token else fold_routes(source, routes, names)
        if int8:
            use_int8(copy.encoder.blocks)
        calls, trials, graphs_of = _record(copy, cards)
        scorers = {words_graph(copy.config, card): card for card in cards if scores_words(card)}
        writer = GraphWriter(folder, {f"model.{name}": value for name, value in copy.state_dict().items()})
        for name, call in tqdm(calls.items(), "Exporting", unit="graph", leave=False, delay=1, disable=None):
            writer.add(name, trace(copy, partial(compute, copy.encoder, call), call.inputs))
        for name, card in scorers.items():
            # The source encodes a vocabulary, so that int8 leaves it exact. A tied one is a weight of the copy.
            scorer = (copy if config.vocabulary == "tied" else source).word_scorer(card)
            writer.add(name, trace(copy, partial(_logits, scorer), {"input": _word_features(config, 2)}))
        if _scoring_parameters(copy):
            writer.add(SCORING, trace(copy, lambda _: _scoring_parameters(copy), {}))
        writer.finish(copy.config, graphs_of, int8)
        difference, cosine = _compare(source, ExportedModel(folder), trials, list(scorers.values()))
    if int8 and not cosine >= LEAST_INT8_COSINE:
        raise InputError(f"int8 changes this model too much (a cosine of {cosine:.2f}). Export it without --int8.")
    if not int8 and not difference <= TOLERANCE:
        raise InputError(f"The exported model differs from its source by {difference:.1e}, so it was not kept.")
    before, after = sum(each.nbytes for each in source.parameters()), sum(f.stat().st_size for f in folder.iterdir())
    trained = [card.name for card in config.tasks if card in cards]
    return Exported(trained, writer.graphs, before, after, difference, cosine)


def _routes(config: ModelConfig, card: TaskCard) -> list[Route]:
    words = [Route.of_words(card.route_name)] if scores_words(card) and config.vocabulary == "encoded" else []
    return [*(route for trial in trials_of(config, card) for route in trial.routes), *words]


def _servable(model: UniPerceiver) -> list[TaskCard]:
    """The trained tasks and the zero-shot ones, less those whose routes were folded away or never learned."""
    config, cards = model.config, []
    for card in dict.fromkeys([*config.tasks, *(config.card(k, media) for k in KINDS for media in ("image", "video"))]):
        if card.kind not in KINDS:
            logger.warning("The task %s is left out: only the built-in kinds are exported.", card.name)
            continue
        try:
            model.encoder.gates(_routes(config, card))
        except InputError:
            continue
        cards.append(card)
    if not cards:
        raise InputError("This model has the weights of no built-in kind of task, so there is nothing to export.")
    return cards


def _record(copy: UniPerceiver, cards: Sequence[TaskCard]) -> tuple[dict[str, Call], list[Trial], dict[str, list[str]]]:
    """An example for each graph, trials that between them run all graphs, and the graphs of each trained task."""
    config, calls, trials, graphs_of = copy.config, {}, [], {}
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
            graphs_of[card.name] = list(dict.fromkeys(met + [words_graph(config, card)] * scores_words(card)))
    return calls, trials, graphs_of


def _logits(scorer: Callable[[Tensor], Tensor], inputs: Tensors) -> Tensors:
    return {"logits": scorer(inputs["input"])}


def _word_features(config: ModelConfig, count: int) -> Tensor:
    width = config.width if config.vocabulary == "tied" else config.feature_width or config.width
    return torch.randn(count, width, generator=torch.Generator().manual_seed(0))


def _scoring_parameters(model: UniPerceiver) -> Tensors:
    return {name: value.clone() for name, value in model.named_parameters() if not name.startswith("encoder.")}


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
