"""From the tasks' data keys to their training, validation and test records."""

import logging
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from uniperceiver.config.load import Config, data_path
from uniperceiver.data.digits import write_digit_scenes, write_warped_digits
from uniperceiver.data.records import Record, Source
from uniperceiver.data.splits import content, hold_out, share_of
from uniperceiver.errors import InputError, suggest
from uniperceiver.inputs.stills import check_media
from uniperceiver.seeding import derive_seed
from uniperceiver.tasks import Task

BUILTIN = {"builtin:scenes": "scenes.jsonl", "builtin:digits": "digits.jsonl", "builtin:warped": "warped/digits.jsonl"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    train: Sequence[Record]
    val: Sequence[Record]
    test: Sequence[Record]
    """What the final scores are taken on: the validation records, where there is no test split."""
    pool: Sequence[Record] = ()
    """The training records before any were held out or left out. Evaluation reads them only to hold some out."""
    picked: bool = False
    """Whether `val` was picked from the pool here, rather than given by the data."""


def content_digest(record: Record) -> int:
    """Stands for a record's file or text, wherever the data lie."""
    return derive_seed(*(record.texts if record.file is None else record.file.parts[-2:]))


def read_splits(
    config: Config, task_types: Mapping[str, type[Task]], *, training: bool, held: Mapping[str, Set[int]] | None = None
) -> dict[str, Splits]:
    """Only what the run will use is read, so evaluating on a given split needs no training files.

    `held` has, by task, the `content_digest` of what an earlier start of the run held out. That choice stands.
    """
    for name, keys in config.TASKS.items():
        if keys.TYPE not in task_types:
            raise InputError(
                f"TASKS.{name}.TYPE cannot be {keys.TYPE!r}. {suggest(keys.TYPE, task_types)} "
                "A task of your own needs --plugin."
            )
    splits = {
        name: _read_task(config, name, task_types[keys.TYPE], training, (held or {}).get(name))
        for name, keys in config.TASKS.items()
    }
    # What is held out for one task must not be learned through another.
    picked = {content(record) for each in splits.values() if each.picked for record in each.val}
    for name, each in splits.items():
        keys = config.TASKS[name]
        if training and keys.WEIGHT > 0:
            kept = [record for record in each.pool if content(record) not in picked]
            if not kept:
                raise InputError(
                    f"TASKS.{name} has no records to train on. Check TRAIN_SPLIT, or set WEIGHT 0 to only score it."
                )
            splits[name] = replace(each, train=share_of(kept, keys.TRAIN_FRACTION))
    learned = {content(record) for each in splits.values() for record in each.train}
    for name, each in splits.items():
        scored = {content(record) for record in (*each.val, *each.test)}
        if seen := len(scored & learned):
            logger.warning(
                "%d of the %d samples that %s is scored on are trained on too, which flatters it.",
                seen,
                len(scored),
                name,
            )
    return splits


def _read_task(config: Config, name: str, kind: type[Task], training: bool, held: Set[int] | None) -> Splits:
    keys, read = config.TASKS[name], _reader(config, name, kind)
    data, media = (keys.DATA, keys.MEDIA) if keys.DATA else (config.DATA, keys.MEDIA or config.MEDIA)

    def given(part: str) -> list[Record]:
        its_data, its_media, split = (keys[f"{part.upper()}_{key}"] for key in ("DATA", "MEDIA", "SPLIT"))
        if its_data is not None or split is not None:
            return read(its_data or data, its_media or media, split)
        if data is None or (part == "test" and keys.VAL_DATA is not None):
            return []  # With held-out data in a file of its own, DATA holds no test split, and may be absent.
        return [record for record in read(data, media, None) if record.split == part]

    def training_pool() -> list[Record]:
        records = read(data, media, keys.TRAIN_SPLIT)
        if keys.TRAIN_SPLIT is not None:
            return records
        unmarked = [record for record in records if record.split not in ("train", "val", "test")]
        if marked := [record for record in records if record.split == "train"]:
            if stray := [record for record in unmarked if not str(record.split).endswith("_mismatched")]:
                logger.warning("%s leaves out %d records in no split, such as %s.", name, len(stray), stray[0].origin)
            return marked
        taken = {content(record) for part in ("val", "test") for record in given(part)}
        return [record for record in unmarked if content(record) not in taken] or unmarked

    trained, validates = keys.WEIGHT > 0, config.SOLVER.EVAL_PERIOD != 0
    test = given("test") if config.EVAL.SPLIT == "test" else []
    needs_val = not test or (training and validates)
    val = given("val") if needs_val else []
    if training and trained and kind.need == "question" and val and not any(record.answers for record in val):
        raise InputError(f"{val[0].origin}: these questions have no answers, so they cannot validate. Use TEST_DATA.")
    if not trained:
        return Splits((), val, test or val or read(data, media, None))
    if val or not needs_val or not keys.VAL_FRACTION:
        return Splits((), val, test or val, training_pool() if training else ())
    if not training and not validates and given("test"):
        logger.warning(
            "%s has no validation split. Unless it was trained with EVAL.SPLIT val, it has seen these.", name
        )
    pool = training_pool()
    val = [record for record in pool if content_digest(record) in held] if held else []
    val = list(filter(_is_readable, val or hold_out(pool, keys.VAL_FRACTION)))
    logger.info("%s has no validation split, so %d of its records are held out as one.", name, len(val))
    return Splits((), val, test or val, pool, picked=True)


def _reader(
    config: Config, name: str, kind: type[Task]
) -> Callable[[str | None, str | None, str | None], list[Record]]:
    keys = config.TASKS[name]

    @cache
    def read(data: str | None, media: str | None, split: str | None) -> list[Record]:
        if data is None:
            raise InputError(
                f"Set DATA, or TASKS.{name}.DATA, to an annotation file, a folder of class folders or shards."
            )
        path, names = _locate(config, data), data_path(config, keys.LABEL_NAMES)
        try:
            return kind.read(Source(path, data_path(config, media), split, dict(keys.COLUMNS), names, keys.ENCODING))
        except InputError as error:
            # A pattern of shards never exists itself, and a fault within a shard is no matter of paths.
            is_lost = not path.exists() and "does not exist" in str(error)
            hint = f" Relative paths start at DATA_ROOT, now {config.DATA_ROOT!r}." if is_lost else ""
            raise InputError(f"TASKS.{name}: {error}{hint}") from error

    return read


def builtin_data(config: Config) -> set[str]:
    named = [config.DATA, *(keys[key] for keys in config.TASKS.values() for key in ("DATA", "VAL_DATA", "TEST_DATA"))]
    return BUILTIN.keys() & named


def write_builtin_data(config: Config) -> None:
    """Ahead of reading, so that one rank does it for all."""
    for data in builtin_data(config):
        _locate(config, data)


def _locate(config: Config, data: str) -> Path:
    if data in BUILTIN:
        folder = Path(config.OUTPUT_DIR).expanduser() / "data"
        write_digit_scenes(folder)
        if data == "builtin:warped":
            write_warped_digits(folder / "warped")
        return folder / BUILTIN[data]
    path = data_path(config, data)
    assert path is not None
    return path


def _is_readable(record: Record) -> bool:
    """An unreadable file is left to training, which skips and counts it. In evaluation it would end the run."""
    try:
        if record.file is not None:
            check_media(record.file)
    except InputError:
        return False
    return True
