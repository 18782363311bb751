"""What a layout will cost each rank, by arithmetic on shapes. Nothing is allocated and nothing communicates."""

from uniperceiver.parallel.estimate.totals import Estimate, estimate
from uniperceiver.parallel.estimate.workload import Setup, Workload

__all__ = ["Estimate", "Setup", "Workload", "estimate"]
