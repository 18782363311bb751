"""Trading time for memory by computing activations again in the backward pass."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import nn
from torch.utils.checkpoint import checkpoint

from uniperceiver.moe import MLP
from uniperceiver.parallel.plan import Parallelism

Mode = Literal["block", "activation"] | None


@dataclass(frozen=True)
class Recompute:
    """Budgets of layers per stage, counted from its first. -1 is all."""

    blocks: int = 0
    activations: int = 0
    """Of the layers after those, how many recompute only their MLP's activation."""
    per_rank: bool = False
    """Whether the virtual stages of a rank share one budget, taking turns."""

    def modes(self, plan: Parallelism, depth: int) -> list[Mode]:
        blocks, activations = (depth**2 if each < 0 else each for each in (self.blocks, self.activations))
        modes: list[Mode] = []
        for stage, layers in enumerate(plan.stages(depth)):
            for place in range(len(layers)):
                turn = place * plan.virtual_stages + stage // plan.pipeline if self.per_rank else place
                modes.append("block" if turn < blocks else "activation" if turn < blocks + activations else None)
        return modes


def apply_recompute(block: nn.Module, mode: Mode, *, communicates: bool) -> None:
    if mode == "block":
        # Stopping at the last saved tensor could leave ranks at different collectives.
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, early_stop=not communicates)
    for module in block.modules() if mode == "activation" else ():
        if isinstance(module, MLP):
            module.recompute_activation = True
