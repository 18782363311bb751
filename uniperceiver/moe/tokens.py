"""Experts that are whole MLPs, chosen for each token. S tokens of width D, k choices, E experts."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver import comm
from uniperceiver.errors import InputError, suggest
from uniperceiver.moe import dispatch
from uniperceiver.moe.capacity import Capacity, DynamicPadding, count_tokens
from uniperceiver.moe.fused import Dense, own_experts
from uniperceiver.moe.matmul import full_precision, matmul_dtype
from uniperceiver.moe.mlp import MLP, Activation
from uniperceiver.seeding import seeded


class Load(NamedTuple):
    """Sums over real tokens, in fp32, which add up over calls, microbatches and ranks."""

    first: Tensor
    """[E]: first choices, before dropping."""
    chosen: Tensor
    """[E]: all choices, before dropping."""
    dropped: Tensor
    """The number of choices that were dropped."""
    probabilities: Tensor
    """[E]: the router's softmax. It carries a gradient."""
    squared_z: Tensor
    """The square of the logarithm of the softmax's denominator. It carries a gradient."""
    need: int = 0
    """With `DynamicPadding`, the most rows that any rank had for one expert in one call."""

    @classmethod
    def total(cls, loads: Sequence["Load"]) -> "Load":
        sums = {name: torch.stack([getattr(each, name) for each in loads]).sum(dim=0) for name in cls._fields[:-1]}
        return cls(**sums, need=max(each.need for each in loads))

    def scaled(self, share: float) -> "Load":
        """For tokens that several ranks or microbatches all routed, and that must count once."""
        return self._replace(**{name: getattr(self, name) * share for name in self._fields[:-1]})

    def detach(self) -> "Load":
        return self._replace(probabilities=self.probabilities.detach(), squared_z=self.squared_z.detach())

    def balance_loss(self, first: Tensor | None = None) -> Tensor:
        """E * sum(mean probability * share of first choices): 1 when the load is even.

        Given the `first` [E] of a whole batch, it is the part of that batch's loss which these tokens add.
        """
        first = self.first if first is None else first
        return len(first) * (self.probabilities * first).sum() / first.sum().clamp(min=1e-9).square()

    def z_loss(self, first: Tensor | None = None) -> Tensor:
        """The mean of logsumexp(logits) squared. `first` is as above."""
        return self.squared_z / (self.first if first is None else first).sum().clamp(min=1e-9)


class TokenExperts(nn.ModuleDict):
    """This rank's experts, keyed by their global index."""

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        experts = [expert for expert in self.values() if isinstance(expert, MLP)]
        aligned = all(side * rows.element_size() % 16 == 0 for side in experts[0].get_parameter("down.weight").shape)
        grouped = aligned and len(rows) > 0 and dispatch.has_grouped_kernel(rows)
        return (dispatch.run_grouped if grouped else dispatch.run_in_turn)(experts, rows, counts)


class TokenMoE(nn.Module):
    """Replaces an MLP: each token goes to its `top_k` experts, and gets the weighted sum of their outputs.

    One choice is weighted by its probability; several, by their shares of those that were not dropped. Evaluation
    has no noise and drops nothing.

    Args:
        inner_width: of each expert. `activation` to `dropout` describe the experts too; see `MLP`.
        router: `token` sees the token, and `context` also a summary that the caller passes.
        shared_experts: add an MLP this many experts wide, which every token passes through.
        shared_gate: scale its output by a learned sigmoid of the token.
        noise: the scale of Gumbel noise on the logits, for choosing alone.
        random_routing: drop any choice after the first if twice its share is below a uniform draw.
        capacity: by default every token is served, and nothing is padded.
        group: the ranks that hold the experts between them. They must all call the layer, even with no tokens.
        seed, name: with the global index of an expert, these alone fix its initial weights. Given neither, the seed is
            drawn from PyTorch's generator, so that layers differ.
    """

    def __init__(
        self,
        width: int,
        inner_width: int,
        num_experts: int,
        top_k: int = 2,
        *,
        router: Literal["token", "context"] = "token",
        activation: Activation = "gelu",
        gated: bool = False,
        bias: bool = True,
        sub_norm: bool = False,
        norm_eps: float = 1e-5,
        activation_dropout: float = 0.0,
        dropout: float = 0.0,
        shared_experts: int = 0,
        shared_gate: bool = False,
        noise: float = 0.0,
        random_routing: bool = False,
        capacity: Capacity | DynamicPadding | None = None,
        group: comm.Group = None,
        seed: int | None = None,
        name: str = "",
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts:
            raise InputError(f"top_k is {top_k}, but must lie between 1 and the number of experts, {num_experts}.")
        if router not in ("token", "context"):
            raise InputError(f"Unknown router {router!r}. {suggest(router, ('token', 'context'))}")
        if (shared_gate and not shared_experts) or (random_routing and top_k == 1):
            raise InputError("A shared gate needs shared experts, and random routing needs a top-k of at least 2.")
        if min(width, inner_width) < 1 or min(shared_experts, noise) < 0:
            raise InputError("Token experts need widths of at least 1, and no negative shared_experts or noise.")
        if seed is None and not name:
            (seed,) = comm.all_reduce_max([int(torch.randint(2**62, (), device="cpu"))], group)
        self.seed, self.name = seed or 0, name
        self.num_experts, self.top_k, self.reads_context = num_experts, top_k, router == "context"
        self.noise, self.random_routing, self.capacity, self.group = noise, random_routing, capacity, group

        def mlp(inner: int) -> MLP:
            return MLP(
                Dense(width, inner * (1 + gated), bias),
                Dense(inner, width, bias),
                activation,
                gated=gated,
                norm=nn.LayerNorm(inner, norm_eps) if sub_norm else None,
                activation_dropout=activation_dropout,
                dropout=dropout,
            )

        with torch.device("meta"):
            self.router = nn.Linear(width * (1 + self.reads_context), num_experts, bias=False)
            self.experts = TokenExperts({str(i): mlp(inner_width) for i in own_experts(num_experts, group)})
            self.shared = mlp(shared_experts * inner_width) if shared_experts else None
            self.shared_gate = nn.Linear(width, 1, bias=False) if shared_gate else None
        if (device := torch.get_default_device()).type != "meta":
            self.to_empty(device=device).reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the initial weights again, as a layer that was built on the meta device needs."""
        parts = {"router": self.router, "shared": self.shared, "shared_gate": self.shared_gate, **self.experts}
        for part, module in parts.items():
            with seeded(self.seed, self.name, part, device=self.router.weight.device):
                for each in () if module is None else module.modules():
                    if isinstance(each, nn.Linear | nn.LayerNorm):
                        each.reset_parameters()

    def shard(self, group: comm.Group) -> None:
        """Keep only this rank's experts, as if the layer had been built with `group`."""
        self.group = group
        self.experts = TokenExperts({str(i): self.experts[str(i)] for i in own_experts(self.num_experts, group)})

    def forward(self, x: Tensor, real: Tensor | None = None, context: Tensor | None = None) -> tuple[Tensor, Load]:
        """x [..., D] to the same shape. `real` [...] is false on padding. It and `context` [..., D] broadcast."""
        if self.reads_context != (context is not None):
            raise InputError("The `context` router needs a context, and the `token` router takes none.")
        if real is not None and real.dtype != torch.bool:
            raise InputError(f"`real` must be boolean, and false on padding, but it is {real.dtype}.")
        tokens = x.reshape(-1, x.shape[-1])
        seen = tokens if context is None else torch.cat([tokens, context.expand_as(x).reshape(tokens.shape)], dim=1)
        ids, weights, load = self.route(seen, None if real is None else real.expand(x.shape[:-1]).flatten())
        rows = tokens.to(matmul_dtype(tokens))
        if self.group is not None and not rows.requires_grad and self._learns():
            # Another rank's tokens may need a gradient, and would wait for this rank to join their way back.
            rows = rows.detach().requires_grad_()
        slots, need = self._padding(ids)
        if slots:
            outputs = dispatch.send_padded(rows, ids, self.num_experts, slots, self.experts, self.group)
        else:
            outputs = dispatch.send_sorted(rows, ids, self.num_experts, self.experts, self.group)
        mixed = (outputs * weights.to(outputs.dtype)[:, :, None]).sum(dim=1)
        if self.shared is not None:
            shared = self.shared(tokens)
            mixed = mixed + (shared if self.shared_gate is None else shared * self.shared_gate(tokens).sigmoid())
        return mixed.view(x.shape), load._replace(need=need)

    def route(self, seen: Tensor, real: Tensor | None = None) -> tuple[Tensor, Tensor, Load]:
        """The ids and weights [S, k] for what the router sees. Dropped choices and padding have -1 and 0."""
        with full_precision(seen.device):
            logits = F.linear(seen.float(), self.router.weight.float())
        probabilities, scores = logits.softmax(dim=1), logits.detach()
        if self.training and self.noise:
            scores = scores - self.noise * torch.empty_like(scores).exponential_().log()
        # A stable sort breaks ties by index on every device, which `topk` does not promise.
        wanted = scores.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
        weights = probabilities.gather(1, wanted)
        ids = wanted = wanted if real is None else wanted.where(real[:, None], -1)
        if self.training and self.random_routing:
            weak = 2 * weights / weights.sum(dim=1, keepdim=True) < torch.rand_like(weights)
            ids = ids.masked_fill(F.pad(weak[:, 1:], (1, 0)), -1)
        if self.training and isinstance(self.capacity, Capacity):
            ids = self.capacity.drop(ids, weights.detach(), self.num_experts, self.group)
        weights = weights * (ids >= 0)
        # Renormalising a single weight would make it 1 and leave the router without a gradient.
        weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-9) if self.top_k > 1 else weights
        counted = wanted[:, 0] >= 0
        load = Load(
            count_tokens(wanted[:, 0], self.num_experts).sent.float(),
            count_tokens(wanted, self.num_experts).sent.float(),
            (ids != wanted).sum().float(),
            (probabilities * counted[:, None]).sum(dim=0),
            (logits.logsumexp(dim=1).square() * counted).sum(),
        )
        return ids, weights, load

    def _learns(self) -> bool:
        return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.parameters())

    def _padding(self, ids: Tensor) -> tuple[int, int]:
        """The rows per expert that all ranks of the group pad to, or 0 for no padding; and `Load.need`."""
        capacity = self.capacity if self.training else None
        if isinstance(capacity, DynamicPadding):
            (need,) = comm.all_reduce_max([int(count_tokens(ids, self.num_experts).sent.max())], self.group)
            return max(capacity.size, need), need
        if capacity is None or capacity.across_ranks or self.group is None:
            return 0, 0
        # A bound from the shapes alone, with which the exchange never waits for the device.
        most = capacity.slots(torch.tensor(len(ids), device="cpu"), self.top_k, self.num_experts)
        return comm.all_reduce_max([int(most)], self.group)[0], 0
