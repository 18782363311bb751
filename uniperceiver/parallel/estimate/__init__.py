"""What a layout will cost each rank, by arithmetic on shapes. Nothing is allocated and nothing communicates."""

from collections.abc import Sequence
from typing import NamedTuple

from uniperceiver.loading.model import UniPerceiver
from uniperceiver.parallel.estimate.memory import memory
from uniperceiver.parallel.estimate.traffic import traffic
from uniperceiver.parallel.estimate.workload import Setup, Share, Workload


class RankEstimate(NamedTuple):
    rank: int
    stored_parameters: int
    """Exact."""
    memory: dict[str, int]
    """Bytes by kind, for the task that needs most. They do not all peak at the same moment."""
    traffic: dict[str, int]
    """Bytes by kind that it sends in an average step. It receives about as many."""


class Estimate(NamedTuple):
    parameters: int
    trainable_parameters: int
    active_parameters: int
    """All but the experts that one token or route does not choose."""
    ranks: list[RankEstimate]
    """The first rank of each pipeline stage. The others of a stage store no more."""


def estimate(model: UniPerceiver, workloads: Sequence[Workload], setup: Setup) -> Estimate:
    """`model` is whole, and may be on the meta device."""
    experts, sizes = model.config.experts, {name: each.numel() for name, each in model.named_parameters()}
    in_experts = sum(size for name, size in sizes.items() if ".experts." in name)
    chosen, among = (1, len(experts.folded)) if experts.folded else (experts.top_k, experts.num_experts)
    ranks = []
    for rank in range(0, setup.world, setup.world // setup.plan.pipeline):
        share = Share(model, setup, rank)
        costs = ({kind: round(size) for kind, size in each(share, workloads).items()} for each in (memory, traffic))
        ranks.append(RankEstimate(rank, sum(each.stored for each in share.held), *costs))
    total, trainable = sum(sizes.values()), sum(each.numel() for each in model.parameters() if each.requires_grad)
    return Estimate(total, trainable, total - in_experts + in_experts * chosen // among, ranks)
