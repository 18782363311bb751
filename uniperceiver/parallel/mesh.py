"""The ranks of a run: joining them, and the groups that a layout forms of them."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.parallel.plan import Parallelism

Result = TypeVar("Result")


class Mesh:
    """This rank's place in a layout. Without a process group it is the only rank.

    Expert and FSDP2 groups overlap in ways that no rectangular `DeviceMesh` describes, so a group is named by the
    `Coordinates` that its ranks have in common. All ranks must ask for new groups in the same order.
    """

    def __init__(
        self, plan: Parallelism | None = None, device: torch.device | str = "cpu", timeout: timedelta | None = None
    ) -> None:
        self.plan, self.device, self.timeout = plan or Parallelism(), torch.device(device), timeout
        self.world = comm.world()
        self.size, self.rank = comm.size(self.world), comm.rank(self.world)
        self.plan.check_ranks(self.size)
        self.at = self.plan.locate(self.rank, self.size)
        self._groups: dict[tuple[int, ...], comm.Group] = {(0,) * self.size: self.world}
        self.data = self.group("stage", "x", "y")
        """The ranks that share out a batch."""

    def group(self, *same: str) -> comm.Group:
        """The ranks that agree with this one in these coordinates."""
        partition = self.plan.partition(same, self.size)
        if partition not in self._groups:
            self._groups[partition] = comm.split_world(partition.__getitem__, self.timeout)
        return self._groups[partition]


def on_first(group: comm.Group, action: Callable[..., Result], *arguments: Any) -> Result:
    """Run `action(*arguments)` on the group's first rank. Every rank gets its result, or its error."""
    return together(group, lambda: action(*arguments) if comm.rank(group) == 0 else None)[0]  # type: ignore[return-value]


def together(group: comm.Group, action: Callable[[], Result]) -> list[Result]:
    """Every rank's result of an action that does not communicate. If a file or input fails one, it fails all."""
    if group is None:
        return [action()]
    try:
        outcome: tuple[Result | None, Exception | None] = action(), None
    except (InputError, OSError) as error:
        outcome = None, error
    outcomes = comm.gather_results(outcome, group)
    if errors := [error for _, error in outcomes if error is not None]:
        raise errors[0]
    return [result for result, _ in outcomes]  # type: ignore[misc]


@contextmanager
def joining_ranks(device: torch.device, timeout: timedelta) -> Iterator[torch.device]:
    """Join the ranks that torchrun's variables describe, if any, and yield this rank's own device."""
    starts = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if device.type == "cuda" and (starts or dist.is_initialized()):
        local = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if local >= torch.cuda.device_count():
            raise InputError(f"There are more ranks on this machine than its {torch.cuda.device_count()} GPUs.")
        device = torch.device("cuda", local)
        torch.cuda.set_device(device)
    if starts and (missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]):
        raise InputError(f"WORLD_SIZE is set, but {missing[0]} is not. Start the ranks with torchrun.")
    try:
        if starts:
            # Flags and counts go from host to host, so that they never wait for a GPU.
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timeout)
        yield device
    except RuntimeError as error:
        # gloo raises plain RuntimeErrors, and a pipeline wraps them.
        cause = error.__cause__ or error
        if not isinstance(cause, dist.DistError) and not re.search("gloo|Connection (reset|closed)", str(cause)):
            raise
        stopping = f"Rank {os.environ.get('RANK', 0)} is stopping"
        said = " ".join(str(cause).partition("Exception raised from")[0].split())  # Without the stack of C++.
        if not re.search("(?i)connection (was )?(reset|closed)|closed by peer|broken pipe|timed? ?out", said):
            raise ConnectionError(f"{stopping}, since the ranks cannot communicate. {said}") from error
        raise ConnectionError(
            f"{stopping}: another rank has died, or has not answered within {timeout.total_seconds():.0f} seconds "
            f"(PARALLEL.TIMEOUT). Add --resume to go on from the last checkpoint. {said}"
        ) from error
    if starts:
        comm.barrier(comm.world())  # Rank 0 may be the one that keeps the ranks' store.
        dist.destroy_process_group()
