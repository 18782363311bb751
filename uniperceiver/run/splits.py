"""From the tasks' data keys to their training, validation and test records."""

import logging
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from uniperceiver import comm
from uniperceiver.config.load import Config, data_path, output_folder
from uniperceiver.data import Record, Source
from uniperceiver.data.contents import Contents, Digests, by_name, read_digests
from uniperceiver.data.digits import write_digit_scenes, write_warped_digits
from uniperceiver.data.splits import hold_out, share_of
from uniperceiver.errors import InputError, suggest
from uniperceiver.families.family import Pretrained
from uniperceiver.inputs.stills import check_media
from uniperceiver.tasks import Task
from uniperceiver.training.resume import is_checkpoint

BUILTIN = {"builtin:scenes": "scenes.jsonl", "builtin:digits": "digits.jsonl", "builtin:warped": "warped/digits.jsonl"}

TaskTypes = Mapping[str, type[Task]]

_FEW = 1000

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
    """Whether `val` is picked from the pool here, rather than given by the data."""
    unsplit: bool = False
    """Whether `test` is all the data of a task that is only scored."""
    by_folds: bool = False
    """Whether the pool is too small to spare any records, and is validated by folds."""
    contents: Contents = field(default_factory=lambda: Contents(()))

    def identifier(self, earlier: Digests) -> Callable[[Record], tuple[int, ...]]:
        """What gives the digests of a record as they are in `earlier`. The runs of an earlier release went by names."""
        return by_name if "trained" in earlier else self.contents


def start_digests(config: Config, start: Pretrained) -> Digests:
    """Those of the starting model's run, if it still lies in that folder."""
    weights = config.MODEL.WEIGHTS
    place = Path(weights).expanduser().resolve().parent if is_checkpoint(weights) else start.folder
    return read_digests(place.resolve().parent) if place else {}


def inherited_digests(config: Config, start: Pretrained) -> Digests:
    """What the starting model's tasks were trained on."""
    return {key: each for key, each in start_digests(config, start).items() if key.startswith("trained/")}


def check_tasks(config: Config, task_types: TaskTypes) -> None:
    for name, keys in config.TASKS.items():
        if keys.TYPE not in task_types:
            raise InputError(
                f"TASKS.{name}.TYPE cannot be {keys.TYPE!r}. {suggest(keys.TYPE, task_types)} "
                "A task of your own needs --plugin."
            )
        if not (config.DATA or keys.DATA or keys.VAL_DATA or keys.TEST_DATA):
            raise _no_data(name)


def read_splits(
    config: Config,
    task_types: TaskTypes,
    *,
    training: bool,
    earlier: Digests | None = None,
    group: comm.Group = None,
    may_fold: bool = False,
) -> dict[str, Splits]:
    """No file or text is both trained on and scored, under any name or in any task.

    Only what the run will use is read, so evaluating on a given split needs no training files. `earlier` says what the
    model has been trained on already, and what an earlier start of the run held out. That choice stands.
    With `may_fold`, nothing is held out of a small pool.
    """
    check_tasks(config, task_types)
    earlier = earlier or {}
    read = {
        name: _read_task(config, name, task_types[keys.TYPE], training, f"trained/{name}" in earlier)
        for name, keys in config.TASKS.items()
    }
    for name in (name for name, each in read.items() if may_fold and 0 < len(each.pool) < _FEW):
        read[name] = replace(read[name], picked=False, by_folds=True)
        logger.info(
            "%s has too few pictures to tell whether experts help, so its classes are only fitted, and validated by "
            "folds. SOLVER.EPOCHS 5 trains experts too.", name,
        )  # fmt: skip
    contents = Contents((record for each in read.values() for record in (*each.pool, *each.val, *each.test)), group)
    splits = {
        name: _choose_scored(name, replace(each, contents=contents), config.TASKS[name].VAL_FRACTION, earlier)
        for name, each in read.items()
    }
    scored = contents.of(record for each in splits.values() if not each.unsplit for record in (*each.val, *each.test))
    for name, each in splits.items():
        if not training or not config.TASKS[name].WEIGHT:
            continue
        if not (kept := contents.without(scored, each.pool)):
            cause = "All of them show files or texts that are scored too" if each.pool else "Check TRAIN_SPLIT"
            raise InputError(
                f"TASKS.{name} has no records to train on. {cause}. Give it other data, or WEIGHT 0 to only score it."
            )
        if overlap := len(each.pool) - len(kept) - len(each.val) * each.picked:
            logger.warning(
                "%d of the %d training records of %s are left out, since their files or texts are scored too.",
                *(overlap, len(each.pool), name),
            )
        splits[name] = replace(each, train=share_of(kept, config.TASKS[name].TRAIN_FRACTION))
    learned = contents.of(record for each in splits.values() for record in each.train)
    return {name: _unseen(name, each, learned) if each.unsplit else each for name, each in splits.items()}


def _choose_scored(name: str, splits: Splits, fraction: float, earlier: Digests) -> Splits:
    contents, pool, trained = splits.contents, splits.pool, earlier.get(f"trained/{name}", set())
    if splits.picked:
        held = earlier.get(f"held/{name}", set())
        identify = splits.identifier(earlier)
        picks = [record for record in pool if all(digest in held for digest in identify(record))]
        # Copies count as one, and go where the first of them goes.
        firsts = list({contents(record): record for record in reversed(pool)}.values())
        usual = hold_out(firsts, fraction)
        picks = picks or contents.without(trained, usual) or hold_out(contents.without(trained, firsts), fraction)
        shown = contents.of(filter(is_readable, picks or usual))
        val = [record for record in pool if shown.issuperset(contents(record))]
        logger.info("%s has no validation split, so %d of its records are held out as one.", name, len(val))
        splits = replace(splits, val=val, test=splits.test or val)
    return _unseen(name, splits, trained)


def _unseen(name: str, splits: Splits, trained: Set[int]) -> Splits:
    val, test = (splits.contents.without(trained, each) for each in (splits.val, splits.test))
    if splits.test and not test:
        raise InputError(f"TASKS.{name}: the model is trained on all that it would be scored on. Give other TEST_DATA.")
    for part, before, after in (("validation", splits.val, val), ("scored", splits.test, test)):
        if seen := len(before) - len(after):
            logger.warning("%d of the %s records of %s are left out: the model is trained on them.", seen, part, name)
    return replace(splits, val=val, test=test)


def _read_task(config: Config, name: str, kind: type[Task], training: bool, knows_trained: bool) -> Splits:
    keys = config.TASKS[name]
    data, media = (keys.DATA, keys.MEDIA) if keys.DATA else (config.DATA, keys.MEDIA or config.MEDIA)

    @cache
    def read(data: str | None, media: str | None, split: str | None) -> list[Record]:
        if data is None:
            raise _no_data(name)
        path = locate_data(config, data)
        folder, names = (None if each is None else data_path(config, each) for each in (media, keys.LABEL_NAMES))
        try:
            return kind.read(Source(path, folder, split, dict(keys.COLUMNS), names, keys.ENCODING))
        except InputError as error:
            # A pattern of shards never exists itself, and a fault within a shard is no matter of paths.
            is_lost = not path.exists() and "does not exist" in str(error)
            hint = f" Relative paths start at DATA_ROOT, now {config.DATA_ROOT!r}." if is_lost else ""
            raise InputError(f"TASKS.{name}: {error}{hint}") from error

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
        return unmarked

    trained, validates = keys.WEIGHT > 0, config.SOLVER.EVAL_PERIOD != 0
    test = given("test") if config.EVAL.SPLIT == "test" else []
    needs_val = not test or (training and validates)
    val = given("val") if needs_val else []
    if training and trained and kind.need == "question" and val and not any(record.answers for record in val):
        raise InputError(f"{val[0].origin}: these questions have no answers, so they cannot validate. Use TEST_DATA.")
    if not trained:
        return Splits((), val, test or val or read(data, media, None), unsplit=not (test or val))
    if val or not needs_val or not keys.VAL_FRACTION:
        return Splits((), val, test or val, training_pool() if training else ())
    if not training and not validates and not knows_trained and given("test"):
        logger.warning(
            "%s has no validation split. Unless it was trained with EVAL.SPLIT val, it has seen these.", name
        )
    return Splits((), (), test, training_pool(), picked=True)


def _no_data(name: str) -> InputError:
    return InputError(f"Set DATA, or TASKS.{name}.DATA, to an annotation file, a folder of class folders or shards.")


def builtin_data(config: Config) -> set[str]:
    named = [config.DATA, *(keys[key] for keys in config.TASKS.values() for key in ("DATA", "VAL_DATA", "TEST_DATA"))]
    return BUILTIN.keys() & named


def locate_data(config: Config, data: str) -> Path:
    """Data that are built in are written first, unless they are there."""
    if data not in BUILTIN:
        return data_path(config, data)
    folder = output_folder(config) / "data"
    write_digit_scenes(folder)
    if data == "builtin:warped":
        write_warped_digits(folder / "warped")
    return folder / BUILTIN[data]


def is_readable(record: Record, report: Callable[[str, str], None] | None = None) -> bool:
    """An unreadable file is left to training, which skips and counts it. In evaluation it would end the run."""
    try:
        for file in record.files:
            check_media(file)
    except InputError as error:
        if report is not None:
            report(str(record.file), str(error))
        return False
    return True
