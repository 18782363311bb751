"""A run's folder: whether it may be written to, and the resolved config that it keeps."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from uniperceiver.config.load import RESOLVED_HEADING, Config, changes_between, dump_config, is_resolved, load_config
from uniperceiver.errors import InputError
from uniperceiver.files import atomic_file, recover_folder
from uniperceiver.loading import storage
from uniperceiver.run.given_data import DataFiles, write_data
from uniperceiver.run.ownership import check_ours, claiming, has_list
from uniperceiver.run.setup import SETUP
from uniperceiver.run.splits import builtin_data, write_builtin_data
from uniperceiver.training.guards import exclusive
from uniperceiver.training.resume import is_checkpoint, list_checkpoints
from uniperceiver.training.saving import SCRATCH

# What a checkpoint's tensors mean depends on these, except for the few after them.
_FIXED_ON_RESUME = ("MODEL.", "MOE.", "PROMPT.", "TOKENIZER.", "SOLVER.OPTIMIZER", "SOLVER.BEST_BY", "SEED")
_FREE_ON_RESUME = (
    "MODEL.DEVICE",
    "MODEL.DROP",
    "MODEL.WEIGHTS",
    "MOE.BALANCE_LOSS",
    "MOE.NOISE",
    "MOE.TOKEN.Z_LOSS",
    "MOE.TOKEN.NOISE",
    "TOKENIZER.BPE",
)

MODELS = ("model", "best")

logger = logging.getLogger(__name__)


def has_run(folder: Path) -> bool:
    has_best = (folder / "best" / storage.WEIGHTS).exists() and is_resolved(folder / "config.yaml")
    return has_best or (folder / "model" / storage.WEIGHTS).exists() or bool(list_checkpoints(folder / "checkpoints"))


def _is_of_an_earlier_release(folder: Path) -> bool:
    """Those kept no list of what they wrote, so all that has one of their names is taken to be theirs."""
    return is_resolved(folder / "config.yaml") and not has_list(folder)


def score_files(config: Config, within: str = "") -> list[str]:
    """What an evaluation writes."""
    names = ["eval.json", *(f"predictions/{task}.{kind}" for task in config.TASKS for kind in ("json", "png"))]
    return [within + name for name in names]


def training_files(config: Config) -> list[str]:
    """Patterns for all that training writes over or removes."""
    scored_first = config.EVAL.BEFORE or any(keys.WEIGHT == 0 for keys in config.TASKS.values())
    names = ["model", "checkpoints/step_*", SETUP, "metrics.jsonl", *score_files(config)]
    return names + ["best"] * (config.SOLVER.EVAL_PERIOD != 0) + score_files(config, "before/") * scored_first


@contextmanager
def open_folder(folder: Path) -> Iterator[None]:
    """Lock the folder, and clear up after a kill. One rank does it for all."""
    with exclusive(folder):
        for name in (*MODELS, SETUP):
            recover_folder(folder / name)
        for scratch in (folder / SCRATCH, *folder.glob(SCRATCH + "[a-z0-9_]" * 8)):  # As earlier releases named it.
            shutil.rmtree(scratch, ignore_errors=True)
        yield


@contextmanager
def writing(config: Config, folder: Path, names: Sequence[str], given: DataFiles) -> Iterator[None]:
    """Take these `names` in an open folder for this run, unless something of a user's has one.

    It also writes the data that are built in, or `given` in memory.
    """
    names = [*names, *["data"] * bool(builtin_data(config)), *{path.parent.name for path in given}]
    if _is_of_an_earlier_release(folder):
        names += [*training_files(config), *score_files(config, "before/"), *score_files(config, "eval_only/"), "best"]
    else:
        check_ours(folder, names)
    with claiming(folder, names):
        write_builtin_data(config)
        write_data(given)
        yield


def keys_as_begun(config: Config, folder: Path) -> dict[str, object]:
    """Where `config` leaves the kind of experts open, a run that is resumed keeps the kind that it has."""
    if not (has_run(folder) and is_resolved(folder / "config.yaml")):
        return {}
    stored = load_config(folder / "config.yaml").MOE
    return {f"MOE.{name}": stored[name] for name in ("BASE", "NOISE") if config.MOE[name] is None}


def check_folder(config: Config, folder: Path, resume: bool) -> None:
    """Refuse to train into a folder where that would lose something."""
    if (folder / storage.CONFIG).exists():
        raise InputError(f"{folder} is a model folder. Set another OUTPUT_DIR.")
    _check_start_is_safe(config, folder)
    if not _is_of_an_earlier_release(folder):
        check_ours(folder, training_files(config))
    if not has_run(folder):
        return
    if not resume:
        raise InputError(f"{folder} already holds a run. Add --resume to go on with it, or set another OUTPUT_DIR.")
    if (folder / "model").exists() and not list_checkpoints(folder / "checkpoints"):
        raise InputError(f"{folder} holds a finished model and no checkpoint to resume from. Set another OUTPUT_DIR.")
    if not (folder / "config.yaml").exists():
        return
    changes = changes_between(load_config(folder / "config.yaml"), config)
    lines = {name: f"{name}: {old} -> {new}" for name, (old, new) in changes.items()}
    fixed = [
        line
        for name, line in lines.items()
        if name.startswith(_FIXED_ON_RESUME) and not name.startswith(_FREE_ON_RESUME)
    ]
    if fixed:
        raise InputError(
            f"The run in {folder} cannot be resumed with these changes: {'; '.join(fixed)}. "
            "Undo them, or set another OUTPUT_DIR."
        )
    if lines:
        logger.warning("The config has changed since the run was last started: %s.", "; ".join(lines.values()))


def _check_start_is_safe(config: Config, folder: Path) -> None:
    if config.MODEL.WEIGHTS is None:
        return
    start, folder = Path(config.MODEL.WEIGHTS).expanduser().resolve(), folder.resolve()
    if start in (folder, *(folder / name for name in MODELS)) or (
        start.parent == folder / "checkpoints" and is_checkpoint(start)
    ):
        raise InputError(
            f"MODEL.WEIGHTS is {config.MODEL.WEIGHTS}, which this run would replace. Set another OUTPUT_DIR or, to go "
            "on with the run that is there, add --resume and give it the MODEL.WEIGHTS that it had."
        )


def keep_finished_models(folder: Path) -> None:
    """Before a finished run is extended, since other models may have been tuned from it and refer to its weights."""
    for model in (folder / name for name in MODELS if (folder / name / storage.WEIGHTS).exists()):
        logger.info(
            "Keeping a copy of %s as %s, for models that were tuned from it.", model, storage.keep_earlier(model)
        )


def write_config(config: Config, folder: Path) -> None:
    path = folder / "config.yaml"
    if path.exists() and not is_resolved(path):
        kept = next(each for n in count(1) if not (each := folder / f"config.original{n}.yaml").exists())
        shutil.copyfile(path, kept)
        logger.warning("%s gives way to the resolved config. Yours is now %s.", path, kept)
    with atomic_file(path) as temporary:
        temporary.write_text(f"{RESOLVED_HEADING}\n{dump_config(config)}", encoding="utf-8")
