"""What a model can be asked. A request whose result could not mean anything is refused, with what to do instead."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from uniperceiver.errors import InputError
from uniperceiver.fields.schema import Schema, most_values, prompt_for
from uniperceiver.generation.grammar import compile_schema
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.tiles import check_resolution
from uniperceiver.model import BASE, Decoding, Media, ModelConfig, TaskCard
from uniperceiver.model.cards import Calibration
from uniperceiver.tasks import TASK_TYPES

_CHAT = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SAMPLING = ("temperature", "top_k", "top_p")
_DECODING = ("beams", "length_penalty", "max_tokens", "no_repeat_ngram", "repetition_penalty", *_SAMPLING)
_TOKENS_PER_VALUE = 128
_CONTRASTIVE = "google/siglip-base-patch16-224"

logger = logging.getLogger(__name__)


def caveat(config: ModelConfig, kind: str, name: str | None = None) -> str | None:
    """What to tell a user who asks for a `kind` of task that the model was not trained on."""
    kinds = {card.kind for card in config.tasks if name != BASE or card.name == BASE}
    if kind in kinds or not kinds or (kind == "fields" and config.chat):
        return None
    learned = f"This model can do {', '.join(sorted(kinds))}, but"
    zero_shot = f"This model was not trained on a {kind} task, so the result is zero-shot and may be poor."
    if config.chat and kind == "retrieval":
        raise InputError(f"{learned} has not learned to match. Use {_CONTRASTIVE}, or teach it with adapt/search.")
    # An encoded vocabulary comes from the encoder itself, and a user's own kind of task may have trained anything.
    if config.text_reads_images and (config.vocabulary == "encoded" or kinds - TASK_TYPES.keys()):
        return zero_shot
    writes = kinds & {"caption", "masked_words"}
    if kind in ("caption", "masked_words") and not writes:
        raise InputError(f"{learned} has never learned to write. Use a model such as {_CHAT}, or train a caption task.")
    if kind == "vqa" and "masked_words" not in kinds:
        advice = f"Use a model such as {_CHAT}, or train a vqa task."
        if not writes:
            raise InputError(f"{learned} has not learned to answer. {advice}")
        return f"{learned} has not learned to answer, so its zero-shot answers mean nothing. {advice}"
    return zero_shot


def require_chat(config: ModelConfig) -> None:
    if not config.chat:
        raise InputError(
            f"This model has no chat template, so it can neither chat nor extract. Use a model such as {_CHAT}."
        )


def with_schema(config: ModelConfig, card: TaskCard, schema: Schema | None) -> TaskCard:
    """What a task has learned of its own confidence holds for its own schema only."""
    if schema is None and not card.schema:
        raise InputError(
            "This model has been taught no fields. Name them with --schema, or teach it with adapt/fields."
        )
    if schema is None or (card.schema and schema == json.loads(card.schema)):
        return card
    compile_schema(schema)
    # An untaught model may never close a text, and would then take minutes to reach its last position.
    room = max(_TOKENS_PER_VALUE * most_values(schema, schema), 2 * _TOKENS_PER_VALUE)
    decoding = Decoding(max_tokens=int(min(room, config.text.max_length)))
    return replace(
        card,
        schema=json.dumps(schema),
        prompt=prompt_for(schema),
        calibration=Calibration(),
        trained_on=(),
        has_known_values=False,
        decoding=decoding,
    )


def with_prompt(config: ModelConfig, card: TaskCard, prompt: str | None) -> TaskCard:
    """An instruction to an untaught model may be about small print, so it gets the detail that a question would."""
    if prompt is None:
        return card
    if not (config.chat or card.prompt):
        raise InputError(f"This model has never seen a prompt, so it cannot follow one. Use a model such as {_CHAT}.")
    resolution = config.card("vqa", name=BASE).resolution if card.name == BASE else card.resolution
    return replace(card, prompt=prompt, resolution=resolution)


def with_options(config: ModelConfig, format: ImageFormat, card: TaskCard, given: Mapping[str, Any]) -> TaskCard:
    """With those of the arguments of `Predictor.caption` that are not None."""
    changes = {name: given[name] for name in _DECODING if given.get(name) is not None}
    if changes and not config.generates(card.kind):
        raise InputError(f"This model chooses among answers, so {next(iter(changes))} has no effect. Leave it out.")
    if changes.keys() & set(_SAMPLING):
        changes = {"sample": True, "beams": 1} | changes
    card = replace(card, decoding=replace(card.decoding, **changes))
    if given["resolution"] is None:
        return card
    if not config.chat:
        raise InputError(f"This model sees one view of each picture. For a resolution, use one such as {_CHAT}.")
    check_resolution(given["resolution"], format, "The resolution")
    return replace(card, resolution=given["resolution"], enlarge=True)


def warn_if_media_differ(config: ModelConfig, name: str | None, media: Media | None) -> None:
    """A model with a retrieval task for images and another for clips may read a text differently in each."""
    if media not in (None, "image", "video"):
        raise InputError(f"media is {media!r}, but must be 'image' or 'video'.")
    images, clips = config.card("retrieval", "image", name), config.card("retrieval", "video", name)
    by_task = config.experts.router == "task" or config.experts.stages
    if media is None and by_task and images.route_name != clips.route_name:
        logger.warning(
            "These vectors are those of %s, for images. To compare them with clips, add media='video'.", images.name
        )
