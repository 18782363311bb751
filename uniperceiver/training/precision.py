"""Mixed precision, and the loss scale that fp16 needs."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

from uniperceiver.moe.matmul import HAS_BF16

Precision = Literal["fp32", "bf16", "fp16", "auto"]


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and HAS_BF16
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


@contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """PyTorch's default leaves a GPU's tensor cores idle in fp32."""
    matmul: Any = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if allowed else before
    try:
        yield
    finally:
        matmul.fp32_precision = before


class LossScale:
    """Halves after an overflow and doubles after 2,000 steps without one. It is 1 in other precisions.

    Unlike `GradScaler` it goes by the global gradient norm, so all ranks change it together.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.enabled = dtype == torch.float16
        self.value = torch.full((), 65536.0 if self.enabled else 1.0, device=device)
        self.clean_steps = torch.zeros((), device=device)

    def update(self, finite: Tensor) -> None:
        if self.enabled:
            self.clean_steps = (self.clean_steps + 1) * finite % 2000
            self.value = self.value * torch.where(finite, 1.0 + (self.clean_steps == 0), 0.5)

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.value.item(), "_growth_tracker": self.clean_steps.item()} if self.enabled else {}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        if self.enabled and state:
            self.value.fill_(state["scale"])
            self.clean_steps.fill_(state["_growth_tracker"])
