"""What a layout will cost each rank, by arithmetic on shapes. Nothing is allocated and nothing communicates."""

from collections.abc import Sequence
from typing import Any

from uniperceiver.loading.model import UniPerceiver
from uniperceiver.training.estimate.memory import memory
from uniperceiver.training.estimate.traffic import traffic
from uniperceiver.training.estimate.workload import Setup, Share, Workload


def estimate(model: UniPerceiver, workloads: Sequence[Workload], setup: Setup) -> dict[str, Any]:
    """The parameters of a whole `model`, which may be on the meta device, and the costs of its `ranks`.

    Those are the first rank of each pipeline stage. The others of a stage store no more.
    """
    experts, sizes = model.config.experts, {name: each.numel() for name, each in model.named_parameters()}
    total, in_experts = sum(sizes.values()), sum(size for name, size in sizes.items() if ".experts." in name)
    chosen, among = (1, len(experts.folded)) if experts.folded else (experts.top_k, experts.num_experts)
    shares = {rank: Share(model, setup, rank) for rank in range(0, setup.world, setup.world // setup.plan.pipeline)}
    return {
        "parameters": total,
        "trainable_parameters": sum(each.numel() for each in model.parameters() if each.requires_grad),
        # All but the experts that one token or route does not choose.
        "active_parameters": total - in_experts + in_experts * chosen // among,
        "ranks": [
            {
                "rank": rank,
                "stored_parameters": sum(each.stored for each in share.held),
                "estimated_memory_bytes": _with_total(memory(share, workloads)),
                "estimated_traffic_bytes": _with_total(traffic(share, workloads)),
            }
            for rank, share in shares.items()
        ],
    }


def _with_total(sizes: dict[str, float]) -> dict[str, int]:
    rounded = {kind: round(size) for kind, size in sizes.items()}
    return rounded | {"total": sum(rounded.values())}
