"""The blocks of a pipeline's other stages, as one rank sees them. Evaluation runs through these like any model."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from uniperceiver import comm
from uniperceiver.layers.block import Choices, Span
from uniperceiver.moe import Load
from uniperceiver.parallel.mesh import Mesh


class RemoteBlock(nn.Module):
    """Stands in for a block of another stage, with outputs of the right shapes for the relay to fill."""

    def __init__(self) -> None:
        super().__init__()
        self.towers = nn.ModuleDict()

    def prepare(self, tower: str, choices: Choices, bases: Choices, layout: object, unmerged: bool) -> Choices:
        return choices

    def laid_out(self, tower: str, layout: object) -> Choices:
        return Choices()

    def forward(self, spans: list[Span], prompt: str | None, cache: object) -> tuple[list[Tensor | None], list[Load]]:
        return [None if each.states is None or each.rows is None else each.states[:, each.rows] for each in spans], []


def relay_between_stages(blocks: nn.ModuleList, mesh: Mesh) -> None:
    """In evaluation all stages make every pass, and each gets the states from the one that computed them."""
    group = mesh.group("data", "x", "y")
    for stage, layers in enumerate(mesh.plan.stages(len(blocks))):
        blocks[layers[-1]].register_forward_hook(partial(_relay, group, stage % mesh.plan.pipeline))


def _relay(group: comm.Group, owner: int, block: nn.Module, _: Any, output: Any) -> None:
    for index, states in enumerate(output[0]) if not block.training else ():
        if states is not None:
            output[0][index] = states.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(output[0][index], group=group, group_src=owner)
