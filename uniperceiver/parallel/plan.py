"""A layout as plain numbers: which are possible, and where each rank stands in one. Nothing here communicates."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

from uniperceiver.errors import InputError
from uniperceiver.model import ModelConfig

Mode = Literal["block", "activation"] | None
"""What a layer computes again in the backward pass."""


class Coordinates(NamedTuple):
    """Where a rank stands. The first four fix it, and the rest are ways of dividing `data`."""

    stage: int
    data: int
    """Its share of each batch."""
    x: int
    y: int
    expert: int
    expert_set: int
    """Which of the groups that hold all experts between them it is in."""
    shard: int
    shard_set: int
    expert_shard: int
    """As `shard`, among the ranks that hold the same experts."""
    expert_shard_set: int


@dataclass(frozen=True)
class Parallelism:
    """The ranks are `pipeline` x data x `tensor`. Expert and FSDP2 groups are both formed among the data ranks."""

    expert: int = 1
    shard: int = 1
    pipeline: int = 1
    tensor: tuple[int, int] = (1, 1)
    overlap: bool = False
    """Whether the tensor grid multiplies while it communicates."""
    virtual_stages: int = 1
    stage_layers: tuple[int, ...] = ()
    """The layers in each stage, virtual ones included. By default they are as equal as can be."""
    overlap_gradients: bool = False
    """Whether ranks that all hold the whole model sum their gradients during the backward pass."""

    def uses_ddp(self, world: int) -> bool:
        return self.overlap_gradients and world > 1 and not self.splits_weights

    @property
    def grid(self) -> int:
        return math.prod(self.tensor)

    @property
    def splits_weights(self) -> bool:
        return max(self.expert, self.shard, self.grid, self.pipeline) > 1

    @property
    def fewest_ranks(self) -> int:
        return self.pipeline * self.grid * math.lcm(self.expert, self.shard)

    def data_ranks(self, world: int) -> int:
        return world // (self.pipeline * self.grid)

    def expert_shard(self, world: int) -> int:
        """The ranks that FSDP2 splits each expert over."""
        return math.gcd(self.shard, self.data_ranks(world) // self.expert)

    def locate(self, rank: int, world: int) -> Coordinates:
        # Neighbouring ranks share a machine, so they go to the tensor grid, which communicates most.
        rest, y = divmod(rank, self.tensor[1])
        rest, x = divmod(rest, self.tensor[0])
        stage, data = divmod(rest, self.data_ranks(world))
        expert_set, expert = divmod(data, self.expert)
        shard_set, shard = divmod(data, self.shard)
        expert_shard_set, expert_shard = divmod(expert_set, self.expert_shard(world))
        return Coordinates(stage, data, x, y, expert, expert_set, shard, shard_set, expert_shard, expert_shard_set)

    def partition(self, same: tuple[str, ...], world: int) -> tuple[int, ...]:
        """For each rank, the first that agrees with it in these coordinates."""
        keys = [tuple(getattr(self.locate(rank, world), name) for name in same) for rank in range(world)]
        return tuple(map(keys.index, keys))

    def stages(self, depth: int) -> list[range]:
        """The layers of each stage. Stage s runs on the ranks whose `stage` is s mod `pipeline`."""
        count = self.pipeline * self.virtual_stages
        even = [-(-depth * stage // count) for stage in range(count + 1)]
        edges = [0, *accumulate(self.stage_layers)] if self.stage_layers else even
        return list(map(range, edges, edges[1:]))

    def stage_of(self, layer: int, depth: int) -> int:
        """The `stage` of the ranks that hold a layer."""
        return next(index for index, layers in enumerate(self.stages(depth)) if layer in layers) % self.pipeline

    def microbatches(self, wanted: int) -> int:
        """The fewest, not below `wanted`, that the pipeline's schedule takes."""
        return -(-wanted // self.pipeline) * self.pipeline if self.virtual_stages > 1 else max(wanted, self.pipeline)

    def for_model(self, config: ModelConfig) -> "Parallelism":
        """With more ranks in an expert group than experts, it becomes several groups of one expert per rank."""
        experts = config.experts.num_experts
        return replace(self, expert=experts) if experts < self.expert and self.expert % experts == 0 else self

    def check_ranks(self, world: int) -> None:
        """Refuse a layout that this many ranks cannot form."""
        if len(self.tensor) != 2:
            raise InputError(f"PARALLEL.TENSOR takes two numbers, such as [2, 1], not {list(self.tensor)}.")
        if min(self.expert, self.shard, self.pipeline, self.virtual_stages, *self.tensor, *self.stage_layers) < 1:
            raise InputError(f"Every size in a layout must be at least 1: {self}.")
        if world % (needed := self.fewest_ranks):
            keys = {"EXPERT": self.expert, "SHARD": self.shard, "PIPELINE": self.pipeline, "TENSOR": list(self.tensor)}
            given = " and ".join(f"PARALLEL.{key} {value}" for key, value in keys.items() if value not in (1, [1, 1]))
            raise InputError(
                f"With {given}, the number of ranks must be a multiple of {needed}, but it is {world}. "
                f"Change the layout, or start it with: torchrun --nproc-per-node {needed} -m uniperceiver train ..."
            )
        _refuse(
            (self.pipeline > 1 and self.shard > 1,
             "PARALLEL.PIPELINE cannot be combined with SHARD, which would gather each block for every microbatch"),
            (self.pipeline == 1 and (self.virtual_stages > 1 or bool(self.stage_layers)),
             "PARALLEL.VIRTUAL_STAGES and STAGE_LAYERS need a PARALLEL.PIPELINE above 1"),
            (self.overlap and self.grid == 1, "PARALLEL.OVERLAP needs a PARALLEL.TENSOR grid"),
        )  # fmt: skip

    def check_model(self, config: ModelConfig) -> None:
        """Refuse a layout that does not divide this model."""
        (x, y), count, experts = self.tensor, self.pipeline * self.virtual_stages, config.experts
        towers = [(config.shape(side), config.tower(side).mlp_ratio) for side in ("image", "text")]
        sizes = [(shape.kv_heads, shape.width, round(shape.width * ratio)) for shape, ratio in towers]
        _refuse(
            (self.expert > 1 and not any(map(config.has_experts, range(config.depth))),
             "PARALLEL.EXPERT needs a model with experts; set MOE.ROUTER"),
            (bool(experts.folded) and max(self.expert, self.shard) > 1,
             "a folded model cannot be split by PARALLEL.EXPERT or SHARD; use the one that it was folded from"),
            (experts.num_experts % self.expert > 0,
             f"of PARALLEL.EXPERT {self.expert} and MOE.NUM_EXPERTS {experts.num_experts}, one must divide the other"),
            *((heads % self.grid > 0,
               f"the {heads} heads of keys and values cannot be dealt out to the {self.grid} ranks of PARALLEL.TENSOR")
              for heads, _, _ in sizes),
            *((inner % x > 0 or width % y > 0,
               f"in PARALLEL.TENSOR [{x}, {y}], x must divide the MLP's {inner} and y the width of {width}")
              for _, width, inner in sizes),
            (self.grid > 1 and experts.rank > 0 and not experts.folded,
             "PARALLEL.TENSOR cannot split low-rank experts; use SHARD, EXPERT or PIPELINE"),
            (count > config.depth, f"PARALLEL.PIPELINE has {count} stages for only {config.depth} layers"),
            (bool(self.stage_layers) and (len(self.stage_layers), sum(self.stage_layers)) != (count, config.depth),
             f"PARALLEL.STAGE_LAYERS must be {count} numbers that add up to the {config.depth} layers"),
        )  # fmt: skip


def _refuse(*rules: tuple[bool, str]) -> None:
    for broken, problem in rules:
        if broken:
            raise InputError(f"Impossible layout: {problem}.")


@dataclass(frozen=True)
class Recompute:
    """Trades time for memory, by budgets of layers per stage, counted from its first. -1 is all."""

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
