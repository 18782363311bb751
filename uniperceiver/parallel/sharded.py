"""`parallelize`, and the model that it leaves: what each rank holds, and the sums and gathers over those parts.

One rule covers every layout. The loss is the sum of the ranks' losses, and every collective has its exact adjoint as
its backward pass, so the gradient of a part is the sum of its gradients on the ranks that hold it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.layers.block import Branch
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model.roles import Role, initial_value
from uniperceiver.moe import MLP, FusedExperts, TokenMoE
from uniperceiver.parallel.data import replicate, shard_block, shard_root
from uniperceiver.parallel.mesh import Mesh
from uniperceiver.parallel.parts import Region, holding
from uniperceiver.parallel.plan import Recompute
from uniperceiver.parallel.stages import RemoteBlock, relay_between_stages
from uniperceiver.parallel.tensor import split_branch
from uniperceiver.segments import to_device

Result = TypeVar("Result")
_BUCKET = 1 << 23
"""About as many gradient values are summed in one collective."""


class Part(NamedTuple):
    """What this rank stores of one parameter."""

    value: nn.Parameter
    """A plain tensor under every layout, for the optimizer. It shares its memory with the model's parameter."""
    region: Region
    holders: comm.Group
    shards: int

    @property
    def is_first(self) -> bool:
        """Whether this rank is the one that counts and saves it."""
        return comm.rank(self.holders) == 0


def parallelize(
    model: UniPerceiver,
    mesh: Mesh | None = None,
    *,
    recompute: Recompute | None = None,
    weights: Callable[[str], Tensor] | None = None,
) -> "ShardedModel":
    """Change `model`, in place, into this rank's share of it. All ranks must call this together.

    A model on the meta device is filled a block at a time, so that no rank ever holds the whole. `weights(name)` gives
    each whole tensor; by default they are the model's own or, on the meta device, the initial ones for seed 0.
    """
    mesh, config, encoder = mesh or Mesh(device=model.device), model.config, model.encoder
    plan = mesh.plan
    plan.check_model(config)
    holdings = {name: holding(role, config, plan, mesh.rank, mesh.size) for name, role in model.roles.items()}
    holders = {same: mesh.group(*same) for same in dict.fromkeys(each.same for each in holdings.values())}
    experts, grid = mesh.group("stage", "x", "y", "expert_set"), mesh.group("stage", "data")
    x, y = mesh.group("stage", "data", "y"), mesh.group("stage", "data", "x")
    shapes = {name: each.shape for name, each in model.named_parameters()}
    learning = [name for name, each in model.named_parameters() if each.requires_grad]
    if plan.expert > 1 and not config.experts.rank:
        _check_experts_learn_alike(model.roles, set(learning))

    def fill(layer: int | None) -> None:
        """The parameters of one block, or those of none."""
        for name, old in list(model.named_parameters()):
            role, used = model.roles[name], holdings[name].used if holdings[name].layer == layer else None
            if used is not None and (weights or old.device != mesh.device or not used.is_whole):
                value = weights(name) if weights else initial_value(config, name, role, 0) if old.is_meta else old
                part = used.cut(value.detach()).to(mesh.device, old.dtype, copy=True).contiguous()
                owner, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(owner), leaf, nn.Parameter(part, old.requires_grad))

    for layer, mode in enumerate((recompute or Recompute()).modes(plan, config.depth)):
        if plan.stage_of(layer, config.depth) != mesh.at.stage:
            encoder.blocks[layer] = RemoteBlock().train(model.training)
            continue
        block = encoder.blocks[layer]
        for module in list(block.modules()):
            if isinstance(module, FusedExperts | TokenMoE) and experts is not None:
                module.shard(experts)
            if isinstance(module, Branch) and grid is not None:
                split_branch(module, x, y, grid, plan.overlap)
        fill(layer)
        if mode == "block":  # Stopping at the last saved tensor could leave ranks at different collectives.
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, early_stop=mesh.size == 1)
        for module in block.modules():
            if mode == "activation" and isinstance(module, MLP):
                module.recompute_activation = True
        if plan.shard > 1:
            shard_block(block, mesh)
    fill(None)
    encoder.group = mesh.data if max(plan.expert, plan.shard) > 1 else None
    if plan.splits_weights:  # Only whole weights are rounded.
        encoder.prepared.int8 = False
    if plan.pipeline > 1:
        relay_between_stages(encoder.blocks, mesh)
    root = shard_root(encoder, mesh) if plan.shard > 1 else None

    parts = {}
    for name, parameter in model.named_parameters():
        held = holdings[name]
        assert held.stored is not None
        if hasattr(parameter, "to_local"):
            parameter = nn.Parameter(parameter.detach().to_local(), parameter.requires_grad)  # type: ignore[attr-defined]
        parts[name] = Part(parameter, held.stored, holders[held.same], held.shards)
    return ShardedModel(model, mesh, parts, shapes, learning, list(holders.values()), root)


def _check_experts_learn_alike(roles: Mapping[str, Role], learning: set[str]) -> None:
    """A rank whose own experts are all frozen would stay out of a backward pass that the others wait in."""
    first: dict[Role, bool] = {}
    for name, role in roles.items():
        learns = name in learning
        if role.expert is not None and first.setdefault(role._replace(expert=0), learns) != learns:
            raise InputError(
                f"With PARALLEL.EXPERT, a layer's experts must be frozen alike, but {name} differs from the first."
            )


@dataclass(eq=False)
class ShardedModel:
    """A model as one rank holds it. Except for `parts`, what it offers must be called on all ranks together."""

    model: UniPerceiver
    mesh: Mesh
    parts: dict[str, Part]
    shapes: dict[str, torch.Size]
    """Of every parameter of the whole model."""
    trainable: list[str]
    _holders: list[comm.Group]
    """In an order on which all ranks agree, whichever parts each of them holds."""
    _root: Any

    def __post_init__(self) -> None:
        model, mesh = self.model, self.mesh
        self._sharded = {name: each for name, each in model.named_parameters() if each is not self.parts[name].value}
        self._replicas = replicate(model, mesh) if self.trainable and mesh.plan.uses_ddp(mesh.size) else None
        self._is_summed = False

    def call(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """`work(*arguments)`, for anything that uses the model: a forward pass and its loss, or a whole evaluation."""
        if self._root is None:
            return work(*arguments)
        result = self._root(partial(work, *arguments))
        if not torch.is_grad_enabled():
            self._root.reshard()
        return result

    def call_last(self, work: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """`call`, for the last loss before `sum_gradients`. Its backward pass may do that sum as it goes."""
        if self._replicas is None:
            return self.call(work, *arguments)
        loss = self._replicas(partial(work, *arguments))
        self._is_summed = loss.requires_grad
        return loss

    def sum_gradients(self) -> None:
        """Turn each rank's own gradients into those of the whole loss, in `parts`. Call it once after backward passes.

        A part that no rank has used keeps None, as it would in one process.
        """
        for name, parameter in self._sharded.items():
            if parameter.grad is not None:  # FSDP2 has taken the mean over its group.
                self.parts[name].value.grad = parameter.grad.to_local() * self.parts[name].shards  # type: ignore[attr-defined]
                parameter.grad = None
        if self.mesh.world is None or self._is_summed:
            self._is_summed = False
            return
        own = [name in self.parts and self.parts[name].value.grad is not None for name in self.trainable]
        by_holders: dict[comm.Group, list[Tensor]] = {group: [] for group in self._holders}
        for name, used in zip(self.trainable, comm.all_reduce_max(own, self.mesh.world), strict=True):
            if used and (part := self.parts.get(name)) is not None:
                part.value.grad = torch.zeros_like(part.value) if part.value.grad is None else part.value.grad
                by_holders[part.holders].append(part.value.grad)
        for group, gradients in by_holders.items():
            if group is not None:
                _sum_in_buckets(gradients, group)

    def squared_gradient_norms(self) -> Tensor:
        """For each of `trainable`, of its whole gradient, equal on all ranks."""
        counted = {
            index: part.value.grad
            for index, name in enumerate(self.trainable)
            if (part := self.parts.get(name)) is not None and part.is_first and part.value.grad is not None
        }
        squares = torch.zeros(len(self.trainable), device=self.mesh.device)
        if counted:
            # No public function gives many tensors' norms in one kernel.
            norms = torch.stack(torch._foreach_norm(list(counted.values())))
            squares.index_copy_(0, to_device(torch.tensor(list(counted)), self.mesh.device), norms.square())
        return comm.all_reduce(squares, self.mesh.world)

    def gather(self, scratch: Path | None = None) -> dict[str, Tensor]:
        """On rank 0 the whole weights; on other ranks nothing.

        Tensors that have to be put together are backed by files in `scratch`, if it is given, rather than by memory.
        """
        mesh, gathered = self.mesh, {}
        for name, shape in self.shapes.items():
            first = holding(self.model.roles[name], self.model.config, mesh.plan, 0, mesh.size).stored
            if first is None or not first.is_whole:
                total = torch.zeros(shape)
                if (part := self.parts.get(name)) is not None and part.is_first:
                    part.region.paste(part.value.detach().cpu(), total)
                dist.reduce(total := total.to(mesh.device), 0)
                if mesh.rank == 0:
                    file = torch.from_file(str(scratch / name), True, total.numel()) if scratch else None
                    gathered[name] = total.cpu() if file is None else file.view(shape).copy_(total)
            elif mesh.rank == 0:
                gathered[name] = self.parts[name].value.detach()
        return gathered


def _sum_in_buckets(gradients: list[Tensor], group: dist.ProcessGroup) -> None:
    ends = accumulate(each.numel() for each in gradients)
    for _, run in groupby(zip(ends, gradients, strict=True), key=lambda pair: pair[0] // _BUCKET):
        bucket = [gradient for _, gradient in run]
        dist.all_reduce(flat := torch.cat([each.flatten() for each in bucket]), group=group)
        for gradient, summed in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            gradient.copy_(summed.view(gradient.shape))
