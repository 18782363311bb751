"""Whether a config can go on with the run that is in its folder.

A run's `setup/` keeps what it made of its data at the start, so that an edit of the data cannot strand or falsify it:
the architecture, the tokenizer, and digests of the records that each task trains on and holds out.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path

from uniperceiver.config.load import Config, flatten
from uniperceiver.data import Record
from uniperceiver.data.contents import DIGESTS, Digests, read_digests, write_digests
from uniperceiver.errors import InputError
from uniperceiver.files import atomic_folder
from uniperceiver.loading import storage
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import ModelConfig
from uniperceiver.run.folder import SETUP, config_as_begun, has_run
from uniperceiver.run.splits import Splits
from uniperceiver.seeding import derive_seed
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


def check_resumable(
    config: Config, folder: Path, splits: Mapping[str, Splits] | None, model: ModelConfig, *, resume: bool
) -> None:
    """Refuse a folder that holds a run, unless that is to be resumed and can be."""
    if not has_run(folder):
        return
    begun, earlier = config_as_begun(folder), read_digests(folder)
    old, new = flatten(begun or config), flatten(config)
    lines = {
        name: f"{name}: {old.get(name)} -> {new.get(name)}" for name in old | new if old.get(name) != new.get(name)
    }
    if splits and earlier:
        renamed = {name for name in splits if lines.keys() & {"DATA", f"TASKS.{name}.DATA"}}
        if reason := _other_data(splits, earlier, renamed) or _other_labels(read_setup(folder)[0], model):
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


def write_setup(run: Path, architecture: ModelConfig, processor: UniPerceiverProcessor, digests: Digests) -> None:
    with atomic_folder(run / SETUP) as temporary:
        storage.write_config(temporary, architecture)
        processor.save_pretrained(temporary)
        write_digests(temporary / Path(DIGESTS).name, digests)


def read_setup(run: Path) -> tuple[ModelConfig, UniPerceiverProcessor]:
    if not (run / DIGESTS).is_file():
        raise InputError(
            f"A checkpoint needs its run's {SETUP}/ for the architecture and tokenizer, and {run} has none. Resume the "
            "run with its own data and SOLVER.MAX_ITER set to the checkpoint's step, which writes model/."
        )
    processor = UniPerceiverProcessor.from_pretrained(run / SETUP)
    return processor.config, processor


def digest_splits(splits: Mapping[str, Splits], earlier: Digests) -> Digests:
    """The digests to store. What was trained on, by this run or by the one that it starts from, is never dropped."""
    digests = {key: each for key, each in earlier.items() if key.startswith("trained/")}
    learned = {digest for each in splits.values() for digest in each.contents.of(each.train)}
    for name, each in splits.items():
        digests[f"trained/{name}"] = learned | digests.get(f"trained/{name}", set())
        digests[f"shown/{name}"] = each.contents.of(each.train)
        digests[f"held/{name}"] = each.contents.of(each.val if each.picked else ())
        for part, records in _parts(each).items():
            digests[f"{part}/{name}"] = {_record_digest(record, each.contents) for record in records}
    return digests


def _other_data(splits: Mapping[str, Splits], earlier: Digests, renamed: Set[str]) -> str | None:
    """Why these are not the data that a run began with, if they are not.

    A task may have the annotations of its files edited, unless it is one of those whose `DATA` was `renamed`.
    """
    known = {name: each for name, each in splits.items() if each.train and earlier.get(f"training/{name}")}
    if not known:
        return "it trained other tasks"
    for name, each in known.items():
        identify = each.identifier(earlier)
        if name in renamed:
            old, new = earlier[f"training/{name}"], {_record_digest(record, identify) for record in each.train}
        else:
            old = earlier["trained" if "trained" in earlier else f"shown/{name}"]
            new = {digest for record in each.train for digest in identify(record)}
        if 2 * len(old & new) < min(len(old), len(new)):
            return f"{name} was trained on other data"
    return None


def note_edits(splits: Mapping[str, Splits], earlier: Digests) -> bool:
    """Say how the records differ from those of the run's last start. Returns whether any to train on do."""
    edited = set()
    for name, each in splits.items():
        identify = each.identifier(earlier)
        for part, records in _parts(each).items():
            old, new = earlier.get(f"{part}/{name}", set()), {_record_digest(record, identify) for record in records}
            if old != new:
                edited.add(part)
                logger.warning(
                    "The %s data of %s have changed since the run was last started: %d records are new or edited, "
                    "and %d are gone or edited.",
                    *(part, name, len(new - old), len(old - new)),
                )
    return "training" in edited


def count_corrections(name: str, splits: Splits, earlier: Digests) -> int:
    """How many records to train on show what an `earlier` run taught this task, but with other labels."""
    shown, learned = earlier.get(f"shown/{name}"), earlier.get(f"training/{name}", set())
    known = (record for record in splits.train if shown and set(splits.contents(record)) <= shown)
    return sum(_record_digest(record, splits.contents) not in learned for record in known)


def _parts(splits: Splits) -> dict[str, Sequence[Record]]:
    return {"training": splits.train, "held-out": [*splits.val, *splits.test]}


def _record_digest(record: Record, identify: Callable[[Record], tuple[int, ...]]) -> int:
    turns = record.conversation.messages[:-1] if record.conversation else ()
    more: list[tuple[str, str]] = [(each.role, each.text) for each in turns]
    more += [("fields", json.dumps(record.fields))] if record.fields else []
    return derive_seed(*identify(record), record.captions, record.label, record.question, record.answers, *more)
