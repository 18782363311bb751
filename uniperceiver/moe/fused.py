"""Linear experts that merge into one linear map."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.moe.gates import Decision


class Merged(NamedTuple):
    """The dense weight [out, in] and bias [out] that a decision amounts to."""

    weight: Tensor
    bias: Tensor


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
        self.merge_dtype = merge_dtype
        self.experts = nn.ModuleList(nn.Linear(in_features, out_features) for _ in range(num_experts))

    def merge(self, decision: Decision) -> Merged:
        """Mix once, for use in many calls. The result is out of date as soon as a parameter changes."""
        weights = [self.get_parameter(f"experts.{index}.weight") for index in decision.experts]
        biases = [self.get_parameter(f"experts.{index}.bias") for index in decision.experts]
        return Merged(self._mix(weights, decision.weights), self._mix(biases, decision.weights))

    def _mix(self, parts: list[nn.Parameter], shares: Tensor) -> Tensor:
        dtype = self.merge_dtype or parts[0].dtype
        shares = shares.to(dtype)
        total = parts[0].to(dtype) * shares[0]
        for index in range(1, len(parts)):
            total = torch.addcmul(total, parts[index].to(dtype), shares[index])
        return total.to(parts[0].dtype)

    def forward(self, x: Tensor, choice: Decision | Merged, rows: slice | None = None) -> Tensor:
        """[..., in] to [..., out], or to the output `rows` alone, such as the queries of a packed QKV."""
        weight, bias = self.merge(choice) if isinstance(choice, Decision) else choice
        return F.linear(x, weight, bias) if rows is None else F.linear(x, weight[rows], bias[rows])
