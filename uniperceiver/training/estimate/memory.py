"""The bytes of the tensors on one rank. The allocator's slack and the libraries' own buffers are not counted."""

from collections.abc import Sequence

from uniperceiver.parallel.plan import Mode
from uniperceiver.training.estimate.workload import FLOAT, Share, Visit, Workload


def memory(share: Share, workloads: Sequence[Workload]) -> dict[str, float]:
    """By kind, for the task that needs most. They do not all peak at the same moment."""
    setup, solver = share.setup, share.setup.solver
    learning = FLOAT * sum(each.stored for each in share.held if each.learns)
    # A schedule lives as long as the run, with a buffer for each microbatch that comes in from either side.
    buffers = share.neighbours * solver.accumulate * sum(map(share.buffer, workloads))
    return {
        "weights": FLOAT * sum(each.stored for each in share.held),
        "gradients": learning
        * (1 + (solver.normalize_task_gradients and sum(work.chance for work in workloads) > 1.5)),
        "gradient_buckets": learning * setup.plan.uses_ddp(setup.world),
        "optimizer": 2 * learning,
        "ema": learning * bool(solver.ema_decay),
        "gathered_units": _gathered(share),
        # Tasks run one after another.
        **max((_of_task(share, work) for work in workloads), key=lambda sizes: sum(sizes.values())),
        "pipeline_buffers": buffers,
    }


def _gathered(share: Share) -> float:
    """In FSDP2's backward pass: the root and one block, each with its whole gradient, and the block that comes next."""
    weights: dict[int | None, int] = {}
    with_gradients: dict[int | None, int] = {}
    for each in (each for each in share.held if each.shards > 1):
        weights[each.layer] = weights.get(each.layer, 0) + each.used
        with_gradients[each.layer] = with_gradients.get(each.layer, 0) + each.used * (1 + each.learns)
    root = with_gradients.pop(None, 0)
    block = max((size + weights.get((layer or 0) - 1, 0) for layer, size in with_gradients.items()), default=0)
    return FLOAT * (root + block)


def _of_task(share: Share, work: Workload) -> dict[str, float]:
    config, setup, size = share.config, share.setup, share.setup.dtype.itemsize
    kept = merged = again = 0.0
    for layer in share.layers:
        mode, visits = share.modes[layer], [visit for visit in share.visits(work, layer) if visit.learns]
        own = sum(_kept(share, visit, mode) for visit in visits)
        weights = size * sum(map(share.merged, visits))
        kept, merged = kept + own, merged + weights * (mode != "block")
        if mode is not None:
            again = max(again, sum(_kept(share, visit, None) for visit in visits) - own + weights * (mode == "block"))
    if share.stage == 0:
        kept += FLOAT * config.width * sum(span.length * sequences for span, sequences in share.spans(work))
    logits = 0.0
    if share.stage == share.plan.pipeline - 1:
        predictions = work.predictions * share.rows(work) / work.rows
        pairs = work.rows if setup.solver.is_joint else share.rows(work)
        logits = FLOAT * (3 * pairs**2 if work.paired else predictions * work.candidates)
        kept += logits + (FLOAT + 2 * size) * config.width * predictions
    # Autocast keeps its copy of each weight until the forward pass ends. Merged experts are cast after merging.
    cast = sum(each.used for each in share.held if config.experts.by_token or not each.is_expert)
    # A gradient is made before it is added to the earlier ones. The largest is usually that of the word table.
    gradient = FLOAT * max((each.used for each in share.held if each.learns), default=0)
    return {
        "cast_weights": size * cast * (size < FLOAT),
        "merged_weights": merged * _in_flight(share),
        "activations": kept * _in_flight(share) + FLOAT * work.pixels / share.data_ranks,
        # The gradients of the logits are gone before the first block is computed again.
        "backward_pass": max(again + gradient, 2 * logits),
    }


def _in_flight(share: Share) -> float:
    """The most microbatches whose activations the rank has at once, under the 1F1B schedules."""
    ranks, virtual, later = share.plan.pipeline, share.plan.virtual_stages, share.plan.pipeline - 1 - share.stage
    ahead = later + 1 if virtual == 1 else ((virtual - 1) * ranks + 2 * later + 1) / virtual
    return min(ahead, share.setup.solver.accumulate)


def _kept(share: Share, visit: Visit, mode: Mode) -> float:
    """What a block keeps of one span for its backward pass."""
    config, span, grid, size = share.config, visit.span, share.plan.grid, share.setup.dtype.itemsize
    width, tower, token = config.shape(span.tower).width, config.tower(span.tower), config.experts.token
    positions, queries = visit.sequences * span.length, visit.sequences * visit.queries
    if mode == "block":
        return FLOAT * width * positions
    # The first norm's input and output, keys and values; queries, attention's output, the second norm's input.
    total = positions * width * (FLOAT + size + 2 * size / grid) + queries * width * (2 * size / grid + FLOAT)
    total += 2 * size * width / grid * visit.sequences * span.joined * (queries > 0) + size * queries * span.masked
    total += 2 * size * width * queries * (bool(tower.layer_scale) + bool(config.dropout))
    inner = 1 + tower.gated_mlp
    if mode != "activation":
        inner += 1 + tower.gated_mlp + tower.sub_norm + bool(tower.activation_dropout)
    if not (visit.routed and config.experts.by_token):
        return total + size * queries * width * (1 + inner * tower.mlp_ratio) / grid
    inner_width = inner * width * (token.mlp_ratio or tower.mlp_ratio)
    router = FLOAT * width * (1 + (config.experts.router == "context"))
    # Each choice has its own copy of the token, and its own output.
    total += queries * (router + size * (2 * config.experts.top_k * width + token.shared_experts * inner_width))
    return total + size * inner_width * share.dispatched(visit)
