"""From the `MOE` keys to a model's experts, and to the tasks that its gates know."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from uniperceiver.config.load import Config
from uniperceiver.errors import InputError, suggest
from uniperceiver.model import ExpertConfig, ModelConfig, TaskCard
from uniperceiver.model.config import BASE, MODALITIES

_EVERY = {"all": 1, "every_other": 2, "every_fourth": 4}

logger = logging.getLogger(__name__)


def describe_experts(
    config: Config, model: ModelConfig, start: ModelConfig, cards: Sequence[TaskCard], *, adapts: bool, training: bool
) -> ExpertConfig:
    """`model` is the `start` model with the config's keys applied. `adapts` says that `start` comes with weights."""
    trained = [card for card in cards if config.TASKS[card.name].WEIGHT > 0]
    experts = replace(model.experts, layers=_layers(config, model, start), towers=_towers(config, model, start))
    if experts.merges and not start.experts.merges:
        experts = _with_defaults(config, experts, from_original=bool(config.MODEL.WEIGHTS) and not adapts)
    if start.experts.stages:
        experts = _as_before(config, experts, start.experts)
    elif experts.rank and experts.router == "none":
        raise InputError("MOE.RANK needs a MOE.ROUTER: attribute, modality or task.")
    was_trained_whole = start.experts.rank and not start.experts.stages
    if experts.rank and adapts and not was_trained_whole:  # `build_model` then freezes all that `start` came with.
        return _with_stage(experts, start, trained) if training else start.experts
    if was_trained_whole and training and config.MOE.RANK:
        raise InputError(
            f"The low-rank experts of {config.MODEL.WEIGHTS} were trained from scratch and serve all its tasks, so no "
            "stage can be added. To train all its weights, which may make it forget, set MOE.RANK null."
        )
    if not experts.rank and model.image.tower and model.text.tower and experts.router not in ("none", "modality"):
        raise InputError(
            f"MOE.ROUTER {experts.router} has nothing to route: each modality has a pretrained tower. "
            "Set MOE.RANK to give those low-rank experts, or MOE.ROUTER none."
        )
    return replace(experts, tasks=_known_tasks(start, cards, trained) if experts.router == "task" else ())


def _with_defaults(config: Config, experts: ExpertConfig, *, from_original: bool) -> ExpertConfig:
    """For new merged experts. A checkpoint of the original holds whole ones, and only their gate has an activation."""
    if config.MOE.BASE is None:
        experts = replace(experts, base=not (from_original or experts.gate_activation))
    return experts if config.MOE.NOISE is not None else replace(experts, noise=0.0 if experts.has_base else 1.0)


def _layers(config: Config, model: ModelConfig, start: ModelConfig) -> tuple[int, ...]:
    layers = config.MOE.LAYERS
    if layers is None:
        layers = start.experts.layers or ("all" if model.experts.rank else "every_other")
    if layers == "last_quarter":
        layers = range(model.depth * 3 // 4, model.depth)
    elif isinstance(layers, str):
        layers = range(0, model.depth, _EVERY[layers])
    return () if model.experts.router == "none" else tuple(layers)


def _towers(config: Config, model: ModelConfig, start: ModelConfig) -> tuple[str, ...]:
    """An image tower before a connector gets none unless it is named, so that its output can be cached."""
    if not model.experts.rank:
        if config.MOE.TOWERS:
            raise InputError("MOE.TOWERS needs a MOE.RANK above 0: only low-rank experts go into pretrained towers.")
        return start.experts.towers
    usual = ("text",) if model.image.connector else MODALITIES
    named = tuple(dict.fromkeys(model.tower_name(modality) for modality in config.MOE.TOWERS or usual))
    return start.experts.towers if start.experts.rank and not config.MOE.TOWERS else named


def _as_before(config: Config, wanted: ExpertConfig, stored: ExpertConfig) -> ExpertConfig:
    """Every stage of a model has experts of one kind, in the same places."""
    names = ("router", "num_experts", "top_k", "rank", "layers", "towers", "attention", "mlp")
    if differing := [f"MOE.{name.upper()}" for name in names if getattr(wanted, name) != getattr(stored, name)]:
        logger.info(
            "%s stay as they are in %s, whose experts the new ones join.", ", ".join(differing), config.MODEL.WEIGHTS
        )
    return replace(stored, noise=wanted.noise)


def _with_stage(experts: ExpertConfig, start: ModelConfig, trained: Sequence[TaskCard]) -> ExpertConfig:
    has_other_experts = not start.experts.stages and any(map(start.has_experts, range(start.depth)))
    if start.experts.folded or has_other_experts:
        raise InputError(
            "Low-rank experts are added to a dense model, or to the result of an earlier run with MOE.RANK. "
            f"MODEL.WEIGHTS {'is folded' if start.experts.folded else 'has experts of another kind'}."
        )
    names = tuple(card.name for card in trained if not card.route)
    for card in (card for card in trained if card.route_name not in names):
        raise InputError(f"TASKS.{card.name}.ROUTE would change the task {card.route}, which this run does not train.")
    for card in (card for card in start.tasks if card.route_name in names):
        if card.name not in (each.name for each in trained):
            raise InputError(
                f"Training {card.route} would change {card.name}, which shares its route. Rename the task."
            )
        if card.name in names:
            logger.info("Continuing the task %s of the starting model.", card.name)
    return replace(experts, tasks=(), stages=(*start.experts.stages, names))


def _known_tasks(start: ModelConfig, cards: Sequence[TaskCard], trained: Sequence[TaskCard]) -> tuple[str, ...]:
    """A new `task` router knows the starting model's tasks too, so that they keep their routes."""
    known = start.experts.tasks
    if start.experts.router != "task":
        earlier = {card.kind if card.name == BASE else card.route_name for card in start.tasks}
        known = tuple(sorted({card.name for card in trained if not card.route} | earlier))
    for card in (card for card in cards if card.route_name not in known):
        raise InputError(
            f"The task router does not know {card.route_name!r}, so TASKS.{card.name}.ROUTE must name a trained "
            f"task to borrow from. {suggest(card.route_name, known)}"
        )
    return known
