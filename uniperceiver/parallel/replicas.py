"""Plain data parallelism with `DistributedDataParallel`, which sums gradients while the backward pass goes on."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from uniperceiver import comm
from uniperceiver.parallel.mesh import Mesh


class _Work(nn.Module):
    """Its forward pass is any work with the model that ends in a loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def replicate(model: nn.Module, mesh: Mesh) -> nn.Module:
    """The backward pass of a loss that the result has computed leaves all gradients so far summed over the ranks."""
    # A group of its own keeps its collectives apart from those that the loss makes in the same backward pass.
    group = comm.split_world(lambda _: 0, mesh.timeout)
    replicas = DistributedDataParallel(_Work(model), process_group=group, find_unused_parameters=True, init_sync=False)
    replicas.register_comm_hook(group, _sum)
    return replicas


def _sum(group: Any, bucket: dist.GradBucket) -> Future[Tensor]:
    """In place of the mean, since the loss is the sum of the ranks' losses."""
    return dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future().then(lambda done: done.value()[0])
