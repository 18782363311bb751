"""Which tasks and samples each step gets. It depends on the seed and the step alone, so resuming needs no state."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

import torch

from uniperceiver.seeding import derive_seed, generator


class Pool(NamedTuple):
    name: str
    size: int
    batch_size: int
    weight: float
    classes: Sequence[torch.Tensor] = ()
    """For balanced sampling, the indices of each class's samples."""

    def order(self, draw: torch.Generator) -> torch.Tensor:
        """The `size` indices of an epoch. Balancing repeats small classes, and takes a new part of large ones."""
        if not self.classes:
            return torch.randperm(self.size, generator=draw)
        turns = torch.arange(math.ceil(self.size / len(self.classes)))
        even = torch.cat([own[torch.randperm(len(own), generator=draw)][turns % len(own)] for own in self.classes])
        return even[torch.randperm(len(even), generator=draw)[: self.size]]

    def indices(self, seed: int, start: int) -> Iterator[int]:
        """Epoch after epoch, each in a new order, less the first `start`."""
        first, skipped = divmod(start, self.size)
        for epoch in count(first):
            yield from map(int, self.order(generator(seed, self.name, epoch)).numpy()[skipped:])
            skipped = 0


class Plan(NamedTuple):
    step: int
    """Counted from 1."""
    samples: dict[str, list[int]]
    """For each task of this step, the indices of its samples."""


def draw_tasks(pools: Sequence[Pool], per_step: int, seed: int, step: int) -> list[Pool]:
    """`per_step` different tasks, by weight; 0 for all."""
    if per_step == 0 or per_step >= len(pools):
        return list(pools)
    draw = random.Random(derive_seed(seed, "tasks", step))
    # The first to ring of exponential clocks are a weighted sample without replacement.
    return sorted(pools, key=lambda pool: draw.expovariate(pool.weight))[:per_step]


def plans(pools: Sequence[Pool], per_step: int, seed: int, done: int, last: int) -> Iterator[Plan]:
    """The plans of steps `done` + 1 to `last`."""
    batches = Counter(pool.name for step in range(1, done + 1) for pool in draw_tasks(pools, per_step, seed, step))
    indices = {pool.name: pool.indices(seed, batches[pool.name] * pool.batch_size) for pool in pools}
    for step in range(done + 1, last + 1):
        drawn = draw_tasks(pools, per_step, seed, step)
        yield Plan(step, {pool.name: list(islice(indices[pool.name], pool.batch_size)) for pool in drawn})
