"""Taking tokens to their experts and back by sorting and gathering. S tokens of width D, k choices, E experts."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver import comm
from uniperceiver.moe.capacity import count_tokens, queue_places, sort_by_expert
from uniperceiver.moe.mlp import MLP, Step

Experts = Callable[[Tensor, Tensor], Tensor]
"""Runs this rank's L experts on rows sorted by expert, given how many [L] each has. Rows past those give any value."""


def send_sorted(x: Tensor, ids: Tensor, num_experts: int, experts: Experts, group: comm.Group) -> Tensor:
    """x [S, D] and ids [S, k] to outputs [S, k, D], moving only the rows that are needed."""
    order, counts = sort_by_expert(ids, num_experts), count_tokens(ids, num_experts, group)
    rows = x.index_select(0, order // ids.shape[1])
    if group is None:
        outputs = experts(rows, counts.sent)
    else:
        ranks = comm.size(group)
        send, receive = torch.stack(counts).view(2, ranks, -1).sum(dim=2).tolist()
        arrived = comm.all_to_all(rows[: sum(send)], group, send, receive)
        local = torch.arange(num_experts, device=x.device) % (num_experts // ranks)
        by_expert = local.repeat_interleave(counts.received, output_size=len(arrived)).argsort(stable=True)
        done = experts(arrived.index_select(0, by_expert), counts.received.view(ranks, -1).sum(dim=0))
        returned = comm.all_to_all(_unsort(done, by_expert), group, receive, send)
        outputs = F.pad(returned, (0, 0, 0, len(rows) - len(returned)))
    return _unsort(outputs, order).unflatten(0, ids.shape)


def send_padded(x: Tensor, ids: Tensor, num_experts: int, slots: int, experts: Experts, group: comm.Group) -> Tensor:
    """The same through a buffer of `slots` rows per expert, equal on all ranks, so that no shape depends on the ids."""
    ranks, spare = comm.size(group), num_experts * slots
    places = (ids * slots + queue_places(ids, num_experts)).where(ids >= 0, spare).flatten()
    tokens = torch.arange(ids.numel(), device=x.device) // ids.shape[1]
    sources = places.new_full((spare + 1,), len(x)).scatter_(0, places, tokens)[:spare]
    arrived = comm.all_to_all(F.pad(x, (0, 0, 0, 1)).index_select(0, sources), group)
    local = num_experts // ranks
    rows = arrived.unflatten(0, (ranks, local, slots)).transpose(0, 1).flatten(0, 2)
    done = experts(rows, ids.new_full((local,), ranks * slots))
    returned = comm.all_to_all(done.unflatten(0, (local, ranks, slots)).transpose(0, 1).flatten(0, 2), group)
    return F.pad(returned, (0, 0, 0, 1)).index_select(0, places).unflatten(0, ids.shape)


def _unsort(rows: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy_(0, order, rows)


def run_in_turn(experts: Sequence[MLP], rows: Tensor, counts: Tensor) -> Tensor:
    """One expert after another, which on a CPU keeps each one's inner states in the cache."""
    sizes = counts.tolist()
    *parts, dropped = rows.split([*sizes, len(rows) - sum(sizes)])
    # An idle expert runs on no rows in training, so that it has a gradient of zero under any layout.
    pairs = [pair for pair in zip(experts, parts, strict=True) if len(pair[1]) or torch.is_grad_enabled()]
    return torch.cat([*(_at_round_size(expert, part) for expert, part in pairs), torch.zeros_like(dropped)])


def _at_round_size(expert: MLP, rows: Tensor) -> Tensor:
    """In half precision, oneDNN compiles kernels for each new shape, which takes longer than running them."""
    if rows.element_size() > 2 or not rows.is_cpu:
        return expert(rows)
    step = max(1 << max(len(rows).bit_length() - 3, 0), 32)
    return expert(F.pad(rows, (0, 0, 0, -len(rows) % step)))[: len(rows)]


def has_grouped_kernel(rows: Tensor) -> bool:
    """Elsewhere PyTorch's grouped product is a loop that reads the counts for each projection, not once."""
    return rows.is_cuda and rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)


def run_grouped(experts: Sequence[MLP], rows: Tensor, counts: Tensor) -> Tensor:
    """All experts in one product per projection, with the counts left on the device."""
    # The product leaves rows past the last end undefined, so the last expert takes those too.
    ends = F.pad(counts[:-1].cumsum(0), (0, 1), value=len(rows))
    owners = torch.searchsorted(ends, torch.arange(len(rows), device=rows.device), right=True)
    is_idle = ends == F.pad(ends[:-1], (1, 0))

    def stacked(name: str, dtype: torch.dtype) -> Tensor:
        return torch.stack([expert.get_parameter(name) for expert in experts]).to(dtype)

    def per_row(name: str, dtype: torch.dtype) -> Tensor:
        # Gathered before the cast, so that the gradient is summed over the rows in the parameter's precision.
        return stacked(name, experts[0].get_parameter(name).dtype).index_select(0, owners).to(dtype)

    def project(name: str) -> Step:
        def run(x: Tensor) -> Tensor:
            weights = stacked(f"{name}.weight", rows.dtype)
            if weights.requires_grad:  # On Blackwell, the product leaves an idle expert's gradient uninitialised.
                weights.register_hook(lambda gradient: gradient.masked_fill(is_idle[:, None, None], 0))
            y = F.grouped_mm(x.to(rows.dtype), weights.mT, offs=ends.int())
            return y if experts[0].get_submodule(name).bias is None else y + per_row(f"{name}.bias", y.dtype)

        return run

    def norm(x: Tensor) -> Tensor:
        assert isinstance(experts[0].norm, torch.nn.LayerNorm)
        x = F.layer_norm(x, x.shape[-1:], eps=experts[0].norm.eps)
        return x * per_row("norm.weight", x.dtype) + per_row("norm.bias", x.dtype)

    return experts[0].through(rows, project("up"), None if experts[0].norm is None else norm, project("down"))
