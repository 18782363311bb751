"""Spreading the one model over ranks, from outside."""

from uniperceiver.parallel.mesh import Mesh, joining_ranks, on_first, together
from uniperceiver.parallel.parts import Region
from uniperceiver.parallel.plan import Parallelism, Recompute
from uniperceiver.parallel.sharded import ShardedModel, parallelize

__all__ = ["Mesh", "Parallelism", "Recompute", "joining_ranks", "parallelize"]
