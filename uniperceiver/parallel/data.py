"""Data parallelism: FSDP2 where the weights are split, and `DistributedDataParallel` where every rank has them all."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from uniperceiver import comm
from uniperceiver.moe import FusedExperts, TokenMoE
from uniperceiver.parallel.mesh import Mesh


class _Work(nn.Module):
    """Its forward pass is any work with the module, since PyTorch's wrappers act around a forward pass."""

    def __init__(self, module: nn.Module, *, caches_casts: bool) -> None:
        super().__init__()
        self.module, self.caches_casts = module, caches_casts

    def forward(self, work: Callable[[], Any]) -> Any:
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(cached and self.caches_casts)
        try:
            return work()
        finally:
            torch.set_autocast_cache_enabled(cached)


def replicate(model: nn.Module, mesh: Mesh) -> nn.Module:
    """The backward pass of a loss that the result has computed leaves all gradients so far summed over the ranks."""
    # A group of its own keeps its collectives apart from those that the loss makes in the same backward pass.
    group, work = comm.split_world(lambda _: 0, mesh.timeout), _Work(model, caches_casts=True)
    replicas = DistributedDataParallel(work, process_group=group, find_unused_parameters=True, init_sync=False)
    replicas.register_comm_hook(group, _sum)
    return replicas


def _sum(group: Any, bucket: dist.GradBucket) -> Future[Tensor]:
    """In place of the mean, since the loss is the sum of the ranks' losses."""
    return dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future().then(lambda done: done.value()[0])


def shard_block(block: nn.Module, mesh: Mesh) -> None:
    """A block is a unit of FSDP2, and experts that are spread over ranks are units inside it."""
    from torch.distributed.fsdp import register_fsdp_forward_method

    spread = [each.experts for each in block.modules() if isinstance(each, FusedExperts | TokenMoE)]
    replicas, kept = mesh.group("stage", "x", "y", "expert", "expert_shard_set"), set()
    for experts in spread if mesh.plan.expert > 1 else ():
        if replicas is None:
            kept |= set(experts.parameters())
        else:
            _shard(experts, replicas, mesh, set())
    _shard(block, mesh.group("stage", "x", "y", "shard_set"), mesh, kept)
    register_fsdp_forward_method(block, "prepare")


def shard_root(encoder: nn.Module, mesh: Mesh) -> nn.Module:
    """The unit of the embeddings, gates and heads. They are whole during the work that the result is called with."""
    root = _Work(encoder, caches_casts=False)  # Autocast would keep its copy of every gathered weight until the end.
    unsharded = {each for each in encoder.get_submodule("blocks").parameters() if not hasattr(each, "to_local")}
    _shard(root, mesh.group("stage", "x", "y", "shard_set"), mesh, unsharded)
    return root


def _shard(module: nn.Module, group: Any, mesh: Mesh, kept: set[nn.Parameter]) -> None:
    from torch.distributed.fsdp import fully_shard

    devices = dist.DeviceMesh.from_group(group, mesh.device.type)
    fully_shard(module, mesh=devices, reshard_after_forward=True, ignored_params=kept)
