"""Timing several contenders in turn, so that a drifting machine treats them alike."""

import platform
import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import torch

Contenders = dict[str, Callable[[], object]]


def medians(contenders: Mapping[str, Callable[[], object]], repeats: int, device: torch.device) -> dict[str, float]:
    """Seconds, after two calls of each that do not count. Work so long that it is timed once warms itself up."""
    skipped = 2 * (repeats > 1)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(repeats + skipped):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            began = time.perf_counter()
            contenders[name]()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times[name].append(time.perf_counter() - began)
    return {name: median(some[skipped:]) for name, some in times.items()}


def hardware(device: torch.device) -> dict[str, Any]:
    described = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return {
        "cpu": described.get("cpu_name") or platform.processor() or platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "torch": torch.__version__,
    }
