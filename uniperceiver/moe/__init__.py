"""Experts and their gates. They take plain arguments and fit into any model."""

from uniperceiver.moe.attach import attach_experts, load_experts
from uniperceiver.moe.capacity import (
    Capacity,
    DynamicPadding,
    apply_global_capacity,
    count_tokens,
    limit_counts,
    prune_ids,
    token_positions,
)
from uniperceiver.moe.fused import Dense, FusedExperts
from uniperceiver.moe.gates import Decision, SegmentGate, TableGate, balance_loss
from uniperceiver.moe.mlp import MLP
from uniperceiver.moe.tokens import Load, TokenMoE

__all__ = [
    "MLP",
    "Capacity",
    "Decision",
    "Dense",
    "DynamicPadding",
    "FusedExperts",
    "Load",
    "SegmentGate",
    "TableGate",
    "TokenMoE",
    "apply_global_capacity",
    "attach_experts",
    "balance_loss",
    "count_tokens",
    "limit_counts",
    "load_experts",
    "prune_ids",
    "token_positions",
]
