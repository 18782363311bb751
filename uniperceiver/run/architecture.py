"""From the model keys and the tasks to a `ModelConfig`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from uniperceiver.config.load import Config
from uniperceiver.config.schema import KEYS
from uniperceiver.errors import InputError
from uniperceiver.families.family import Pretrained
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import ModelConfig, TaskCard
from uniperceiver.model.config import BASE
from uniperceiver.run.build_experts import describe_experts


def describe_model(
    config: Config, start: Pretrained, cards: Sequence[TaskCard], tokenizer: TextTokenizer, *, training: bool = True
) -> ModelConfig:
    """The starting model's architecture, with the keys that are given, the tokenizer's ids and the tasks."""
    model = before = start.config
    for name, key in KEYS.items():
        value = reduce(getattr, name.split("."), config)
        if key.field and value is not None and name != "MOE.LAYERS":
            model = _with(model, key.field.split("."), value)
    if start.tokenizer is None:
        ids = tokenizer.format
        model = replace(
            model, text=replace(model.text, vocab_size=len(tokenizer), end_id=ids.end_id, marker_id=ids.marker_id)
        )
    experts = describe_experts(config, model, before, cards, adapts=bool(start.weights), training=training)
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
        untouched = [replace(card, name=card.kind) for card in untouched if card.kind not in by_name]
    elif not untouched and not start.experts.stages:
        untouched = [replace(card, name=BASE, route="") for card in start.tasks]
    return (*by_name.values(), *untouched)


def _with(value: Any, path: Sequence[str], new: Any) -> Any:
    return replace(value, **{path[0]: _with(getattr(value, path[0]), path[1:], new)}) if path else new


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
