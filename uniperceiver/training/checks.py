"""Signs that a run cannot work or has gone wrong, which would not otherwise stop it."""

import logging

import torch

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.training.solver import Solver
from uniperceiver.training.tally import Progress

_LARGEST_WEIGHT = torch.finfo(torch.float16).max
"""No working model comes near it."""

logger = logging.getLogger(__name__)


def warn_of_unreached_weights(solver: Solver) -> None:
    """Once every task has had a step. An expert counts as reached if any of its layer's was."""

    def without_expert(name: str) -> object:
        role = solver.sharded.model.roles[name]
        return name if role.expert is None else role._replace(expert=0)

    sharded = solver.sharded
    reached = {
        without_expert(name) for some in comm.gather_results(solver.reached, sharded.mesh.world) for name in some
    }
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
