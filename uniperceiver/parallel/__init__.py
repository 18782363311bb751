"""Spreading the one model over ranks, from outside."""

from uniperceiver.parallel.mesh import Mesh, joining_ranks
from uniperceiver.parallel.placed import Placed, parallelize
from uniperceiver.parallel.plan import Parallelism
from uniperceiver.parallel.recompute import Recompute

__all__ = ["Mesh", "Parallelism", "Placed", "Recompute", "joining_ranks", "parallelize"]
