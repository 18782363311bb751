"""Experts and their gates. They take plain arguments and fit into any model."""

from uniperceiver.moe.fused import FusedExperts, Merged
from uniperceiver.moe.gates import Decision, SegmentGate, balance_loss

__all__ = ["Decision", "FusedExperts", "Merged", "SegmentGate", "balance_loss"]
