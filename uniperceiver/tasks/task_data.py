"""A task together with its data and its share of a run."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from uniperceiver.data.records import Record
from uniperceiver.data.sampling import Pool
from uniperceiver.data.table import RecordTable
from uniperceiver.tasks import Task


@dataclass(frozen=True)
class TaskData:
    task: Task
    train: Sequence[Record] = ()
    """From `Task.samples`. With none, the task is only scored."""
    val: Sequence[Record] = ()
    """Scored during training."""
    test: Sequence[Record] = ()
    """Scored at the end."""
    weight: float = 1.0
    batch_size: int = 32
    loss_weight: float = 1.0
    balance: bool = False
    """Whether batches draw every label equally often."""

    def __post_init__(self) -> None:
        # Every loader process gets a copy.
        for part in ("train", "val", "test"):
            if not isinstance(records := getattr(self, part), RecordTable):
                object.__setattr__(self, part, RecordTable(records))

    @property
    def name(self) -> str:
        return self.task.card.name

    @property
    def pool(self) -> Pool:
        """What the plans of training steps draw from."""
        members: dict[str | None, list[int]] = {}
        for index, record in enumerate(self.train if self.balance else ()):
            members.setdefault(record.label, []).append(index)
        return Pool(self.name, len(self.train), self.batch_size, self.weight, [*map(torch.tensor, members.values())])
