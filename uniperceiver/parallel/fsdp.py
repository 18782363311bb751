"""FSDP2: each block is a unit, spread experts are units inside it, and the rest of the encoder is the root."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from uniperceiver.moe import FusedExperts, TokenMoE
from uniperceiver.parallel.mesh import Mesh


def shard_block(block: nn.Module, mesh: Mesh) -> None:
    from torch.distributed.fsdp import register_fsdp_forward_method

    kept = set()
    replicas = mesh.group("stage", "x", "y", "expert", "expert_shard_set")
    for module in list(block.modules()) if mesh.plan.expert > 1 else ():
        if isinstance(module, FusedExperts | TokenMoE) and replicas is None:
            kept |= set(module.experts.parameters())
        elif isinstance(module, FusedExperts | TokenMoE):
            _shard(module.experts, replicas, mesh)
    _shard(block, mesh.group("stage", "x", "y", "shard_set"), mesh, kept)
    register_fsdp_forward_method(block, "merge")


class Root(nn.Module):
    """Its forward pass is any work with the model, during which the embeddings, gates and heads are whole."""

    def __init__(self, encoder: nn.Module, mesh: Mesh) -> None:
        super().__init__()
        self.encoder = encoder
        in_blocks = encoder.get_submodule("blocks").parameters()
        unsharded = {parameter for parameter in in_blocks if not hasattr(parameter, "to_local")}
        _shard(self, mesh.group("stage", "x", "y", "shard_set"), mesh, unsharded)

    def forward(self, work: Callable[[], Any]) -> Any:
        # Autocast would keep its copy of every gathered weight until the work is done.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return work()
        finally:
            torch.set_autocast_cache_enabled(cached)


def _shard(
    module: nn.Module, group: dist.ProcessGroup | None, mesh: Mesh, kept: set[nn.Parameter] | None = None
) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    assert group is not None
    devices = DeviceMesh.from_group(group, mesh.device.type)
    fully_shard(module, mesh=devices, reshard_after_forward=True, ignored_params=kept)
