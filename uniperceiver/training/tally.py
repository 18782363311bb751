"""What a run counts, and the signs that it has gone wrong.

Steps leave tensors here, which are read in one go so that no step waits for a GPU.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.moe import Load
from uniperceiver.training.solver import Solver
from uniperceiver.training.step import StepResult

MOST_SKIPPED_IN_A_ROW = 10
MOST_UNREAD = 50

_LARGEST_WEIGHT = torch.finfo(torch.float16).max
"""No working model comes near it."""

logger = logging.getLogger(__name__)


@dataclass
class Progress:
    """What a run has counted so far. A checkpoint stores it."""

    seconds: float = 0.0
    best_score: float | None = None
    """The highest mean of the trained tasks' main metrics in a validation."""
    best_step: int | None = None
    keeps_last: bool = True
    """True in the runs of earlier releases, which without patience end with the last model and not the best."""
    best_scores: dict[str, dict[str, float]] = field(default_factory=dict)
    last_scores: dict[str, dict[str, float]] = field(default_factory=dict)
    start_scores: dict[str, float] = field(default_factory=dict)
    """Those of step 0, which has no line in the log, until the first line has taken them."""
    validations_without_gain: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: dict[str, int] = field(default_factory=dict)
    bad_files: list[str] = field(default_factory=list)
    recent_losses: dict[str, list[float]] = field(default_factory=dict)
    """Each task's, since the last logged step."""


class Tally:
    def __init__(self, loss_weights: Mapping[str, float], group: comm.Group) -> None:
        self.loss_weights, self.group, self.progress = loss_weights, group, Progress(keeps_last=False)
        self.last: dict[str, float] = {}
        """`loss` and `grad_norm` of the last step that was read."""
        self._unread: list[tuple[int, list[str], Tensor]] = []
        self._loads: dict[str, dict[int, Load]] = {}

    def add(self, step: int, result: StepResult) -> None:
        outcomes, norm, loss_scale = result
        losses = [comm.all_reduce(outcome.loss, self.group) for outcome in outcomes.values()]
        self._unread.append((step, list(outcomes), torch.stack([norm, loss_scale, *losses])))
        self._loads |= {name: outcome.loads for name, outcome in outcomes.items()}
        if len(self._unread) >= MOST_UNREAD:
            self.read()

    def read(self) -> None:
        """Bring `progress` and `last` up to date."""
        unread, self._unread = self._unread, []
        for step, names, numbers in unread:
            norm, loss_scale, *values = numbers.tolist()
            losses = dict(zip(names, values, strict=True))
            self.last = {"loss": sum(self.loss_weights[name] * losses[name] for name in losses), "grad_norm": norm}
            if not math.isfinite(norm):
                self._note_skipped(step, losses, overflow=loss_scale > 1)
                continue
            for name, value in losses.items():
                self.progress.recent_losses.setdefault(name, []).append(value)
                self.progress.skipped_in_a_row.pop(name, None)

    def _note_skipped(self, step: int, losses: dict[str, float], overflow: bool) -> None:
        self.progress.skipped_steps += 1
        broken = [name for name, value in losses.items() if not math.isfinite(value)]
        if overflow and not broken:  # The usual way in which fp16 training finds its loss scale.
            return
        counts = self.progress.skipped_in_a_row
        logger.warning("Skipped step %d: the gradient of %s is not finite.", step, ", ".join(broken or losses))
        for name in broken or losses:
            counts[name] = counts.get(name, 0) + 1
            if counts[name] >= MOST_SKIPPED_IN_A_ROW:
                raise InputError(
                    f"The task {name} gave no finite gradient in {counts[name]} steps running, up to step {step}. "
                    "Lower SOLVER.BASE_LR or set SOLVER.PRECISION fp32, then --resume."
                )

    def summary(self) -> dict[str, float]:
        """Each task's mean loss since the last summary, and its token routers' loads in its last step."""
        progress = self.progress
        values = {f"loss/{name}": fmean(losses) for name, losses in progress.recent_losses.items()}
        progress.recent_losses.clear()
        own = [
            ((name, layer), torch.cat([load.chosen, load.dropped[None]]).cpu())
            for name, loads in self._loads.items()
            for layer, load in loads.items()
        ]
        self._loads = {}
        totals: dict[tuple[str, int], Tensor] = {}
        for key, counts in (each for some in comm.gather_results(own, self.group) for each in some):
            totals[key] = totals.get(key, 0) + counts
        for (name, layer), counts in sorted(totals.items()):
            *shares, dropped = (round(each, 4) for each in (counts / counts[:-1].sum().clamp(min=1e-9)).tolist())
            values |= {f"load/{name}/{layer}/{expert}": share for expert, share in enumerate(shares)}
            values[f"dropped/{name}/{layer}"] = dropped
        counted = {"skipped_steps": progress.skipped_steps, "bad_files": len(progress.bad_files)}
        return values | counted | {"seconds": round(progress.seconds, 2)}


def warn_of_unreached_weights(solver: Solver) -> None:
    """Once every task has had a step. An expert counts as reached if any of its layer's was."""

    def without_expert(name: str) -> object:
        role = solver.sharded.model.roles[name]
        return name if role.expert is None else role._replace(expert=0)

    sharded = solver.sharded
    reached = set(map(without_expert, chain(*comm.gather_results(solver.reached, sharded.mesh.world))))
    sizes = {name: sharded.shapes[name].numel() for name in sharded.trainable}
    idle = {name: size for name, size in sizes.items() if without_expert(name) not in reached}
    if sum(idle.values()) > sum(sizes.values()) / 20:
        logger.warning(
            "No task uses %.2fM of the %.2fM parameters that were to be trained, such as %s. They stay as they are, "
            "and only take up memory.%s",
            sum(idle.values()) / 1e6, sum(sizes.values()) / 1e6, max(idle, key=idle.__getitem__),
            " Check MOE.ROUTER and MOE.LAYERS." * any(without_expert(name) != name for name in idle),
        )  # fmt: skip


def check_not_diverged(solver: Solver, progress: Progress, step: int) -> None:
    """At the end, for a run too short to have been stopped by its skipped steps."""
    healthy = all(each.detach().abs().lt(_LARGEST_WEIGHT).all() for each in solver.parameters.values())
    stuck = max(progress.skipped_in_a_row.values(), default=0) >= min(max(step, 1), 3)
    if comm.all_reduce_max([stuck or not healthy], solver.sharded.mesh.world)[0]:
        raise InputError(
            f"Training has diverged: after step {step}, the {'gradients' if healthy else 'weights'} are out of range, "
            f"so no final model is saved. Start again with a SOLVER.BASE_LR below {solver.config.base_lr:g}."
        )
