"""The bytes that one rank sends in a step, if every collective goes round a ring and tokens spread evenly."""

from collections.abc import Iterable, Sequence

from uniperceiver.training.estimate.workload import FLOAT, Held, Share, Visit, Workload


def _others(ranks: int) -> float:
    """The share of a whole tensor that a rank sends to gather, scatter or exchange it. A sum takes twice that."""
    return (ranks - 1) / ranks


def traffic(share: Share, workloads: Sequence[Workload]) -> dict[str, float]:
    sums = sum(work.chance for work in workloads) if share.setup.solver.normalize_task_gradients else 1
    summed = sum(2 * _others(each.copies) * FLOAT * each.stored for each in share.held if each.learns)
    tasks = [{kind: work.chance * size for kind, size in _of_task(share, work).items()} for work in workloads]
    return {"gradients": sums * summed} | {kind: sum(each[kind] for each in tasks) for task in tasks for kind in task}


def _of_task(share: Share, work: Workload) -> dict[str, float]:
    config, solver, plan, size = share.config, share.setup.solver, share.plan, share.setup.dtype.itemsize
    looks_ahead = solver.accumulate > 1 and solver.is_joint
    forwards = 1 + (looks_ahead and (work.paired or (config.experts.by_token and solver.penalizes)))
    sent = dict.fromkeys(("fsdp", "merged_experts", "tokens", "tensor_grid"), 0.0)
    sent["fsdp"] = _fsdp((each for each in share.held if each.layer is None), forwards)
    for layer in share.layers:
        visits, held = list(share.visits(work, layer)), [each for each in share.held if each.layer == layer]
        # A block runs once for the inputs and once for the targets. Spread experts are entered by every span.
        apart = [each for each in held if each.is_expert and plan.expert > 1]
        sent["fsdp"] += (1 + bool(work.targets)) * _fsdp(set(held) - set(apart), forwards)
        sent["fsdp"] += sum(visit.routed for visit in visits) * _fsdp(apart, forwards)
        for visit in visits:
            runs = forwards + (visit.learns and share.modes[layer] == "block")
            exchanges = 2 * _others(plan.expert) * (runs + visit.learns)
            sent["merged_experts"] += exchanges * FLOAT * share.merged(visit)
            sent["tokens"] += exchanges * size * config.width * share.dispatched(visit)
            forward, backward = _grid(share, visit)
            sent["tensor_grid"] += size * visit.sequences * visit.queries * (runs * forward + visit.learns * backward)
    sent["pipeline"] = share.neighbours * share.buffer(work)
    # Both sides' features are gathered, and their gradients scattered.
    features = 4 * _others(share.data_ranks) * size * work.rows * (config.feature_width or config.width)
    sent = {kind: solver.accumulate * each for kind, each in sent.items()}
    return sent | {"negatives": features * (work.paired and solver.is_joint)}


def _fsdp(unit: Iterable[Held], forwards: int) -> float:
    """A unit is gathered for each forward pass and again for the backward pass, and its gradient is scattered."""
    return sum(_others(each.shards) * FLOAT * each.used * (forwards + 1 + each.learns) for each in unit)


def _grid(share: Share, visit: Visit) -> tuple[float, float]:
    """The values sent for one position, forwards and backwards."""
    config, (x, y) = share.config, share.plan.tensor
    width, tower = config.shape(visit.span.tower).width, config.tower(visit.span.tower)
    attention = 2 * _others(x * y) * width
    if visit.routed and share.config.experts.by_token:
        return attention, attention
    outer, inner = _others(x) * width / y, _others(y) * width * tower.mlp_ratio / x
    forward = attention + 3 * outer + (2 + tower.gated_mlp) * inner + _others(y) * width
    return forward, forward + outer + inner  # Each product gathers its input again.
