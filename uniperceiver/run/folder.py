"""A run's folder: whether it may be written to, and the resolved config that it keeps."""

import logging
import shutil
from itertools import count
from pathlib import Path

from uniperceiver.config.load import Config, changes_between, dump_config, load_config
from uniperceiver.errors import InputError
from uniperceiver.files import atomic_file
from uniperceiver.model import storage
from uniperceiver.training.resume import list_checkpoints

# What a checkpoint's tensors mean depends on these, except for the few after them.
_FIXED_ON_RESUME = ("MODEL.", "MOE.", "PROMPT.", "TOKENIZER.", "SOLVER.OPTIMIZER", "SEED")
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

_HEADING = "# The resolved config of this run."

logger = logging.getLogger(__name__)


def has_run(folder: Path) -> bool:
    return (folder / "model").exists() or (folder / "best").exists() or bool(list_checkpoints(folder / "checkpoints"))


def check_folder(config: Config, folder: Path, resume: bool) -> None:
    if (folder / storage.CONFIG).exists():
        raise InputError(f"{folder} is a model folder. Set another OUTPUT_DIR.")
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


def write_config(config: Config, folder: Path) -> None:
    path = folder / "config.yaml"
    if path.exists() and not path.read_bytes().startswith(_HEADING.encode()):
        kept = next(each for n in count(1) if not (each := folder / f"config.original{n}.yaml").exists())
        shutil.copyfile(path, kept)
        logger.warning("%s gives way to the resolved config. Yours is now %s.", path, kept)
    with atomic_file(path) as temporary:
        temporary.write_text(f"{_HEADING}\n{dump_config(config)}", encoding="utf-8")
