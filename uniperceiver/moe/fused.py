"""Experts that merge into one linear map. E experts, k choices, r the rank of a low-rank expert."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.moe.gates import Decision
from uniperceiver.moe.int8 import NOTHING, Before, Int8
from uniperceiver.moe.matmul import Matmul, Packed, full_precision, linear, matmul_dtype, suits_onednn


class FusedExperts(nn.Module):
    """Replaces a linear layer. A gate's decision mixes the experts' weights, and one product follows.

    With gate weights g, the layer's weight is one of:

        sum of g W_e          whole experts
        W + sum of g W_e      with `base`: differences from a weight that all routes share
        W + sum of g B_e A_e  with `rank`: low-rank differences

    Differences start at zero. Each expert is its own module, so one that was not chosen has no gradient and costs the
    optimizer nothing.

    Args:
        rank: of all experts, or of each.
        merge_dtype: mix in this precision. The result returns to that of the parameters.
        keep_fp32: stay in fp32 when the model is cast to half precision, for weights that hold a small update.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_experts: int,
        *,
        base: bool = False,
        rank: int | Sequence[int] = 0,
        bias: bool = True,
        merge_dtype: torch.dtype | None = None,
        keep_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.ranks = [rank] * num_experts if isinstance(rank, int) else list(rank)
        rank = rank if isinstance(rank, int) else max(rank)
        self.num_experts, self.rank, self.merge_dtype, self.keep_fp32 = num_experts, rank, merge_dtype, keep_fp32
        self.group: comm.Group = None
        self.matmul: Matmul = linear
        shared = nn.Linear(in_features, out_features, bias) if base or rank else None
        self.weight: Tensor | None = None if shared is None else shared.weight
        self.bias: Tensor | None = None if shared is None else shared.bias
        experts = [
            LowRankExpert(in_features, out_features, own) if rank else nn.Linear(in_features, out_features, bias)
            for own in self.ranks
        ]
        self.experts = (LowRankExperts if rank else WholeExperts)({str(i): each for i, each in enumerate(experts)})
        for parameter in self.experts.parameters() if base and not rank else ():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, choice: "Choice", rows: slice | None = None) -> Tensor:
        """[..., in] to [..., out], or to the output `rows` alone, such as the queries of a packed QKV.

        With no choice, the base weight is used as it is.
        """
        if isinstance(choice, Decision) and self.rank:  # Merging would make a gradient of the base weight's size.
            choice = Unmerged(*self.factors(choice))
        if isinstance(choice, Unmerged):
            return self._beside_base(x, choice, rows)
        if isinstance(choice, Packed | Int8):
            return choice(x, rows)
        weight, bias = _own_rows(*(choice if isinstance(choice, Merged) else self.merge(choice)), rows)
        if self.keep_fp32 and x.element_size() < 4:
            return self.matmul(x.float(), weight, bias).to(x.dtype)
        return self.matmul(x, weight, bias)

    def _beside_base(self, x: Tensor, choice: "Unmerged", rows: slice | None) -> Tensor:
        if isinstance(choice.base, Int8) and rows is None:
            return in_int8(x, choice)
        a, b = choice.a, choice.b if rows is None else choice.b[rows]
        if choice.base is not None:
            with full_precision(x.device):
                return _low_rank(x := x.float(), a, b, choice.mask).add_(choice.base(x, rows))
        update = _low_rank(x, a.to(x.dtype), b.to(x.dtype), choice.mask)
        weight, bias = _own_rows(*self.base(), rows)
        if weight.element_size() >= 4 and matmul_dtype(x).itemsize >= 4:
            return self.matmul(x, weight, bias) + update
        # A small update would vanish if it were added to a rounded product, so it joins the sum before the rounding.
        start = (update if bias is None else update + bias).reshape(-1, len(weight))
        return torch.addmm(start, x.reshape(-1, x.shape[-1]), weight.T).view(update.shape)

    def base(self) -> "Merged":
        """The weight and bias that all routes share."""
        if self.weight is None:
            raise InputError("These experts have no base weight, so they need a gate's decision.")
        return Merged(self.weight, self.bias)

    def prepare(self, decision: Decision, base: "Choice", layout: "Layout", unmerged: bool) -> "Choice":
        """What stands for a decision in many calls without gradients, in the fastest form that loses nothing of it.

        Low-rank experts stay beside the `base` weight if that is rounded, or if they are to be `unmerged`.
        """
        if self.rank and (unmerged or layout is Int8 or self.base().weight.element_size() < 4):
            a, b = self.factors(decision)
            b = b.T.contiguous().T if layout is Int8 else b  # As its kernel reads it.
            return Unmerged(a, b, base if isinstance(base, Int8 | Packed) else None)
        if decision.weights is None and layout is not Int8:  # A folded weight is used where it is.
            return decision
        return lay_out(*(merged := self.merge(decision)), layout) or merged

    def merge(self, decision: Decision | None) -> "Merged":
        """The dense layer that a decision amounts to. It is out of date as soon as a parameter changes."""
        if decision is None:
            return self.base()
        if self.rank:
            (base, bias), (a, b) = self.base(), self.factors(decision)
            with full_precision(a.device):
                return Merged(torch.addmm(base.to(a.dtype), b, a).to(base.dtype), bias)
        weight, bias = self.experts(decision, self.merge_dtype)
        return Merged(self._total(weight, self.weight), None if bias is None else self._total(bias, self.bias))

    def _total(self, own: Tensor, base: Tensor | None) -> Tensor:
        """The base is added after the sum over the expert group, so that it counts once."""
        total = comm.all_reduce(own, self.group)
        return total if base is None else base + total

    def factors(self, decision: Decision) -> "Factors":
        """What low-rank experts add to the base weight."""
        a, b = self.experts(decision, self.merge_dtype, self.ranks)
        return Factors(comm.all_reduce(a, self.group), comm.all_reduce(b, self.group))

    def shard(self, group: comm.Group) -> None:
        """Keep only this rank's experts. The ranks of `group` must then merge together, on equal decisions."""
        self.group = group
        self.experts = type(self.experts)({str(i): self.experts[str(i)] for i in own_experts(self.num_experts, group)})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `half` and the like."""

        def unrounded(old: Tensor) -> Tensor:
            new = fn(old)
            return old.to(new.device) if new.element_size() < min(old.element_size(), 4) else new

        return super()._apply(unrounded if self.keep_fp32 else fn, recurse)


class Merged(NamedTuple):
    """The dense weight [out, in] and bias [out] that a decision amounts to."""

    weight: Tensor
    bias: Tensor | None


class Factors(NamedTuple):
    """The update B A, as A [k * r, in] and B [out, k * r]."""

    a: Tensor
    b: Tensor


class Unmerged(NamedTuple):
    """`Factors` that are applied beside the base weight, so that all tasks share one copy of that."""

    a: Tensor
    b: Tensor
    base: Int8 | Packed | None = None
    """By default the layer's own weight."""
    mask: Tensor | None = None
    """[B, 1, k * r]: where the rows of a batch belong to different tasks, the part of the rank that each one uses."""


Choice = Decision | Merged | Unmerged | Packed | Int8 | None
Layout = type[Int8 | Packed] | None


def lay_out(weight: Tensor, bias: Tensor | None, layout: Layout) -> Int8 | Packed | None:
    return layout(weight, bias) if layout is Int8 or (layout and suits_onednn(weight)) else None


def int8_of(choice: Choice) -> Int8 | None:
    base = choice.base if isinstance(choice, Unmerged) else choice
    return base if isinstance(base, Int8) else None


def in_int8(x: Tensor, choice: Choice, before: Before = NOTHING, residual: Tensor | None = None) -> Tensor:
    """The projection that a choice in int8 stands for, with any low-rank experts."""
    base, update = (choice.base, (choice.a, choice.b, choice.mask)) if isinstance(choice, Unmerged) else (choice, ())
    assert isinstance(base, Int8)
    return base.apply(x, before, residual, *update)


class Dense(nn.Linear):
    """A linear layer that is called like `FusedExperts`, and has no experts."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)
        self.matmul: Matmul = linear

    def forward(self, x: Tensor, choice: Choice = None, rows: slice | None = None) -> Tensor:
        return (
            choice(x, rows)
            if isinstance(choice, Int8 | Packed)
            else self.matmul(x, *_own_rows(self.weight, self.bias, rows))
        )


Projection = Dense | FusedExperts


def _low_rank(x: Tensor, a: Tensor, b: Tensor, mask: Tensor | None) -> Tensor:
    inner = F.linear(x, a)
    return F.linear(inner if mask is None else inner * mask, b)


def _own_rows(weight: Tensor, bias: Tensor | None, rows: slice | None) -> tuple[Tensor, Tensor | None]:
    return (weight, bias) if rows is None else (weight[rows], None if bias is None else bias[rows])


def own_experts(num_experts: int, group: comm.Group) -> range:
    """The experts that this rank of an expert group holds."""
    each, left = divmod(num_experts, comm.size(group))
    if left:
        raise InputError(
            f"{num_experts} experts cannot be dealt out to {comm.size(group)} ranks. With fewer experts than ranks, "
            "take the group from `comm.expert_groups`."
        )
    return range(comm.rank(group) * each, (comm.rank(group) + 1) * each)


class LowRankExpert(nn.Module):
    """The difference B A, which starts at zero because B does."""

    def __init__(self, in_features: int, out_features: int, rank: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.empty(rank, in_features))
        if not self.a.is_meta:  # Drawing there would import PyTorch's compiler, which takes over a second.
            nn.init.normal_(self.a, std=in_features**-0.5)
        self.b = nn.Parameter(torch.zeros(out_features, rank))


class LowRankExperts(nn.ModuleDict):
    """The experts that this rank holds, by their global index. Calling it lays the chosen factors side by side.

    Their product is then the sum of g B A. Summing the factors would multiply one expert's B with another's A.
    """

    def forward(self, decision: Decision, dtype: torch.dtype | None, ranks: Sequence[int]) -> tuple[Tensor, Tensor]:
        like: Any = next(iter(self.values()))
        a, b = [], []
        for place, index in enumerate(decision.experts):
            if (held := getattr(self, str(index), None)) is None:
                # Zeros stand for another rank's expert. Their gradient keeps this rank's backward pass in step.
                a.append(like.a.new_zeros(ranks[index], like.a.shape[1], requires_grad=True))
                b.append(like.b.new_zeros(like.b.shape[0], ranks[index], requires_grad=True))
            else:
                a.append(held.a)
                b.append(held.b)
            b[-1] = b[-1] if decision.weights is None else b[-1] * decision.weights[place].to(b[-1].dtype)
        whole = (a[0], b[0]) if len(a) == 1 else (torch.cat(a), torch.cat(b, dim=1))
        return _rounded(whole[0], dtype), _rounded(whole[1], dtype)


def _rounded(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Only the value is rounded. Without a loss scale, small gradients would vanish in fp16."""
    return x if dtype is None else x.detach().to(dtype).to(x.dtype) + (x - x.detach())


class WholeExperts(nn.ModuleDict):
    """The experts that this rank holds, by their global index. Calling it mixes those that were chosen."""

    def forward(self, decision: Decision, dtype: torch.dtype | None) -> Merged:
        has_bias = next(iter(self.values())).bias is not None
        return Merged(self._mix("weight", decision, dtype), self._mix("bias", decision, dtype) if has_bias else None)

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
            exact = _weighted_sum(parts, decision.weights, like.dtype)
            return rounded + (exact - exact.detach())  # The gradient is not rounded, as in `_rounded`.


def _weighted_sum(parts: dict[int, Tensor], shares: Tensor, dtype: torch.dtype) -> Tensor:
    own = shares if len(parts) == len(shares) else torch.stack([shares[place] for place in parts])
    return _WeightedSum.apply(own.to(dtype), *(part.to(dtype) for part in parts.values()))


class _WeightedSum(torch.autograd.Function):
    """Plain operations would make several temporary tensors of the size of a weight, in both directions."""

    @staticmethod
    def forward(ctx: Any, shares: Tensor, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(shares, *parts)
        first, *others = shares.unbind()
        total = parts[0] * first
        for part, share in zip(parts[1:], others, strict=True):
            total.addcmul_(part, share)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (shares, *parts), (to_shares, *to_parts) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.contiguous()
        flat = gradient.flatten()
        for_shares = torch.stack([flat.dot(part.flatten()) for part in parts]) if to_shares else None
        for_parts = (gradient * share if wanted else None for share, wanted in zip(shares, to_parts, strict=True))
        return for_shares, *for_parts
