"""Timing several contenders in turn, so that a drifting machine treats them alike."""

import platform
import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import torch

Contenders = dict[str, Callable[[], object]]
WARM_UPS = 2


def medians(contenders: Mapping[str, Callable[[], object]], repeats: int, device: torch.device) -> dict[str, float]:
    """Seconds, after `WARM_UPS` calls of each that do not count."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(repeats + WARM_UPS):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            began = time.perf_counter()
            contenders[name]()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times[name].append(time.perf_counter() - began)
    return {name: median(some[WARM_UPS:]) for name, some in times.items()}


def hardware(device: torch.device) -> dict[str, Any]:
    described = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return {
        "cpu": described.get("cpu_name") or platform.processor() or platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "torch": torch.__version__,
    }
