"""What a run keeps of the work of frozen layers, as tasks meet it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from uniperceiver.segments import Batch, Segment
from uniperceiver.tasks.visuals import VisualLoader


def _unchanged(texts: Segment) -> Segment:
    return texts


@dataclass(frozen=True)
class Cache:
    images: Mapping[str, VisualLoader] = field(default_factory=dict)
    """By task name, a loader that gives what a frozen tower made of each file, in place of its pixels."""
    texts: Callable[[Segment], Segment] = _unchanged
    """Gives target texts with what the frozen layers made of them, in place of their tokens."""

    def for_targets(self, batch: Batch) -> Batch:
        return batch if batch.targets is None else replace(batch, targets=self.texts(batch.targets))
