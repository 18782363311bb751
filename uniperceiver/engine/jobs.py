"""A task together with its data and its share of a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from uniperceiver.data.records import Record
from uniperceiver.tasks import Task


@dataclass(frozen=True)
class Job:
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

    @property
    def name(self) -> str:
        return self.task.card.name
