"""One task of an adapted model, written so that it can be served with no code of ours."""

import os
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from uniperceiver.errors import InputError, import_extra, suggest
from uniperceiver.export.outgoing import write_peft, write_transformers
from uniperceiver.families.table import whole_model
from uniperceiver.families.towers import source_layers
from uniperceiver.files import atomic_folder, vacant_folder, write_json
from uniperceiver.hub import Repository
from uniperceiver.inference.plain_classifier import with_classifier
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.inputs.views import as_tiles
from uniperceiver.loading.adapters import TASK_FILE, Updates
from uniperceiver.loading.locating import find_folder, lineage
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.model_card import write_task_card
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.loading.storage import WEIGHTS, Reference, read_config
from uniperceiver.model import ModelConfig, TaskCard, evaluating
from uniperceiver.moe import Decision, FusedExperts
from uniperceiver.segments import Route, first_tensor
from uniperceiver.tasks import TASK_TYPES, Caption, Classification, task_class
from uniperceiver.tensor_files import read_tensors

_FORMATS = ("transformers", "peft", "gguf")
_RECIPES = {"caption": "captions", "vqa": "answers", "classification": "classes", "retrieval": "search"}


class ExportedTask(NamedTuple):
    task: str
    starting_model: str
    layers: int
    """The linear layers that the task changes."""
    rank: int
    prompt: str
    """What to ask with each image, where the task has a prompt."""


def export_task(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    task: str | None = None,
    format: Literal["transformers", "peft", "gguf"] = "transformers",
    int8: bool = False,
) -> ExportedTask:
    """Write a task as a checkpoint of the starting model's own class, as a LoRA adapter to it, or as GGUF files.

    Those are in f16, or with `int8` in q8_0.
    """
    if format not in _FORMATS:
        raise InputError(f"Unknown format {format!r}. {suggest(format, _FORMATS)}")
    if int8 and format != "gguf":
        raise InputError(f"--int8 applies to ONNX and GGUF, not to --format {format}.")
    out, folder = vacant_folder(out), find_folder(model)
    config, source = read_config(folder), Reference.of(first := lineage(folder)[-1])
    if source is None or not (taught := taught_cards(config)):
        raise InputError(
            f"{model} is not an outside model with low-rank experts, so it has no form in {format}. The adapt/ recipes "
            "make such models; `export` without --format writes any model as ONNX."
        )
    card, base = _choose(taught, task), Repository(source.name)
    _check_training(model, config, card, format)
    loaded, processor = UniPerceiver.from_pretrained(folder), UniPerceiverProcessor.from_pretrained(folder)
    with evaluating(loaded):
        ours = _merged_updates(loaded, folder, first)
        doer, remarks, scale = task_class(TASK_TYPES[card.kind], config)(card, config, processor), list[str](), 0.0
        ours |= expert_updates(loaded, doer.routes())
        if isinstance(doer, Classification) and card.fitted:
            ours, scale, remarks = with_classifier(ours, loaded, doer)
            card = replace(card, logit_bias=None)
    layers = source_layers(config, family := whole_model(base))
    updates = {theirs: (a, b[rows]) for name, (a, b) in ours.items() for theirs, rows in layers[name].items()}
    activation = _activation(loaded, processor, card)
    with atomic_folder(out) as temporary:
        if format == "gguf":
            import_extra("gguf", "gguf", "Writing GGUF")
            from uniperceiver.export.llama_cpp import write_gguf

            write_gguf(temporary, base, updates, card, processor, int8=int8)
        elif format == "peft":
            write_peft(temporary, base, updates, source.seen_from(out), family.model_class, activation)
            described = {
                "base": asdict(source.seen_from(out)),
                "task": asdict(replace(card, route="", temperature="", fitted=False)),
                "logit_scale": scale,
            }
            write_json(temporary / TASK_FILE, described)
        else:
            write_transformers(temporary, base, updates)
        if format != "gguf":
            notes = family.export_inputs(temporary, card, processor.image_format, processor.tokenizer)
            write_task_card(
                temporary,
                card,
                source,
                format,
                [*notes, *remarks],
                chat=config.chat is not None,
                activated=bool(activation),
            )
    return ExportedTask(card.name, source.id, len(updates), max(len(a) for a, _ in updates.values()), card.prompt)


def taught_cards(config: ModelConfig) -> list[TaskCard]:
    """Those of the tasks that have low-rank experts of their own."""
    experts = config.experts
    return [x for x in config.tasks if experts.stages and not experts.folded and experts.stages_of(x.route_name)]


def _activation(model: UniPerceiver, processor: UniPerceiverProcessor, card: TaskCard) -> list[int]:
    """For a task that leaves pictures to the base weights, the tokens that follow those."""
    if card.route_name not in model.config.experts.text_only:
        return []
    task = Caption(card, model.config, processor)
    tiles = as_tiles(torch.zeros(1, 1, 1, 1))
    return first_tensor(task.prefix(tiles, [Conversation.about(None, card.prompt)])[1].data)[0].tolist()


def _choose(taught: list[TaskCard], name: str | None) -> TaskCard:
    chosen = [card for card in taught if name in (None, card.name) and card.kind in TASK_TYPES]
    if len(chosen) != 1:
        raise InputError(f"Name the task to export with --as. {suggest(name or '', (card.name for card in taught))}")
    return chosen[0]


def _check_training(model: str | os.PathLike[str], config: ModelConfig, card: TaskCard, format: str) -> None:
    """Refuse a task that would run otherwise than it was trained, with the one command that mends all of that."""
    reasons, keys, side = [], ["MODEL.WEIGHTS", str(model), "NAME", card.name], config.image.size
    if format == "gguf" and not (config.chat and config.generates(card.kind) and card.media == "image"):
        raise InputError(f"GGUF holds a chat model's replies about pictures, and the task {card.name} gives none.")
    if card.route_name in config.experts.text_only and (format != "peft" or card.kind == "vqa"):
        lack = (
            "PEFT needs a fixed text after the picture to tell them apart"
            if format == "peft"
            else "a plain model has one set"
        )
        reasons.append(f"reads pictures with the base weights and text with its own, and {lack}")
        keys += ["MOE.SEGMENTS", "all"]
    if format == "gguf" and not (card.enlarge and card.resolution > side):
        seen = "keeps small pictures small" if card.resolution > side else "sees one view of a picture"
        reasons.append(f"{seen}, and llama.cpp brings every picture to one size and cuts it into tiles")
        keys += [f"TASKS.{card.kind}.RESOLUTION", str(max(card.resolution, 2 * side))]
    if reasons:
        raise InputError(
            f"The task {card.name} {'. It also '.join(reasons)}. Continue it as follows, and export that: uniperceiver "
            f"train --config-file adapt/{_RECIPES.get(card.kind, card.kind)} {shlex.join(keys)} SOLVER.EPOCHS 1 "
            "OUTPUT_DIR runs/continued DATA YOUR_DATA"
        )


def _merged_updates(model: UniPerceiver, folder: Path, base: Path) -> Updates:
    """The changes outside the blocks that came with an adapter, as factors again."""
    updates, original = {}, read_tensors(base / WEIGHTS, mapped=True)[0]
    for name, value in read_tensors(folder / WEIGHTS)[0].items():
        role = model.roles[name]
        if (
            role.expert is not None
            or role.place in ("gates", "scoring")
            or (role.attribute == "temporal" and not value.any())
        ):
            continue
        if role.place not in ("connector", "heads") or not role.is_matrix:
            raise InputError(f"{folder} differs from its starting model in {name}, which an export cannot carry.")
        left, sizes, right = torch.linalg.svd(value - original[name], full_matrices=False)
        kept = sizes > 1e-5 * sizes[0]  # The rest is the rounding of the merge.
        updates[name.removesuffix(".weight")] = right[kept], left[:, kept] * sizes[kept]
    return updates


def expert_updates(model: UniPerceiver, routes: list[Route]) -> Updates:
    """What the routes of one task add to each linear layer."""
    config, routes = model.config, list(filter(model.config.experts.apply_to, routes))
    choices = model.encoder.gates(routes).choices
    updates: Updates = {}
    for layer, block in enumerate(model.encoder.blocks):
        for tower in config.modalities_in(layer):
            own = [r for r in routes if config.expert_tower(r, layer) and config.runs_on(r.modality, layer) == tower]
            if len({config.experts.route_key(route) for route in own}) > 1:
                raise InputError(
                    f"The segments of the task {routes[0].task} use different weights in the {tower} tower, and a "
                    "plain model has only one set. Train it with MOE.ROUTER task or, if it matches images with texts, "
                    "from a contrastive model. Or export it as ONNX."
                )
            parts = zip(("qkv", "out", "mlp.up", "mlp.down"), choices[own[0]][layer], strict=True) if own else ()
            for part, decision in parts:
                projection = block.get_submodule(f"towers.{tower}.{part}")
                if isinstance(projection, FusedExperts) and isinstance(decision, Decision):
                    a, b = projection.factors(decision)  # A lone expert's are its parameters themselves.
                    updates[f"encoder.blocks.{layer}.towers.{tower}.{part}"] = a.detach(), b.detach()
    return updates
