"""The settings of an optimisation, and its state: optimizer, loss scale and moving average."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from uniperceiver.engine.parameters import parameter_groups, trainable
from uniperceiver.errors import InputError
from uniperceiver.model import UniPerceiver
from uniperceiver.model.storage import describe_mismatches, mismatches

Precision = Literal["fp32", "bf16", "fp16", "auto"]


@dataclass(frozen=True)
class Schedule:
    """The `SOLVER` keys, typed. Periods are in steps, and 0 turns one off."""

    max_iter: int = 1000
    optimizer: Literal["adamw", "lamb"] = "adamw"
    base_lr: float = 1e-3
    min_lr: float = 0.0
    warmup_iters: int = 100
    layer_decay: float = 1.0
    lr_factors: Mapping[str, float] = field(default_factory=dict)
    weight_decay: float = 0.05
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-6
    clip_norm: float = 1.0
    accumulate: int = 1
    tasks_per_step: int = 1
    normalize_task_gradients: bool = False
    balance_loss: float = 0.0
    precision: Precision = "fp32"
    ema_decay: float = 0.0
    log_period: int = 20
    checkpoint_period: int = 500
    eval_period: int = 0

    def learning_rate(self, step: int) -> float:
        """Linear warm-up, then a cosine that would reach `min_lr` one step after the last. Steps count from 1."""
        if step <= self.warmup_iters:
            return self.base_lr * step / self.warmup_iters
        progress = (step - 1 - self.warmup_iters) / (self.max_iter - self.warmup_iters)
        return self.min_lr + (self.base_lr - self.min_lr) * (1 + math.cos(math.pi * progress)) / 2


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    # Emulated bf16 is many times slower than fp32.
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, None if dtype == torch.float32 else dtype, enabled=dtype != torch.float32)


class Solver:
    """Applies gradients to a model's trainable parameters."""

    def __init__(self, model: UniPerceiver, schedule: Schedule) -> None:
        self.schedule, self.parameters = schedule, trainable(model)
        if not self.parameters:
            raise InputError("Every parameter is frozen, so there is nothing to train. Check MODEL.FREEZE.")
        self.dtype = compute_dtype(schedule.precision, model.device)
        groups = parameter_groups(model, schedule.weight_decay, schedule.layer_decay, schedule.lr_factors)
        self.optimizer: torch.optim.Optimizer
        if schedule.optimizer == "lamb":
            from timm.optim import Lamb

            self.optimizer = Lamb(groups, betas=schedule.betas, eps=schedule.eps, max_grad_norm=None)
        else:
            self.optimizer = torch.optim.AdamW(groups, betas=schedule.betas, eps=schedule.eps, fused=True)
        self.scaler = torch.amp.GradScaler(model.device.type, enabled=self.dtype == torch.float16)
        self.average = {name: value.detach().clone() for name, value in self.parameters.items() if schedule.ema_decay}

    def update(self, step: int) -> float:
        """Clip, step and clear the gradients. Returns their norm; if that is not finite, nothing has changed."""
        schedule, parameters = self.schedule, [each for each in self.parameters.values() if each.grad is not None]
        if not parameters:
            return 0.0
        self.scaler.scale(parameters[0].new_zeros(()))  # It sets itself up at its first use.
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        if math.isfinite(value := norm.item()):
            if 0 < schedule.clip_norm < value:
                torch.nn.utils.clip_grads_with_norm_(parameters, schedule.clip_norm, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = schedule.learning_rate(step) * group["scale"]
            self.optimizer.step()
            # The horizon grows with the run, or a short one would be dominated by the initial weights.
            decay = min(schedule.ema_decay, (1 + step) / (10 + step))
            for name, average in self.average.items():
                average.lerp_(self.parameters[name].detach(), 1 - decay)
        self.scaler.update()
        self.optimizer.zero_grad()
        return value

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the moving average, if there is one, into the model for a while."""
        current = {name: self.parameters[name].detach().clone() for name in self.average}
        self._assign(self.average)
        try:
            yield
        finally:
            self._assign(current)

    def keep_average(self) -> None:
        self._assign(self.average)

    @torch.no_grad()
    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.parameters[name].copy_(value)

    def state(self) -> tuple[dict[str, Mapping[str, Tensor]], dict[str, Any]]:
        """Tensors and plain values. Frozen weights are not part of it: a resumed run builds them as the first did."""
        moments = {
            f"{name}:{part}": value
            for name, parameter in self.parameters.items()
            for part, value in self.optimizer.state.get(parameter, {}).items()
        }
        # LAMB counts its steps per group, AdamW per parameter.
        steps = max(int(group.get("step", 0)) for group in self.optimizer.param_groups)
        tensors: dict[str, Mapping[str, Tensor]] = {
            "weights": self.parameters,
            "optimizer": moments,
            "average": self.average,
        }
        return tensors, {"scaler": self.scaler.state_dict(), "optimizer_steps": steps}

    def restore(self, tensors: Mapping[str, Mapping[str, Tensor]], values: Mapping[str, Any]) -> None:
        if problems := mismatches(self.parameters, tensors["weights"]):
            raise InputError(f"The checkpoint does not fit the model: {describe_mismatches(problems)}.")
        self._assign(tensors["weights"])
        for name, average in self.average.items():
            average.copy_(tensors["average"].get(name, tensors["weights"][name]))
        for key, value in tensors["optimizer"].items():
            name, _, part = key.rpartition(":")
            self.optimizer.state[self.parameters[name]][part] = value.to(self.parameters[name].device, copy=True)
        for group in self.optimizer.param_groups if values["optimizer_steps"] else ():
            group["step"] = torch.tensor(float(values["optimizer_steps"]))
        if values["scaler"]:
            self.scaler.load_state_dict(values["scaler"])
