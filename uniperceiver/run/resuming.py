"""Whether a config can go on with the run that is in its folder."""

import logging
from collections.abc import Mapping
from pathlib import Path

from uniperceiver import comm
from uniperceiver.config.load import Config, changes_between
from uniperceiver.data.contents import read_digests
from uniperceiver.errors import InputError
from uniperceiver.families.family import Pretrained
from uniperceiver.model import ModelConfig
from uniperceiver.parallel import on_first
from uniperceiver.run.build_model import load_start
from uniperceiver.run.folder import check_folder, config_as_begun, has_run, with_keys_as_begun
from uniperceiver.run.names import with_task_names
from uniperceiver.run.setup import other_data, read_setup
from uniperceiver.run.splits import Splits
from uniperceiver.training.resume import list_checkpoints

# What a checkpoint's tensors mean depends on these, except for the few after them.
_FIXED = ("MODEL.", "MOE.", "PROMPT.", "TOKENIZER.", "SOLVER.OPTIMIZER", "SOLVER.BEST_BY", "SEED")
_FREE = (
    "MODEL.DEVICE",
    "MODEL.DROP",
    "MODEL.WEIGHTS",
    "MOE.BALANCE_LOSS",
    "MOE.NOISE",
    "MOE.TOKEN.Z_LOSS",
    "MOE.TOKEN.NOISE",
    "TOKENIZER.BPE",
)

logger = logging.getLogger(__name__)


def begin(config: Config, folder: Path, group: comm.Group = None) -> tuple[Config, Pretrained]:
    """The starting model, and the config with what that and the run in the folder have settled."""
    on_first(group, lambda: check_folder(config, folder))
    start, begun = load_start(config), on_first(group, lambda: config_as_begun(folder))
    named = with_task_names(config, start.config, begun)
    return named if begun is None else with_keys_as_begun(named, begun), start


def check_resumable(
    config: Config, folder: Path, splits: Mapping[str, Splits] | None, model: ModelConfig, *, resume: bool
) -> None:
    """Refuse a folder that holds a run, unless that is to be resumed and can be."""
    if not has_run(folder):
        return
    begun, earlier = config_as_begun(folder), read_digests(folder)
    changes = {} if begun is None else changes_between(begun, config)
    lines = {name: f"{name}: {old} -> {new}" for name, (old, new) in changes.items()}
    if splits and earlier:
        renamed = {name for name in splits if changes.keys() & {"DATA", f"TASKS.{name}.DATA"}}
        if reason := other_data(splits, earlier, renamed) or _other_labels(read_setup(folder)[0], model):
            raise cannot_resume(folder, reason)
    if fixed := [line for name, line in lines.items() if name.startswith(_FIXED) and not name.startswith(_FREE)]:
        raise InputError(
            f"{folder} already holds a run, which cannot be resumed with these changes: {'; '.join(fixed)}. "
            "Set another OUTPUT_DIR, or undo them and --resume."
        )
    if not resume:
        raise InputError(f"{folder} already holds a run. Add --resume to go on with it, or set another OUTPUT_DIR.")
    if lines:
        logger.warning("The config has changed since the run was last started: %s.", "; ".join(lines.values()))


def cannot_resume(folder: Path, reason: str) -> InputError:
    saved = (folder / "model", *reversed(list_checkpoints(folder / "checkpoints")), folder / "best")
    weights = next(each for each in saved if each.exists())
    return InputError(
        f"{folder} already holds a run, which cannot go on: {reason}. Set another OUTPUT_DIR. To start from what that "
        f"run has learned, also give MODEL.WEIGHTS {weights}, and as NAME the task to continue."
    )


def _other_labels(begun: ModelConfig, model: ModelConfig) -> str | None:
    before = {card.name: set(card.labels) for card in begun.tasks}
    for card in model.tasks:
        if changed := sorted(before.get(card.name, set(card.labels)) ^ set(card.labels)):
            return f"the labels of {card.name} have changed ({', '.join(map(repr, changed[:5]))})"
    return None
