"""From the model and `MOE` keys and the tasks to a `ModelConfig`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from uniperceiver.config.load import Config, flatten
from uniperceiver.config.schema import KEYS, expert_layers, with_model_keys
from uniperceiver.errors import InputError, suggest
from uniperceiver.families.family import Pretrained
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading.adapters import is_adapter
from uniperceiver.model import BASE, ExpertConfig, ModelConfig, TaskCard
from uniperceiver.model.config import MODALITIES

logger = logging.getLogger(__name__)


def describe_model(
    config: Config, start: Pretrained, cards: Sequence[TaskCard], tokenizer: TextTokenizer, *, training: bool = True
) -> ModelConfig:
    """The starting model's architecture, with the keys that are given, the tokenizer's ids and the tasks."""
    before, ids = start.config, tokenizer.format
    model = with_model_keys(before, flatten(config))
    if start.tokenizer is None:
        text = replace(model.text, vocab_size=len(tokenizer), end_id=ids.end_id, marker_id=ids.marker_id)
        model = replace(model, text=text)
    experts = _describe_experts(config, model, before, cards, adapts=bool(start.weights), training=training)
    for card in cards:
        _check_task(card, model)

    trained = [card for card in cards if config.TASKS[card.name].WEIGHT > 0]
    cards = [replace(card, prompt_ids=tuple(tokenizer.encode(card.prompt))) for card in cards]
    stored = [name for name in before.temperatures if f"logit_scales.{name}" in start.weights]
    # A chat model's other tasks score words by a table, with no temperature.
    compared = [card for card in cards if not (model.chat and model.generates(card.kind))]
    model = replace(
        model,
        experts=experts,
        temperatures=tuple(dict.fromkeys([*stored, *(card.temperature_name for card in compared)])),
        tasks=_all_cards(before, cards, [card.name for card in trained], keeps_start=bool(experts.stages)),
        image=replace(model.image, max_frames=max([model.image.max_frames, *(card.clips.frames for card in cards)])),
    )
    if experts.stages:
        _check_start_is_kept(config, before, model, trained)
    else:
        model = _with_class_prompts(model, before, [card.name for card in trained if training], config.PROMPT.CLASSES)
    model.check()
    return model


def fitted_tasks(config: Config, start: Pretrained) -> set[str]:
    """The classifiers that a run adds to a model which compares pictures with texts, and whose weights it keeps."""
    model, keys = start.config, config.TASKS
    adapts = config.MODEL.WEIGHTS and start.weights and (config.MOE.RANK or model.experts.stages)
    if not adapts or model.chat or model.prompts.label or model.prompts.fc:
        return set()
    return {name for name in keys if keys[name].TYPE == "classification" and keys[name].WEIGHT}


def fit_is_enough(config: Config, start: Pretrained) -> bool:
    """Whether the run may end with the fit of its one classifier, should that have few pictures."""
    trained = {name for name, keys in config.TASKS.items() if keys.WEIGHT}
    return config.SOLVER.EPOCHS == "auto" and len(trained) == 1 and trained == fitted_tasks(config, start)


def _check_task(card: TaskCard, model: ModelConfig) -> None:
    where = f"TASKS.{card.name}"
    if card.name == BASE and (model.experts.rank or any(each.name == BASE for each in model.tasks)):
        raise InputError(f"{where}: that name stands for the starting model. Choose another.")
    if max(card.max_length, card.decoding.max_tokens * (card.kind == "caption")) > model.text.max_length:
        raise InputError(
            f"{where} has a MAX_LENGTH or DECODE.MAX_TOKENS above the model's {model.text.max_length} "
            "positions (MODEL.TEXT.MAX_LENGTH)."
        )
    if card.kind in ("caption", "vqa") and not model.text_reads_images:
        raise InputError(f"{where} needs text that reads the image, but this model's towers differ in shape.")
    if card.prompt and card.kind != "caption" and not model.chat:
        raise InputError(f"{where}.PROMPT needs a chat model, such as SmolVLM, as MODEL.WEIGHTS.")


def _check_start_is_kept(config: Config, before: ModelConfig, model: ModelConfig, trained: Sequence[TaskCard]) -> None:
    """With stages of low-rank experts, all that the starting model came with stays as it is."""
    kinds, start = {card.kind for card in before.tasks}, config.MODEL.WEIGHTS
    if kinds and (changes := [line for line in changed_keys(before, model) if not line.startswith("MOE.")]):
        raise InputError(
            f"The config would change the tasks that {start} has learned: {'; '.join(changes)}. Leave those keys out."
        )
    for card in trained if kinds and not kinds & {"caption", "vqa", "masked_words"} else ():
        if card.kind in ("caption", "vqa"):
            raise InputError(
                f"TASKS.{card.name}: {start} has never learned to write, and low-rank experts cannot teach it that. "
                "Start from a chat model, such as SmolVLM."
            )


def _all_cards(
    start: ModelConfig, cards: Sequence[TaskCard], trained: Sequence[str], *, keeps_start: bool
) -> tuple[TaskCard, ...]:
    """Prediction takes the first task that suits it, so those that this run trains go before the starting model's."""
    earlier = {card.name: card for card in start.tasks if card.name != BASE}
    own = {card.name: card for card in cards}
    if keeps_start:  # Scoring an earlier task must not change how it predicts.
        own = {name: card for name, card in own.items() if name in trained or name not in earlier}
    by_name = {name: own[name] for name in trained} | earlier | own
    untouched = [card for card in start.tasks if card.name == BASE]
    if not keeps_start:  # Its weights will change, so these abilities are no longer those of the starting model.
        untouched = [replace(card, name=card.kind, logit_bias=None) for card in untouched if card.kind not in by_name]
    elif not untouched and not start.experts.stages:
        untouched = [replace(card, name=BASE, route="") for card in start.tasks]
    return (*by_name.values(), *untouched)


def _with_class_prompts(
    model: ModelConfig, before: ModelConfig, trained: Sequence[str], count: int | None
) -> ModelConfig:
    """Label and FC prompts go to the first classification task that is trained, and else stay with their classes."""
    cards = [card for card in model.tasks if card.kind == "classification"]
    if not cards or not (model.prompts.label or model.prompts.fc):
        return model
    held = before.prompted_labels()
    owner = min(cards, key=lambda card: (card.name not in trained, bool(held) and card.labels != held))
    count = count or len(owner.labels) or model.prompts.classes
    if owner.labels and count != len(owner.labels):
        raise InputError(f"PROMPT.CLASSES is {count}, but the task {owner.name} has {len(owner.labels)} labels.")
    tasks = tuple(replace(card, class_prompts=card is owner) for card in model.tasks)
    return replace(model, tasks=tasks, prompts=replace(model.prompts, classes=count))


def changed_keys(stored: ModelConfig, described: ModelConfig) -> list[str]:
    """The keys by which a model would compute something else in evaluation than the stored one does."""
    in_training_only = ("DROP", "NOISE", "MODEL.TEMPERATURE", "MAX_FRAMES", "CAPACITY", "PRIORITY", "PADDING", "RANDOM")
    values = {
        name: [reduce(getattr, key.field.split("."), each) for each in (stored, described)]
        for name, key in KEYS.items()
        if key.field and not any(part in name for part in in_training_only)
    }
    return [f"{name}: {old} -> {new}" for name, (old, new) in values.items() if old != new]


def _describe_experts(
    config: Config, model: ModelConfig, start: ModelConfig, cards: Sequence[TaskCard], *, adapts: bool, training: bool
) -> ExpertConfig:
    """`model` is the `start` model with the config's keys applied. `adapts` says that `start` comes with weights."""
    trained = [card for card in cards if config.TASKS[card.name].WEIGHT > 0]
    usual = start.experts.layers or ("all" if model.experts.rank else "every_other")
    layers = expert_layers(usual if config.MOE.LAYERS is None else config.MOE.LAYERS, model.depth)
    experts = replace(model.experts, towers=_towers(config, model, start))
    experts = replace(experts, layers=() if experts.router == "none" else layers)
    if experts.merges and not start.experts.merges:
        # A checkpoint of the original holds whole experts, and only their gate has an activation.
        if config.MOE.BASE is None:
            experts = replace(experts, base=not ((config.MODEL.WEIGHTS and not adapts) or experts.gate_activation))
        if config.MOE.NOISE is None:
            experts = replace(experts, noise=0.0 if experts.has_base else 1.0)
    if start.experts.stages:
        experts = _as_before(config, experts, start.experts)
    elif experts.rank and experts.router == "none":
        raise InputError("MOE.RANK needs a MOE.ROUTER: attribute, modality or task.")
    was_trained_whole = start.experts.rank and not start.experts.stages
    if experts.rank and adapts and not was_trained_whole:  # `build_model` then freezes all that `start` came with.
        staged = _with_stage(experts, start, trained, config.MOE.RANK or experts.rank) if training else None
        return start.experts if staged is None else _with_segments(config, staged, model, trained)
    if config.MOE.SEGMENTS == "text":
        raise InputError("MOE.SEGMENTS text needs low-rank experts on a chat model: set MOE.RANK and MODEL.WEIGHTS.")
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
    """Every stage of a model has experts of one kind, in the same places. Only their ranks differ."""
    names = ("router", "num_experts", "top_k", "layers", "towers", "attention", "mlp")
    if differing := [f"MOE.{name.upper()}" for name in names if getattr(wanted, name) != getattr(stored, name)]:
        logger.info(
            "%s stay as they are in %s, whose experts the new ones join.", ", ".join(differing), config.MODEL.WEIGHTS
        )
    return replace(stored, noise=wanted.noise)


def _with_stage(experts: ExpertConfig, start: ModelConfig, trained: Sequence[TaskCard], rank: int) -> ExpertConfig:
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
    stage = len(start.experts.stages)
    ranks = (*map(experts.rank_of, range(stage)), rank)
    # Gates on other tasks' experts would make a task slower with each of those. An adapter is where it starts.
    apart = (*experts.apart, *[stage] * (stage > 0 and not is_adapter(start.experts)))
    return replace(experts, tasks=(), stages=(*start.experts.stages, names), ranks=ranks, apart=apart)


def _with_segments(
    config: Config, experts: ExpertConfig, model: ModelConfig, trained: Sequence[TaskCard]
) -> ExpertConfig:
    """A task that goes on, or starts from an adapter, keeps its segments. New fields take the text's alone."""
    names, stage = experts.stages[-1], len(experts.stages) - 1
    is_new = all(experts.stages_of(name) == [stage] for name in names) and (not stage or stage in experts.apart)
    suits_text = is_new and all(card.kind == "fields" for card in trained) and "image" not in experts.towers
    if config.MOE.SEGMENTS is None and not suits_text:
        return experts
    is_text = config.MOE.SEGMENTS != "all"
    if is_text and not (model.chat and "text" in experts.towers and "image" not in config.MOE.TOWERS):
        raise InputError("MOE.SEGMENTS text needs a chat model, with experts in its text tower. Or set it to all.")
    others = tuple(name for name in experts.text_only if name not in names)
    return replace(experts, text_only=others + names * is_text)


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
