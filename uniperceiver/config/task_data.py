"""From a task's data keys to its training, validation and test records."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yacs.config import CfgNode

from uniperceiver.config.load import data_path
from uniperceiver.data.digits import write_digit_scenes
from uniperceiver.data.records import Record, Source
from uniperceiver.data.splits import hold_out
from uniperceiver.errors import InputError
from uniperceiver.tasks import Task

BUILTIN = {"builtin:scenes": "scenes.jsonl", "builtin:digits": "digits.jsonl"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    train: Sequence[Record]
    val: Sequence[Record]
    test: Sequence[Record]
    """What the final scores are taken on: the validation records, where there is no test split."""

    def all(self) -> list[Record]:
        return [*self.train, *self.val, *self.test]


def read_splits(config: CfgNode, name: str, kind: type[Task], *, training: bool) -> Splits:
    """Only what the run will use is read, so evaluating needs no training files."""
    keys = config.TASKS[name]
    own_data, own_media = (keys.DATA, keys.MEDIA) if keys.DATA else (config.DATA, keys.MEDIA or config.MEDIA)
    known: dict[tuple[str, str | None, str | None], list[Record]] = {}

    def read(data: str | None, media: str | None, split: str | None) -> list[Record]:
        if data is None:
            raise InputError(f"Set DATA, or TASKS.{name}.DATA, to an annotation file or a folder of class folders.")
        if (data, media, split) not in known:
            source = Source(
                _locate(config, data),
                data_path(config, media),
                split,
                dict(keys.COLUMNS),
                data_path(config, keys.LABEL_NAMES),
            )
            try:
                known[data, media, split] = kind.read(source)
            except InputError as error:
                hint = (
                    "" if source.path.exists() else f" Relative paths start at DATA_ROOT, which is {config.DATA_ROOT}."
                )
                raise InputError(f"TASKS.{name}: {error}{hint}") from error
        return known[data, media, split]

    def held_out(part: str) -> list[Record]:
        data, media, split = (keys[f"{part.upper()}_{key}"] for key in ("DATA", "MEDIA", "SPLIT"))
        if data is not None or split is not None:
            return read(data or own_data, media or own_media, split)
        if own_data is None or (part == "test" and keys.VAL_DATA is not None):
            return []  # With held-out data in a file of its own, DATA holds no test split, and may be absent.
        return [record for record in read(own_data, own_media, None) if record.split == part]

    def training_records() -> list[Record]:
        records = read(own_data, own_media, keys.TRAIN_SPLIT)
        if keys.TRAIN_SPLIT is not None:
            return records
        marked = [record for record in records if record.split == "train"]
        if marked:
            return marked
        taken = {record.file or record.texts for part in ("val", "test") for record in held_out(part)}
        return [
            record
            for record in records
            if record.split not in ("val", "test") and (record.file or record.texts) not in taken
        ]

    trained = keys.WEIGHT > 0
    test = held_out("test") if config.EVAL.SPLIT == "test" else []
    needs_val = not test or (training and config.SOLVER.EVAL_PERIOD > 0)
    val = held_out("val") if needs_val else []
    train = training_records() if trained and training else []
    if not trained and not (val or test):
        test = read(own_data, own_media, None)
    elif trained and needs_val and not val and keys.VAL_FRACTION and (training or own_data):
        kept, val = hold_out(train or training_records(), keys.VAL_FRACTION)
        train = kept if training else []
        logger.info("%s has no validation split, so %d of its records are held out as one.", name, len(val))
    if trained and training and not train:
        raise InputError(
            f"TASKS.{name} has no records to train on. Check TRAIN_SPLIT, or set WEIGHT 0 to only score it."
        )
    if keys.TRAIN_FRACTION < 1:
        train = hold_out(train, keys.TRAIN_FRACTION, most=len(train))[1] or train
    return Splits(train, val, test or val)


def _locate(config: CfgNode, data: str) -> Path:
    if data in BUILTIN:
        write_digit_scenes(Path(config.OUTPUT_DIR).expanduser() / "data")
        return Path(config.OUTPUT_DIR).expanduser() / "data" / BUILTIN[data]
    path = data_path(config, data)
    assert path is not None
    return path
