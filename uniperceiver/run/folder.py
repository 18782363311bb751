"""A run's folder: whether it may be written to, and the resolved config that it keeps.

A run replaces only what it wrote. `.written.json` in its folder lists that, as patterns of names.
"""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from uniperceiver.config.load import RESOLVED_HEADING, Config, dump_config, is_resolved, load_config
from uniperceiver.data.contents import DIGESTS
from uniperceiver.errors import InputError
from uniperceiver.fields.confidence import KNOWN_VALUES
from uniperceiver.files import checksum, recover_folder, write_json, write_text
from uniperceiver.loading import storage
from uniperceiver.run.given_data import DataFiles
from uniperceiver.run.splits import builtin_data, locate_data
from uniperceiver.training.guards import exclusive
from uniperceiver.training.resume import is_checkpoint, list_checkpoints
from uniperceiver.training.trainer import SCRATCH

MODELS = ("model", "best")
SETUP = Path(DIGESTS).parent.name
LIKELY_WRONG = "predictions/{}.likely_wrong.json"

_LIST = ".written.json"

logger = logging.getLogger(__name__)


def has_run(folder: Path) -> bool:
    """Whether it holds anything that was learned. A run that failed before it saved any has left nothing to lose."""
    log = folder / "metrics.jsonl"  # Until a step is validated, `best/` is the starting model.
    has_best = (folder / "best" / storage.WEIGHTS).exists() and log.is_file() and b'"val/' in log.read_bytes()
    return has_best or (folder / "model" / storage.WEIGHTS).exists() or bool(list_checkpoints(folder / "checkpoints"))


def config_as_begun(folder: Path) -> Config | None:
    """That of the run in the folder, if there is one."""
    return load_config(folder / "config.yaml") if has_run(folder) and is_resolved(folder / "config.yaml") else None


def _is_of_an_earlier_release(folder: Path) -> bool:
    """Those kept no list of what they wrote, so all that has one of their names is taken to be theirs."""
    return is_resolved(folder / "config.yaml") and _written(folder) is None


def score_files(config: Config, within: str = "") -> list[str]:
    """What an evaluation writes."""
    names = ["eval.json", *(f"predictions/{task}.{kind}" for task in config.TASKS for kind in ("json", "png"))]
    return [within + name for name in names]


def training_files(config: Config) -> list[str]:
    """Patterns for all that training writes over or removes."""
    scored_first = config.EVAL.BEFORE or any(keys.WEIGHT == 0 for keys in config.TASKS.values())
    names = ["model", "checkpoints/step_*", SETUP, "metrics.jsonl", *score_files(config)]
    names += [KNOWN_VALUES] * any(keys.TYPE == "fields" for keys in config.TASKS.values())
    names += [LIKELY_WRONG.format(name) for name, keys in config.TASKS.items() if keys.TYPE == "classification"]
    return names + ["best"] * (config.SOLVER.EVAL_PERIOD != 0) + score_files(config, "before/") * scored_first


@contextmanager
def open_folder(folder: Path) -> Iterator[None]:
    """Lock the folder, and clear up after a kill. One rank does it for all."""
    with exclusive(folder):
        for name in (*MODELS, SETUP):
            recover_folder(folder / name)
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        yield


@contextmanager
def writing(config: Config, folder: Path, names: Sequence[str], given: DataFiles) -> Iterator[None]:
    """Take these `names` in an open folder for this run, unless something of a user's has one.

    That includes the folder of the `given` data. It also writes the data that are built in.
    """
    names = [*names, *["data"] * bool(builtin_data(config)), *{path.parent.name for path in given}]
    _check_ours(folder, names)
    if _is_of_an_earlier_release(folder):
        names += [*training_files(config), *score_files(config, "before/"), *score_files(config, "eval_only/"), "best"]
    # They are listed before they are written, in case of a kill, and afterwards only those that were.
    write_json(folder / _LIST, dict.fromkeys(names) | (_written(folder) or {}))
    try:
        for data in builtin_data(config):  # Ahead of reading, so that one rank does it for all.
            locate_data(config, data)
        yield
    finally:
        with suppress(OSError):  # A full disk has been reported already.
            kept = {each: crc for each, crc in (_written(folder) or {}).items() if any(folder.glob(each))}
            write_json(folder / _LIST, kept)


def check_folder(config: Config, folder: Path) -> None:
    """Refuse to train into a folder where that would lose something."""
    if (folder / storage.CONFIG).exists():
        raise InputError(f"{folder} is a model folder. Set another OUTPUT_DIR.")
    if config.MODEL.WEIGHTS is not None:
        start, run = Path(config.MODEL.WEIGHTS).expanduser().resolve(), folder.resolve()
        is_own_checkpoint = start.parent == run / "checkpoints" and is_checkpoint(start)
        if is_own_checkpoint or start in (run, *(run / name for name in MODELS)):
            raise InputError(
                f"MODEL.WEIGHTS is {config.MODEL.WEIGHTS}, which this run would replace. Set another OUTPUT_DIR."
            )
    _check_ours(folder, training_files(config))
    if has_run(folder) and (folder / "model").exists() and not list_checkpoints(folder / "checkpoints"):
        raise InputError(f"{folder} holds a finished model and no checkpoint to resume from. Set another OUTPUT_DIR.")


def keep_finished_models(folder: Path) -> None:
    """Before a finished run is extended, since other models may have been tuned from it and refer to its weights."""
    for model in (folder / name for name in MODELS if (folder / name / storage.WEIGHTS).exists()):
        copy = storage.keep_earlier(model)
        logger.info("Keeping a copy of %s as %s, for models that were tuned from it.", model, copy)


def write_config(config: Config, folder: Path) -> None:
    path = folder / "config.yaml"
    if path.exists() and not is_resolved(path):
        kept = next(each for n in count(1) if not (each := folder / f"config.original{n}.yaml").exists())
        shutil.copyfile(path, kept)
        logger.warning("%s gives way to the resolved config. Yours is now %s.", path, kept)
    write_text(path, f"{RESOLVED_HEADING}\n{dump_config(config)}")


def _written(folder: Path) -> dict[str, str | None] | None:
    """Each pattern, with a checksum if it names a file that users may edit."""
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads((folder / _LIST).read_bytes()))
    return None


def _check_ours(folder: Path, patterns: Iterable[str]) -> None:
    """Refuse to write where someone else has."""
    written = _written(folder) or {}
    for pattern in () if _is_of_an_earlier_release(folder) else patterns:
        if pattern not in written and (found := next(folder.glob(pattern), None)):
            raise InputError(
                f"This run would replace {found}, which it did not write. Move that away, or set another OUTPUT_DIR."
            )


def is_edited(folder: Path, name: str) -> bool:
    """Whether a file is there, and is not as `remember` last saw it."""
    return (folder / name).exists() and (_written(folder) or {}).get(name) != checksum(folder / name)


def remember(folder: Path, name: str) -> None:
    write_json(folder / _LIST, (_written(folder) or {}) | {name: checksum(folder / name)})
