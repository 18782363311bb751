"""Devices and dtypes by name."""

import logging
import math
import os
import re

import torch

from uniperceiver.errors import InputError, suggest

logger = logging.getLogger(__name__)

_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": torch.int8,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def pick_device(name: str | torch.device | None) -> torch.device:
    """By default the GPU if there is one: CUDA's, or Apple's."""
    # Trying `cuda` out would leave a context on the first GPU from every rank of a machine.
    if (name is None or str(name) == "cuda") and torch.cuda.is_available():
        if (problem := _missing_kernels()) is None:
            return torch.device("cuda")
        if name is not None:
            raise InputError(f"{problem} Or use the device `cpu`.")
        logger.warning("%s Using the CPU.", problem)
    if name is None:  # No backend of torch.distributed exchanges tensors that are on Apple's GPU.
        alone = os.environ.get("WORLD_SIZE", "1") == "1"
        return torch.device("mps" if alone and torch.backends.mps.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {str(name)!r} is not available here; `cpu` always is.") from error
    return torch.device(name)


def _missing_kernels() -> str | None:
    """A binary runs on later GPUs of its own major version, and PTX on all later ones."""
    own = torch.cuda.get_device_capability()
    built = [
        (kind, divmod(int(number), 10))
        for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    if not built or any(needs <= own and (kind == "compute" or needs[0] == own[0]) for kind, needs in built):
        return None
    return (
        f"This build of PyTorch has no kernels for the GPU, whose compute capability is {own[0]}.{own[1]}. "
        "Install one that has, from pytorch.org."
    )


def total_memory(device: torch.device) -> float:
    """In bytes; infinite where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "meta" or not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def pick_dtype(name: str | torch.dtype) -> torch.dtype:
    if isinstance(name, str) and name not in _DTYPES:
        raise InputError(f"Unknown dtype {name!r}. {suggest(name, _DTYPES)}")
    return _DTYPES[name] if isinstance(name, str) else name
