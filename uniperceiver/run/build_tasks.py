"""From a task's keys to its card and options."""

from dataclasses import replace

from uniperceiver.config.load import Config
from uniperceiver.errors import InputError
from uniperceiver.metrics.coco_toolkit import TOOLKIT_METRICS, check_toolkit
from uniperceiver.model import Clips, Decoding, ModelConfig, TaskCard
from uniperceiver.model.cards import Media
from uniperceiver.processing.augment import Augment
from uniperceiver.tasks import TaskOptions


def build_card(
    name: str, keys: Config, media: Media, labels: tuple[str, ...], start: ModelConfig, crop: float = 1.0
) -> TaskCard:
    """Keys that are not given follow the nearest task of the `start` model, where that has any."""
    video, where = keys.VIDEO, f"TASKS.{name}"
    stored = next((card for card in start.tasks if card.name == name and card.kind == keys.TYPE), None)
    nearest = stored or start.card(keys.TYPE, media)
    if nearest.name not in (card.name for card in start.tasks):
        nearest = replace(nearest, crop=crop)
    if keys.LABEL_TEXTS and len(keys.LABEL_TEXTS) != len(keys.LABELS):
        raise InputError(f"{where}.LABEL_TEXTS needs one entry for each of the {len(keys.LABELS)} in LABELS.")
    if len(set(labels)) < len(labels):
        raise InputError(f"{where}.LABELS holds {max(labels, key=labels.count)!r} twice.")
    if keys.TYPE == "classification" and "{}" not in (keys.TEMPLATE or "{}"):
        raise InputError(f"{where}.TEMPLATE needs a {{}} where the class name goes.")
    if video.CROPS == 2:
        raise InputError(f"{where}.VIDEO.CROPS must be 1 or 3.")
    clips = Clips(video.FRAMES or 4, video.STRIDE, video.VIEWS, video.INTERLEAVE, video.CONSECUTIVE, video.CROPS)
    return TaskCard(
        name,
        keys.TYPE,
        media,
        route=keys.ROUTE or (stored.route if stored else ""),
        temperature=keys.TEMPERATURE or nearest.temperature,
        labels=labels,
        label_texts=tuple(keys.LABEL_TEXTS) or (stored.label_texts if stored and stored.labels == labels else ()),
        template=keys.TEMPLATE or (stored.template if stored else TaskCard.template),
        max_length=keys.MAX_LENGTH,
        crop=keys.CROP or nearest.crop,
        clips=clips if media == "video" else Clips(),
        decoding=Decoding(keys.DECODE.BEAMS, keys.DECODE.LENGTH_PENALTY, keys.DECODE.MAX_TOKENS),
    )


def build_options(name: str, keys: Config) -> TaskOptions:
    augment = keys.AUGMENT
    if unknown := set(keys.EXTRA_METRICS) - set(TOOLKIT_METRICS):
        raise InputError(f"TASKS.{name}.EXTRA_METRICS may hold METEOR and SPICE, not {unknown.pop()}.")
    if keys.EXTRA_METRICS:
        check_toolkit(keys.EXTRA_METRICS)  # Now, rather than when training is over.
    try:
        transforms = Augment(
            augment.MIN_SCALE, augment.FLIP, augment.COLOR_JITTER, augment.AUTO_AUGMENT or "", augment.ERASE
        )
    except InputError as error:
        raise InputError(f"TASKS.{name}.AUGMENT: {error}") from error
    return TaskOptions(
        label_smoothing=keys.LABEL_SMOOTHING,
        augment=transforms,
        mixup=augment.MIXUP,
        cutmix=augment.CUTMIX,
        mix_probability=augment.MIX_PROBABILITY,
        mix_switch=augment.MIX_SWITCH,
        random_frame_offset=keys.VIDEO.RANDOM_OFFSET,
        candidates=keys.CANDIDATES,
        captions_per_image=keys.CAPTIONS_PER_IMAGE,
        mask_rate=keys.MASK_RATE,
        max_answers=keys.MAX_ANSWERS,
        eval_batch_size=keys.EVAL_BATCH_SIZE,
        extra_metrics=tuple(keys.EXTRA_METRICS),
    )
