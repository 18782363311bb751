"""One task of an adapted model, written so that it can be served with no code of ours."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from torch import Tensor

from uniperceiver.errors import InputError, suggest
from uniperceiver.export.outgoing import Updates, their_layers, write_peft, write_transformers
from uniperceiver.files import atomic_folder, vacant_folder
from uniperceiver.loading import storage
from uniperceiver.loading.locating import Source, find_folder
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.model_card import write_task_card
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import TaskCard
from uniperceiver.model.encoder import evaluating
from uniperceiver.moe import Decision, FusedExperts
from uniperceiver.segments import Route
from uniperceiver.tasks import TASK_TYPES, task_class

_WRITERS = {"transformers": write_transformers, "peft": write_peft}


class Shipped(NamedTuple):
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
    format: Literal["transformers", "peft"] = "transformers",
) -> Shipped:
    """Write a task as a checkpoint of the starting model's own class, or as a LoRA adapter to that model."""
    if format not in _WRITERS:
        raise InputError(f"Unknown format {format!r}. {suggest(format, _WRITERS)}")
    out, folder = vacant_folder(out), find_folder(model)
    config, source = storage.read_config(folder), Source.of(storage.lineage(folder)[-1])
    taught = [card for card in config.tasks if config.experts.stages and config.experts.stages_of(card.route_name)]
    if source is None or not taught or config.experts.folded:
        raise InputError(
            f"{model} is not an outside model with low-rank experts, so it has no form in {format}. The adapt/ recipes "
            "make such models; `export` without --format writes any model as ONNX."
        )
    card = _choose(taught, task)
    loaded = UniPerceiver.from_pretrained(folder)
    _check_only_experts_differ(folder, loaded)
    routes = task_class(TASK_TYPES[card.kind], config)(
        card, config, UniPerceiverProcessor.from_pretrained(folder)
    ).routes()
    with evaluating(loaded):
        updates = _updates(loaded, routes)
    with atomic_folder(out) as temporary:
        _WRITERS[format](temporary, source, updates)
        write_task_card(temporary, card, source.id, format)
    return Shipped(card.name, source.id, len(updates), max(len(a) for a, _ in updates.values()), card.prompt)


def _choose(taught: list[TaskCard], name: str | None) -> TaskCard:
    chosen = [card for card in taught if name in (None, card.name) and card.kind in TASK_TYPES]
    if len(chosen) != 1:
        raise InputError(f"Name the task to export with --as. {suggest(name or '', (card.name for card in taught))}")
    return chosen[0]


def _check_only_experts_differ(folder: Path, model: UniPerceiver) -> None:
    for name in storage.read_tensors(folder / storage.WEIGHTS)[0]:
        role = model.roles[name]
        if role.expert is None and role.place not in ("gates", "scoring"):
            raise InputError(f"{folder} differs from its starting model in {name}, which an export cannot carry.")


def _updates(model: UniPerceiver, routes: list[Route]) -> Updates:
    config, choices = model.config, model.encoder.gates(routes).choices
    updates: dict[str, tuple[Tensor, Tensor]] = {}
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
                    updates |= their_layers(config, tower, layer, part, *projection.factors(decision))
    return updates
