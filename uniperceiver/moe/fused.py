"""Linear layers: a dense one, and experts that merge into one linear map."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.moe.gates import Decision
from uniperceiver.moe.products import Product, full_precision, linear


class Merged(NamedTuple):
    """The dense weight [out, in] and bias [out] that a decision amounts to."""

    weight: Tensor
    bias: Tensor


Choice = Decision | Merged | None


def own_experts(num_experts: int, group: comm.Group) -> range:
    """The experts that this rank of an expert group holds."""
    each, left = divmod(num_experts, comm.size(group))
    if left:
        raise InputError(
            f"{num_experts} experts cannot be dealt out to {comm.size(group)} ranks. With fewer experts than ranks, "
            "take the group from `comm.expert_groups`."
        )
    return range(comm.rank(group) * each, (comm.rank(group) + 1) * each)


class Dense(nn.Linear):
    """A linear layer that is called like `FusedExperts`, and has no choice to make."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)
        self.product: Product = linear

    def forward(self, x: Tensor, choice: Choice = None, rows: slice | None = None) -> Tensor:
        if rows is None:
            return self.product(x, self.weight, self.bias)
        return self.product(x, self.weight[rows], None if self.bias is None else self.bias[rows])


class _Held(nn.ModuleDict):
    """The experts that this rank holds, keyed by their global index. Calling it mixes those that were chosen."""

    def forward(self, decision: Decision, dtype: torch.dtype | None) -> Merged:
        return Merged(self._mix("weight", decision, dtype), self._mix("bias", decision, dtype))

    def _mix(self, name: str, decision: Decision, dtype: torch.dtype | None) -> Tensor:
        parts = {place: getattr(self[str(i)], name) for place, i in enumerate(decision.experts) if str(i) in self}
        like = getattr(next(iter(self.values())), name)
        if decision.weights is None:
            return parts[0]
        if not parts:  # With nothing to add, this rank's backward pass must still keep step with the others'.
            return torch.zeros_like(like, requires_grad=like.requires_grad) * decision.weights[0]
        with full_precision(like.device):
            if dtype is None:
                return _weighted_sum(parts, decision.weights, like.dtype)
            with torch.no_grad():
                rounded = _weighted_sum(parts, decision.weights, dtype).to(like.dtype)
            if not torch.is_grad_enabled():
                return rounded
            # Only the value is rounded. Without a loss scale, small gradients would vanish in fp16.
            exact = _weighted_sum(parts, decision.weights, like.dtype)
            return rounded + (exact - exact.detach())


def _weighted_sum(parts: dict[int, Tensor], shares: Tensor, dtype: torch.dtype) -> Tensor:
    own = shares if len(parts) == len(shares) else torch.stack([shares[place] for place in parts])
    return _WeightedSum.apply(own.to(dtype), *(part.to(dtype) for part in parts.values()))


class _WeightedSum(torch.autograd.Function):
    """Plain operations would make several temporary tensors of the size of a weight, in both directions."""

    @staticmethod
    def forward(ctx: Any, shares: Tensor, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(shares, *parts)
        total = parts[0] * shares[0]
        for index in range(1, len(parts)):
            total.addcmul_(parts[index], shares[index])
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (shares, *parts), wanted, gradient = ctx.saved_tensors, ctx.needs_input_grad, gradient.contiguous()
        for_shares = torch.stack([gradient.flatten().dot(part.flatten()) for part in parts]) if wanted[0] else None
        return for_shares, *(gradient * shares[i] if wanted[i + 1] else None for i in range(len(parts)))


class FusedExperts(nn.Module):
    """Replaces a linear layer: the chosen experts' weights and biases are mixed, and one product follows.

    Each expert is its own `nn.Linear`, so one that was not chosen has no gradient and costs the optimizer nothing.

    Args:
        merge_dtype: mix in this precision. The result returns to that of the parameters.
    """

    def __init__(
        self, in_features: int, out_features: int, num_experts: int, *, merge_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.num_experts, self.merge_dtype = num_experts, merge_dtype
        self.group: comm.Group = None
        self.product: Product = linear
        self.experts = _Held({str(index): nn.Linear(in_features, out_features) for index in range(num_experts)})

    def spread(self, group: comm.Group) -> None:
        """Keep only this rank's experts. The ranks of `group` must then merge together, on equal decisions."""
        self.group = group
        self.experts = _Held({str(i): self.experts[str(i)] for i in own_experts(self.num_experts, group)})

    def merge(self, decision: Decision) -> Merged:
        """Mix once, for use in many calls. The result is out of date as soon as a parameter changes."""
        weight, bias = self.experts(decision, self.merge_dtype)
        return Merged(comm.all_reduce(weight, self.group), comm.all_reduce(bias, self.group))

    def forward(self, x: Tensor, choice: Decision | Merged, rows: slice | None = None) -> Tensor:
        """[..., in] to [..., out], or to the output `rows` alone, such as the queries of a packed QKV."""
        weight, bias = self.merge(choice) if isinstance(choice, Decision) else choice
        return self.product(x, weight, bias) if rows is None else self.product(x, weight[rows], bias[rows])


Projection = Dense | FusedExperts
