"""Turning the plans of steps into batches, here or in loader processes, with the same result."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from uniperceiver.data.sampling import Plan
from uniperceiver.engine.jobs import Job
from uniperceiver.errors import InputError
from uniperceiver.seeding import seeded
from uniperceiver.segments import Batch
from uniperceiver.tasks.visuals import concatenate


class Loaded(NamedTuple):
    step: int
    batches: dict[str, Batch]
    """By task. One whose files were all unreadable is absent."""
    bad_files: dict[str, str]
    """Why each was left out."""


class _Steps(Dataset):
    def __init__(self, jobs: Mapping[str, Job], seed: int) -> None:
        self.jobs, self.seed = jobs, seed

    def __getitem__(self, plan: Plan) -> Loaded | InputError:
        loaded = Loaded(plan.step, {}, {})
        try:
            for name, indices in plan.samples.items():
                self._add(loaded, self.jobs[name], indices)
        except InputError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.
        return loaded

    def _add(self, loaded: Loaded, job: Job, indices: list[int]) -> None:
        records, visuals = [], []
        with seeded(self.seed, "batch", job.name, loaded.step):
            for slot, record in enumerate(job.train[index] for index in indices):
                if record.file is not None:
                    try:
                        visuals.append(
                            job.task.visuals.training_view(record.file, (self.seed, job.name, loaded.step, slot))
                        )
                    except InputError as error:
                        loaded.bad_files[str(record.file)] = f"{record.origin}: {error}"
                        continue
                records.append(record)
            if records:
                loaded.batches[job.name] = job.task.batch(records, concatenate(visuals) if visuals else None)


def _as_it_is(loaded: Any) -> Any:
    return loaded


def _leave_process_group(_: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM then reach the trainer alone, which finishes its step and saves."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def load_steps(jobs: Iterable[Job], plans: Iterable[Plan], seed: int, workers: int) -> Generator[Loaded, None, None]:
    loader = DataLoader(
        _Steps({job.name: job for job in jobs}, seed),
        batch_size=None,
        sampler=plans,
        num_workers=workers,
        collate_fn=_as_it_is,
        worker_init_fn=_leave_process_group,
        generator=torch.Generator(),  # Or else the loader would draw from the ambient one.
    )
    for loaded in loader:
        if isinstance(loaded, InputError):
            raise loaded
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
