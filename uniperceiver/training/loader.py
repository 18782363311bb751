"""Turning the plans of steps into batches, here or in loader processes, with the same result.

On their way from a loader process to a GPU, pixels travel as bytes, and all tensors through pinned memory.
"""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from uniperceiver import comm
from uniperceiver.data.sampling import Plan
from uniperceiver.errors import InputError
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.images import DecodedImages
from uniperceiver.seeding import reseed, seeded
from uniperceiver.segments import Batch, Whole, share_out, to_device
from uniperceiver.tasks import TaskData, concatenate
from uniperceiver.tasks.visuals import Visual, VisualLoader
from uniperceiver.training.guards import ignore_signals

_DECODED_BYTES = 400_000_000
"""For each rank, however many loader processes it has."""

Unreadable = dict[tuple[str, int], tuple[str, str]]
"""By task and place in its batch: the file, and why it was left out."""


class Loaded(NamedTuple):
    plan: Plan
    batches: dict[str, Batch]
    """This rank's rows, by task. One whose files were all unreadable is absent."""
    unreadable: Unreadable

    def pin_memory(self) -> "Loaded":
        """`DataLoader` calls it on a thread of its own."""
        return self._replace(batches={name: pinned(batch) for name, batch in self.batches.items()})


@dataclass
class _Steps(Dataset):
    """Every rank makes the texts and labels of the whole batch, and reads only the files of its own rows.

    So whatever a task draws at random, such as masks and candidates, does not depend on the number of ranks.
    """

    tasks: Mapping[str, TaskData]
    visuals: Mapping[str, VisualLoader]
    seed: int
    rank: int
    ranks: int
    decoded: DecodedImages
    packs: bool

    def __getitem__(self, plan: Plan) -> Loaded | InputError:
        try:
            return self.load(plan, {})
        except InputError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.

    def load(self, plan: Plan, known: Unreadable) -> Loaded:
        loaded = Loaded(plan, {}, dict(known))
        with seeded(self.seed):
            for name in plan.samples:
                self._add(loaded, self.tasks[name])
        return loaded

    def _add(self, loaded: Loaded, data: TaskData) -> None:
        records = [data.train[index] for index in loaded.plan.samples[data.name]]
        key = self.seed, data.name, loaded.plan.step
        views: dict[int, Visual | None] = {}
        while slots := [slot for slot in range(len(records)) if (data.name, slot) not in loaded.unreadable]:
            shares = share_out(len(slots), self.ranks)
            own, unit = shares[self.rank], data.task.mixed_rows
            # At least one row, to learn the shapes from, and all that are mixed with this rank's.
            read = slice(own.start // unit * unit, min(-(-max(own.stop, own.start + 1) // unit) * unit, len(slots)))
            if all(slot in views for slot in slots[read]):
                break
            for slot in (slot for slot in slots[read] if slot not in views):
                try:
                    views[slot] = self.visuals[data.name].for_training(records[slot], (*key, slot), self.decoded)
                except InputError as error:
                    loaded.unreadable[data.name, slot] = str(records[slot].file), f"{records[slot].origin}: {error}"
        else:
            return
        visuals = [view for slot in slots[read] if (view := views[slot]) is not None]
        placed = _among_blanks(concatenate(visuals), read, len(slots)) if visuals else None
        reseed(self.seed, "batch", data.name, loaded.plan.step)
        whole = data.task.batch([records[slot] for slot in slots], placed)
        batch = data.task.mix(whole[read], [(*key, "mix", row) for row in range(read.start, read.stop, unit)])
        if self.ranks > 1:
            rows = torch.arange(own.start, own.stop) - read.start  # Indexing by a tensor copies, and frees the rest.
            sizes = tuple(share.stop - share.start for share in shares)
            batch = replace(batch[rows], whole=Whole(sizes, whole.predictions, whole.labels))
        loaded.batches[data.name] = pack_pixels(batch, data.task.visuals.format) if self.packs else batch


def _among_blanks(visual: Visual, rows: slice, count: int) -> Visual:
    def padded(own: Tensor) -> Tensor:
        if len(own) == count or not own.numel():
            return own if len(own) == count else own.new_empty(count, *own.shape[1:])
        # Unlike PyTorch's, NumPy's zeros take no memory until they are written to.
        blank = np.zeros((count, math.prod(own.shape[1:]) * own.element_size()), np.uint8)
        whole = torch.from_numpy(blank).view(own.dtype).view(count, *own.shape[1:])
        whole[rows] = own
        return whole

    return padded(visual) if isinstance(visual, Tensor) else type(visual)(*map(padded, visual))


def _as_it_is(loaded: Any) -> Any:
    return loaded


def default_workers(device: torch.device) -> int:
    """None on a CPU, whose cores the model needs. With a GPU, this rank's share of the cores that it may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 0 if device.type != "cuda" else min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1), 8)


def load_steps(
    tasks: Iterable[TaskData],
    plans: Iterable[Plan],
    seed: int,
    workers: int,
    group: comm.Group = None,
    cache: Mapping[str, VisualLoader] | None = None,
    device: torch.device | None = None,
) -> Generator[Loaded, None, None]:
    """`group` is the ranks that share out each batch, and `device` is where the batches are going."""
    device = device or torch.device("cpu")
    decoded = DecodedImages(_DECODED_BYTES // max(workers, 1))
    by_name, packs = {data.name: data for data in tasks}, workers > 0 and device.type != "cpu"
    visuals = {name: (cache or {}).get(name, data.task.visuals) for name, data in by_name.items()}
    steps = _Steps(by_name, visuals, seed, comm.rank(group), comm.size(group), decoded, packs)
    loader = DataLoader(
        steps,
        batch_size=None,
        sampler=plans,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        collate_fn=_as_it_is,
        worker_init_fn=ignore_signals,
        generator=torch.Generator(),  # Or else the loader would draw from the ambient one.
    )
    for loaded in loader:
        if isinstance(loaded, InputError):
            raise loaded
        # A file that one rank cannot read moves the rows of all, so the step is loaded again without it.
        while comm.all_reduce_max([len(loaded.unreadable)], group)[0]:
            known = comm.gather_results(loaded.unreadable, group)
            if all(each.keys() == known[0].keys() for each in known):
                break
            loaded = steps.load(loaded.plan, {place: each[place] for each in known for place in each})
        for name, batch in loaded.batches.items() if steps.packs else ():
            loaded.batches[name] = unpack_pixels(batch, steps.tasks[name].task.visuals.format, device)
        yield loaded


@contextmanager
def watching_workers() -> Iterator[None]:
    """PyTorch reports a dead loader process from a signal handler, at whatever line the trainer has reached."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker"):
            raise
        raise ChildProcessError(
            f"A loader process died, most often for lack of memory. Lower DATALOADER.NUM_WORKERS and --resume. {error}"
        ) from error


def pack_pixels(batch: Batch, format: ImageFormat) -> Batch:
    """Undo the normalisation, for a quarter of the size. Pixels that mixup or erasing took off the grid stay floats."""

    def pack(pixels: Tensor) -> Tensor:
        mean, std = _statistics(format, pixels.device)
        levels = pixels.mul(255 * std).add_(255 * mean).round_().clamp_(0, 255).to(torch.uint8)
        return levels if _normalized(levels, format).equal(pixels) else pixels

    return _with_pixels(batch, torch.float32, pack)


def unpack_pixels(batch: Batch, format: ImageFormat, device: torch.device) -> Batch:
    return _with_pixels(batch, torch.uint8, lambda levels: _normalized(to_device(levels, device), format))


def pinned(value: Any) -> Any:
    """A batch, or any part of one, with its tensors in pinned memory."""
    if isinstance(value, Tensor):
        return value.contiguous().pin_memory()
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(pinned, value))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: pinned(getattr(value, field.name)) for field in fields(value)})
    return value


def _with_pixels(batch: Batch, dtype: torch.dtype, change: Callable[[Tensor], Tensor]) -> Batch:
    def is_pixels(data: object) -> bool:
        return isinstance(data, Tensor) and data.dtype == dtype and data.dim() > 3

    inputs: Any = batch.inputs
    return replace(batch, inputs=tuple(replace(x, data=change(x.data)) if is_pixels(x.data) else x for x in inputs))


def _statistics(format: ImageFormat, device: torch.device) -> Tensor:
    """The mean and the deviation, [2, 3, 1, 1]."""
    return to_device(torch.tensor([format.mean, format.std]), device)[..., None, None]


def _normalized(levels: Tensor, format: ImageFormat) -> Tensor:
    mean, std = _statistics(format, levels.device)
    return levels.float().div_(255).sub_(mean).div_(std)
