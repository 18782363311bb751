"""From the tasks' keys and records to the tasks. Their data decide the length of replies and the resolution."""

import heapq
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from uniperceiver.config.load import Config, from_keys
from uniperceiver.config.schema import TASK_KEYS
from uniperceiver.data import Record
from uniperceiver.data.records import dominant_class
from uniperceiver.data.splits import evenly_spaced
from uniperceiver.errors import InputError
from uniperceiver.families.family import Pretrained
from uniperceiver.fields.confidence import read_known
from uniperceiver.fields.schema import conform
from uniperceiver.inputs.augment import Augment
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.images import load_image
from uniperceiver.inputs.pages import pages_of
from uniperceiver.inputs.tiles import check_resolution, most_detail, tiles_across
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.metrics.coco_toolkit import TOOLKIT_METRICS, check_toolkit
from uniperceiver.model import BASE, Clips, Decoding, Media, ModelConfig, TaskCard
from uniperceiver.run.architecture import describe_model, fitted_tasks
from uniperceiver.run.build_model import build_tokenizer
from uniperceiver.run.fields import with_schema
from uniperceiver.run.label_sets import apply_label_set
from uniperceiver.run.splits import Splits, is_readable
from uniperceiver.tasks import Fields, Task, TaskData, TaskOptions, task_class
from uniperceiver.tasks.base import media_of
from uniperceiver.tasks.replies import Replying

LEAST_MAX_TOKENS = 24
FEW_CAPTIONS = 5000
_LEAST_CHAT_TOKENS = 256
_FIELDS_ZOOM = 1.25
"""Small print is read better if each of a tile's tokens has fewer letters to hold."""
_MEASURED = 200
"""Texts or pictures."""

logger = logging.getLogger(__name__)


def build_tasks(
    config: Config,
    start: Pretrained,
    splits: Mapping[str, Splits],
    task_types: Mapping[str, type[Task]],
    *,
    training: bool,
    begun: UniPerceiverProcessor | None = None,
) -> tuple[ModelConfig, UniPerceiverProcessor, list[TaskData]]:
    """The tasks, with the architecture and the processor, which depend on their labels and texts.

    `begun` is the processor that an earlier start of the run made.
    """
    kinds = {name: task_class(task_types[keys.TYPE], start.config) for name, keys in config.TASKS.items()}
    options = {name: build_options(name, keys) for name, keys in config.TASKS.items()}
    cards, splits = [], dict(splits)
    fitted = {card.name for card in (begun or start).config.tasks if card.fitted}
    fitted |= fitted_tasks(config, start) if training and not begun else set()
    for name, keys in config.TASKS.items():
        media = media_of([*splits[name].train, *splits[name].test])
        earlier = next((card for card in start.config.tasks if card.name == name), None)
        stored = start.config.cards(keys.TYPE, media, name if earlier else None)[0]
        labels = tuple(keys.LABELS)
        if not labels and not (keys.TYPE == "vqa" and kinds[name].replies_in_words):
            labels = _find_labels(name, kinds[name], splits[name], options[name], stored)
        card = build_card(config, name, media, labels, start)
        card = with_schema(card, config, splits[name], start.config) if keys.TYPE == "fields" else card
        card = _with_resolution(card, keys, start, splits[name], begun.config if begun else start.config)
        card = replace(card, familiarity=earlier.familiarity if earlier else ())
        card = replace(card, fitted=name in fitted and card.kind == "classification")
        cards.append(replace(card, trained_on=_trained_on(name, splits[name], earlier)))
        if keys.LABEL_SET:
            cards[-1], splits[name] = apply_label_set(config, cards[-1], splits[name], start.tokenizer)
    texts = chain.from_iterable(kinds[card.name].texts(card, splits[card.name].train) for card in cards)
    tokenizer = begun.tokenizer if begun and start.tokenizer is None else build_tokenizer(config, start, texts)
    for at, card in enumerate(cards):
        if start.config.generates(card.kind) and config.TASKS[card.name].DECODE.MAX_TOKENS is None:
            cards[at] = _with_room_for(card, splits[card.name].train, tokenizer, start.config)
    architecture = describe_model(config, start, cards, tokenizer, training=training)
    if begun and (stages := begun.config.experts).stages == architecture.experts.stages:  # Its checkpoints have these.
        experts = replace(architecture.experts, ranks=stages.ranks, apart=stages.apart)
        architecture = replace(architecture, experts=experts)
    processor = UniPerceiverProcessor(replace(start.image_format, size=architecture.image.size), tokenizer)

    tasks = []
    for name, keys in config.TASKS.items():
        task = kinds[name](architecture.card(keys.TYPE, name=name), architecture, processor, options[name])
        data = splits[name]
        if isinstance(task, Fields) and not data.train:
            task.known = read_known(start.folder and start.folder.parent, [task.card]).get(name)
        samples = task.samples(data.train)
        if data.train and not samples:
            raise InputError(f"TASKS.{name}: none of its {len(data.train)} training records can be used.")
        if isinstance(task, Replying):
            for record in chain(samples, data.val, data.test):
                task.check_fits(record)
        _warn_of_texts(task, samples)
        _warn_of_samples(task, keys, start, samples)
        if len(task.card.labels) == 1:
            raise InputError(f"TASKS.{name} has only one label to choose, {task.card.labels[0]!r}. It needs two.")
        val = evenly_spaced(data.val, keys.VAL_LIMIT) if config.SOLVER.EVAL_PERIOD != 0 and not data.by_folds else ()
        test = data.test or [record for record in samples if data.by_folds and is_readable(record)]
        size = _batch_size(architecture, len(samples)) if keys.BATCH_SIZE == "auto" else keys.BATCH_SIZE
        tasks.append(
            TaskData(task, samples, val, test, keys.WEIGHT, size, keys.LOSS_WEIGHT, keys.BALANCE, data.by_folds)
        )
    return architecture, processor, tasks


def _batch_size(model: ModelConfig, samples: int) -> int:
    """Search gains from many negatives, which are cheap only where no picture needs a backward pass."""
    most = 256 if model.image.tower and model.states_layer("image") is None else 32
    return min(max(samples // 10, 8), most)


def _with_resolution(card: TaskCard, keys: Config, start: Pretrained, splits: Splits, before: ModelConfig) -> TaskCard:
    """A task that goes on keeps its resolution. A new one follows its data, if the starting model would use tiles."""
    where, format = f"TASKS.{card.name}.RESOLUTION", start.image_format
    is_cropped = card.crop < 1 or from_keys(Augment, keys.AUGMENT) != Augment()
    if keys.RESOLUTION is not None:
        if not (start.config.chat and start.config.generates(card.kind)):
            raise InputError(f"{where} needs a chat model, such as SmolVLM, as MODEL.WEIGHTS.")
        check_resolution(keys.RESOLUTION, format, where)
        if is_cropped and format.size < keys.RESOLUTION:
            raise InputError(f"{where} must be {format.size}, which is one view, where CROP or AUGMENT is set.")
        return replace(card, resolution=keys.RESOLUTION, enlarge=True)
    for earlier in before.tasks:
        if (earlier.name, earlier.kind) == (card.name, card.kind):
            return replace(card, resolution=earlier.resolution, enlarge=earlier.enlarge)
    if start.config.chat and card.kind in ("vqa", "fields") and not is_cropped:
        return with_resolution_for(card, splits.train or splits.test, format, most_detail(format))
    return card


def build_card(config: Config, name: str, media: Media, labels: tuple[str, ...], source: Pretrained) -> TaskCard:
    """Keys that are not given follow the nearest task of the starting model, where that has any."""
    keys, start, where = config.TASKS[name], source.config, f"TASKS.{name}"
    stored = next((card for card in start.tasks if card.name == name and card.kind == keys.TYPE), None)
    nearest = stored or start.cards(keys.TYPE, media)[0]
    worded = stored or next((card for card in start.tasks if card.name == BASE and card.kind == keys.TYPE), None)
    if nearest.name not in (card.name for card in start.tasks):
        nearest = replace(nearest, crop=source.image_format.crop)
    if keys.LABEL_TEXTS and len(keys.LABEL_TEXTS) != len(keys.LABELS):
        raise InputError(f"{where}.LABEL_TEXTS needs one entry for each of the {len(keys.LABELS)} in LABELS.")
    if len(set(labels)) < len(labels):
        raise InputError(f"{where}.LABELS holds {max(labels, key=labels.count)!r} twice.")
    if keys.TYPE == "classification" and "{}" not in (keys.TEMPLATE or "{}"):
        raise InputError(f"{where}.TEMPLATE needs a {{}} where the class name goes.")
    is_default = all(value == TASK_KEYS[f"DECODE.{key}"].default for key, value in keys.DECODE.items())
    if keys.TYPE == "vqa" and not start.chat and not is_default:
        raise InputError(f"{where}.DECODE has no effect, since only a chat model such as SmolVLM writes its answers.")
    if start.chat and (keys.AUGMENT.MIXUP or keys.AUGMENT.CUTMIX):
        raise InputError(f"{where}.AUGMENT cannot mix samples for a chat model, which writes one class name for each.")
    if keys.VIDEO.CROPS == 2:
        raise InputError(f"{where}.VIDEO.CROPS must be 1 or 3.")
    longest = config.MODEL.TEXT.MAX_LENGTH or start.text.max_length
    longest = min(longest, TaskCard.max_length) if keys.TYPE == "masked_words" else longest  # That of its passages.
    clips = replace(from_keys(Clips, keys.VIDEO), frames=keys.VIDEO.FRAMES or 4)
    max_tokens = keys.DECODE.MAX_TOKENS or (stored.decoding.max_tokens if stored else LEAST_MAX_TOKENS)
    decoding = replace(from_keys(Decoding, keys.DECODE), max_tokens=max_tokens)
    return TaskCard(
        name,
        keys.TYPE,
        media,
        route=keys.ROUTE or (stored.route if stored else ""),
        temperature=keys.TEMPERATURE or nearest.temperature,
        labels=labels,
        label_texts=tuple(keys.LABEL_TEXTS) or (stored.label_texts if stored and stored.labels == labels else ()),
        template=keys.TEMPLATE or (worded.template if worded else TaskCard.template),
        max_length=keys.MAX_LENGTH or longest,
        crop=keys.CROP or nearest.crop,
        clips=clips if media == "video" else next((card.clips for card in start.tasks if card.name == BASE), Clips()),
        decoding=replace(decoding, beams=1) if keys.TYPE == "fields" else decoding,
        dtype=keys.DTYPE or (stored.dtype if stored else "float32"),
        prompt=keys.PROMPT if keys.PROMPT is not None else worded.prompt if worded else "",
    )


def build_options(name: str, keys: Config) -> TaskOptions:
    if unknown := set(keys.EXTRA_METRICS) - set(TOOLKIT_METRICS):
        raise InputError(f"TASKS.{name}.EXTRA_METRICS may hold METEOR and SPICE, not {unknown.pop()}.")
    if keys.EXTRA_METRICS:
        check_toolkit(keys.EXTRA_METRICS)  # Now, rather than when training is over.
    try:
        augment = from_keys(Augment, keys.AUGMENT)
    except InputError as error:
        raise InputError(f"TASKS.{name}.AUGMENT: {error}") from error
    options = from_keys(TaskOptions, keys, keys.AUGMENT)
    return replace(options, augment=augment, random_frame_offset=keys.VIDEO.RANDOM_OFFSET)


def _trained_on(name: str, splits: Splits, earlier: TaskCard | None) -> tuple[str, ...]:
    known = earlier.trained_on if earlier else ()
    if splits.unsplit and splits.contents.of_whole(splits.test) in known:
        raise InputError(f"TASKS.{name}: the model is trained on all that it would be scored on. Give other TEST_DATA.")
    return (*known, splits.contents.of_whole(splits.pool)) if splits.train else known


def _find_labels(
    name: str, kind: type[Task], splits: Splits, options: TaskOptions, stored: TaskCard
) -> tuple[str, ...]:
    """Classes are names, which give nothing away. The answers of the scored questions would."""
    is_vqa = kind.need == "question"
    if not splits.train and stored.labels and (is_vqa or stored.name == name):
        return stored.labels
    return kind.find_labels(splits.train if is_vqa else [*splits.pool, *splits.val, *splits.test], options)


def _with_room_for(card: TaskCard, records: Sequence[Record], tokenizer: TextTokenizer, start: ModelConfig) -> TaskCard:
    """The card, able to write the longest of these replies. A chat model may go well beyond what it was taught."""
    schema = json.loads(card.schema or "{}")
    texts = (text for each in records for text in (*each.captions, *each.answers))
    objects = (json.dumps(conform(each.fields, schema, schema), ensure_ascii=False) for each in records if schema)
    largest = heapq.nlargest(_MEASURED, chain(texts, objects), key=lambda text: len(text.encode(errors="replace")))
    longest = min(max((len(tokenizer.encode(text)) + 1 for text in largest), default=0), card.max_length)
    needed = max(2 * longest, _LEAST_CHAT_TOKENS) if start.chat else longest
    most = min(max(needed, card.decoding.max_tokens), card.max_length if not start.chat else start.text.max_length)
    return replace(card, decoding=replace(card.decoding, max_tokens=most, taught_tokens=longest))


def with_resolution_for(card: TaskCard, records: Sequence[Record], format: ImageFormat, limit: int) -> TaskCard:
    """The card, with a resolution that keeps the detail of nine pictures in ten, up to the model's `limit`."""
    zoom, across = _FIELDS_ZOOM if card.kind == "fields" else 1.0, []
    for file in {file for record in evenly_spaced(records, _MEASURED) for file in record.files}:
        with suppress(InputError):  # A clip is not cut into tiles, and a bad file is reported when it is reached.
            across.append(min(tiles_across(load_image(pages_of(file)[0]), format, zoom) * format.size, limit))
    if not across:
        return card
    resolution = sorted(across)[len(across) * 9 // 10]
    # Where all fill that many tiles, a fixed size costs nothing, and other libraries can then be set to the same.
    return replace(card, resolution=resolution, enlarge=min(across) == resolution or zoom > 1)


def _warn_of_samples(task: Task, keys: Config, start: Pretrained, samples: Sequence[Record]) -> None:
    """If one class has most of them, or a captioner with no pretrained text has too few."""
    name, learns_language = task.card.name, keys.TYPE == "caption" and start.config.image.tower and not start.tokenizer
    if learns_language and 0 < (count := sum(len(record.captions) for record in samples)) < FEW_CAPTIONS:
        logger.warning(
            "%s has to learn the language itself, and %d captions are too few for that. The config adapt/captions "
            "starts from a model that can already write.",
            *(name, count),
        )
    if task.need in ("label", "labelled_text") and not keys.BALANCE and (dominant := dominant_class(samples)):
        logger.warning(
            "The class %r has %.0f%% of the training records of %s, so judge it by balanced_accuracy. "
            "TASKS.%s.BALANCE true draws every class equally often.",
            *(dominant[0], 100 * dominant[1], name, name),
        )


def _warn_of_texts(task: Task, samples: Sequence[Record]) -> None:
    """If many are cut short, or are in a script that the tokenizer can only spell in bytes."""
    tokenizer, key = task.tokenizer, f"TASKS.{task.card.name}.MAX_LENGTH"
    some, room = evenly_spaced(samples, 300), tokenizer.room(task.card.max_length)
    cuttable = [each.answers if task.replies_in_words else [each.question] for each in some]
    cuttable += [(*each.captions, " ".join(each.texts)) for each in some]
    texts = [text for own in cuttable for text in own if text]
    rows = [tokenizer.encode(text) for text in texts]
    tokens = [token for row in rows for token in row]
    fragments = {token for token in set(tokens) if "\ufffd" in tokenizer.decode([token])}
    if sum(token in fragments for token in tokens) > len(tokens) / 5:
        logger.warning(
            "The tokenizer was not made for the language of %s, and spells it in bytes: %.1f tokens to a character. "
            "A model that knows the language will learn it faster.",
            *(task.card.name, len(tokens) / sum(map(len, texts))),
        )
    # Passages are made to fit.
    if task.need != "text" and (cut := sum(len(row) > room for row in rows)):
        logger.warning("%s cuts about %d%% of its texts at %d tokens.", key, max(100 * cut // len(rows), 1), room)
