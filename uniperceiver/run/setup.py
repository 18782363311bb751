"""A run's `setup/`: what it made of its data at the start, so that an edit of the data cannot strand or falsify it.

That is the architecture, the tokenizer, and digests of the records that each task trains on and holds out.
"""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from uniperceiver.data.records import Record
from uniperceiver.errors import InputError
from uniperceiver.files import atomic_folder
from uniperceiver.loading import storage
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import ModelConfig
from uniperceiver.run.splits import Splits, content_digest
from uniperceiver.seeding import derive_seed

SETUP, _RECORDS = "setup", "records.safetensors"

logger = logging.getLogger(__name__)


def has_setup(run: Path) -> bool:
    return (run / SETUP / _RECORDS).is_file()


def write_setup(
    run: Path, architecture: ModelConfig, processor: UniPerceiverProcessor, digests: Mapping[str, Tensor]
) -> None:
    with atomic_folder(run / SETUP) as temporary:
        storage.write_config(temporary, architecture)
        processor.save_pretrained(temporary)
        storage.write_tensors(temporary / _RECORDS, digests)


def read_setup(run: Path) -> tuple[ModelConfig, UniPerceiverProcessor]:
    if not has_setup(run):
        raise InputError(
            f"A checkpoint needs its run's {SETUP}/ for the architecture and tokenizer, and {run} has none. Resume the "
            "run with its own data and SOLVER.MAX_ITER set to the checkpoint's step, which writes model/."
        )
    processor = UniPerceiverProcessor.from_pretrained(run / SETUP)
    return processor.config, processor


def read_digests(run: Path) -> dict[str, Tensor]:
    return storage.read_tensors(run / SETUP / _RECORDS)[0]


def held_out(digests: Mapping[str, Tensor]) -> dict[str, set[int]]:
    """By task, the files or texts that the run held out of the training data."""
    return {name.removeprefix("held/"): set(digests[name].tolist()) for name in digests if name.startswith("held/")}


def digest_splits(splits: Mapping[str, Splits], earlier: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The digests to store. Says how the records differ from the `earlier` ones of a run that is being resumed."""
    before = earlier.get("trained", _tensor([]))
    digests = {"trained": _tensor(content_digest(record) for each in splits.values() for record in each.train)}
    for name, each in splits.items():
        if each.picked:
            digests[f"held/{name}"] = _tensor(map(content_digest, each.val))
        for part, records in (("training", each.train), ("held-out", [*each.val, *each.test])):
            new = digests[f"{part}/{name}"] = _tensor(map(_record_digest, records))
            if (old := earlier.get(f"{part}/{name}")) is not None and not new.equal(old):
                added, gone = (int(torch.isin(a, b, invert=True).sum()) for a, b in ((new, old), (old, new)))
                logger.warning(
                    "The %s data of %s have changed since the run was last started: %d records are new or edited, "
                    "and %d are gone or edited.", part, name, added, gone
                )  # fmt: skip
        scored = _tensor(map(content_digest, [*each.val, *each.test]))
        if seen := int((torch.isin(scored, before) & ~torch.isin(scored, digests["trained"])).sum()):
            logger.warning("%d of the samples that %s is now scored on were trained on, which flatters it.", seen, name)
    return digests | {"trained": torch.cat([before, digests["trained"]]).unique()}


def _record_digest(record: Record) -> int:
    return derive_seed(content_digest(record), record.captions, record.label, record.question, record.answers)


def _tensor(digests: Iterable[int]) -> Tensor:
    return torch.tensor(list(digests), dtype=torch.int64).unique()
