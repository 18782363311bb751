"""A run's `setup/`: what it made of its data at the start, so that an edit of the data cannot strand or falsify it.

That is the architecture, the tokenizer, and digests of the records that each task trains on and holds out.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path

from uniperceiver.data import Record
from uniperceiver.data.contents import DIGESTS, Digests, by_name, write_digests
from uniperceiver.errors import InputError
from uniperceiver.files import atomic_folder
from uniperceiver.loading import storage
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import ModelConfig
from uniperceiver.run.splits import Splits, is_by_name
from uniperceiver.seeding import derive_seed

SETUP = Path(DIGESTS).parent.name

logger = logging.getLogger(__name__)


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


def other_data(splits: Mapping[str, Splits], earlier: Digests, renamed: Set[str]) -> str | None:
    """Why these are not the data that a run began with, if they are not.

    A task may have the annotations of its files edited, unless it is one of those whose `DATA` was `renamed`.
    """
    known = {name: each for name, each in splits.items() if each.train and earlier.get(f"training/{name}")}
    if not known:
        return "it trained other tasks"
    for name, each in known.items():
        identify = by_name if is_by_name(earlier) else each.contents
        if name in renamed:
            old, new = earlier[f"training/{name}"], {_record_digest(record, identify) for record in each.train}
        else:
            old = earlier["trained" if is_by_name(earlier) else f"shown/{name}"]
            new = {digest for record in each.train for digest in identify(record)}
        if 2 * len(old & new) < min(len(old), len(new)):
            return f"{name} was trained on other data"
    return None


def note_edits(splits: Mapping[str, Splits], earlier: Digests) -> bool:
    """Say how the records differ from those of the run's last start. Returns whether any to train on do."""
    edited = set()
    for name, each in splits.items():
        identify = by_name if is_by_name(earlier) else each.contents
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


def _parts(splits: Splits) -> dict[str, Sequence[Record]]:
    return {"training": splits.train, "held-out": [*splits.val, *splits.test]}


def _record_digest(record: Record, identify: Callable[[Record], tuple[int, ...]]) -> int:
    turns = record.conversation.messages[:-1] if record.conversation else ()
    more: list[tuple[str, str]] = [(each.role, each.text) for each in turns]
    more += [("fields", json.dumps(record.fields))] if record.fields else []
    return derive_seed(*identify(record), record.captions, record.label, record.question, record.answers, *more)
