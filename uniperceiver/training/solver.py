"""The settings of an optimisation, and its state: optimizer, loss scale and moving average."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.moe import DynamicPadding, Load, TokenMoE
from uniperceiver.parallel import Region, ShardedModel
from uniperceiver.tasks import TaskData
from uniperceiver.training.parameters import parameter_groups
from uniperceiver.training.precision import LossScale, Precision, compute_dtype
from uniperceiver.training.resume import Parts

BestBy = Literal["score", "loss", "last"]


@dataclass(frozen=True)
class SolverConfig:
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
    negatives: Literal["batch", "microbatch"] = "batch"
    """What retrieval's negatives and a token router's balance are taken over."""
    tasks_per_step: int = 1
    normalize_task_gradients: bool = False
    balance_loss: float = 0.0
    z_loss: float = 0.0
    precision: Precision = "fp32"
    tf32: bool = True
    ema_decay: float = 0.0
    log_period: int = 20
    checkpoint_period: int = 500
    checkpoint_in_background: bool = False
    eval_period: int = 0
    validate_start: bool = False
    """Whether the starting model counts as the first validation."""
    patience: int = 0
    best_by: BestBy = "score"

    @property
    def is_joint(self) -> bool:
        return self.negatives == "batch"

    @property
    def penalizes(self) -> bool:
        return bool(self.balance_loss or self.z_loss)

    def learning_rate(self, step: int) -> float:
        """Linear warm-up, then a cosine that would reach `min_lr` one step after the last. Steps count from 1."""
        if step <= self.warmup_iters:
            return self.base_lr * step / self.warmup_iters
        progress = (step - 1 - self.warmup_iters) / (self.max_iter - self.warmup_iters)
        return self.min_lr + (self.base_lr - self.min_lr) * (1 + math.cos(math.pi * progress)) / 2


def steps_per_epoch(tasks: Sequence[TaskData], tasks_per_step: int) -> float:
    """If each step has all tasks, a pass over the longest. Otherwise as many batches as they have between them."""
    batches = [len(data.train) / data.batch_size for data in tasks if data.train]
    return sum(batches) / tasks_per_step if 0 < tasks_per_step < len(batches) else max(batches)


def fused_step(optimizer: Any, divisor: Tensor, skip: Tensor) -> None:
    """A step of fused AdamW, whose kernel divides the gradients and skips the update with no read on the host."""
    optimizer.grad_scale, optimizer.found_inf = divisor, skip.float()  # How `GradScaler` talks to it.
    optimizer.step()


class Solver:
    """Applies gradients to the trainable parts that this rank holds."""

    def __init__(self, sharded: ShardedModel, config: SolverConfig) -> None:
        self.sharded, self.config, device = sharded, config, sharded.mesh.device
        self.parameters = {name: sharded.parts[name].value for name in sharded.trainable if name in sharded.parts}
        self.dtype = compute_dtype(config.precision, device)
        adapts = sharded.model.config.experts.stages
        if adapts and self.dtype == torch.bfloat16 and not sharded.mesh.plan.splits_weights:
            sharded.model.encoder.prepared.narrow()
        self.lamb_steps = 0
        """LAMB has one count for all parameters, where AdamW has one for each."""
        self.loss_scale = LossScale(self.dtype, device)
        self.average = {name: value.detach().clone() for name, value in self.parameters.items() if config.ema_decay}
        self.paddings = {
            int(name.split(".")[2]): module.capacity
            for name, module in sharded.model.named_modules()
            if isinstance(module, TokenMoE) and isinstance(module.capacity, DynamicPadding)
        }
        self.reached: set[str] = set()
        """The parameters that have had a gradient."""
        self.settings = parameter_groups(sharded.model, config.weight_decay, config.layer_decay, config.lr_factors)
        self.optimizer = self._optimizer()

    def _optimizer(self) -> Any:
        members: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.parameters.items():
            members.setdefault(self.settings[name], []).append(parameter)
        groups = [{"params": some, "scale": scale, "weight_decay": decay} for (scale, decay), some in members.items()]
        groups = groups or [{"params": [], "scale": 1.0}]  # A stage of a pipeline may have nothing to train.
        if self.config.optimizer == "lamb":
            from timm.optim import Lamb

            return Lamb(groups, betas=self.config.betas, eps=self.config.eps, max_grad_norm=None)
        return torch.optim.AdamW(groups, betas=self.config.betas, eps=self.config.eps, fused=True)

    def update(self, step: int, norm: Tensor, divisor: Tensor) -> None:
        """Step on the summed gradients over `divisor`, and clear them.

        If their `norm` is not finite, only the loss scale changes.
        """
        config, finite = self.config, norm.isfinite()
        for group in self.optimizer.param_groups:
            group["lr"] = config.learning_rate(step) * group["scale"]
        if config.optimizer == "adamw":
            fused_step(self.optimizer, divisor, skip=~finite)
        elif finite:
            for group in self.optimizer.param_groups:
                group["step"] = torch.tensor(float(self.lamb_steps))
            for gradient in (each.grad for each in self.parameters.values() if each.grad is not None):
                gradient.div_(divisor)
            self.optimizer.step()
            self.lamb_steps += 1
        # The horizon grows with the run, or a short one would be dominated by the initial weights.
        share = (1 - min(config.ema_decay, (1 + step) / (10 + step))) * finite.float()
        for name, average in self.average.items():
            average.lerp_(self.parameters[name].detach(), share)
        self.loss_scale.update(finite)
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                self.reached.add(name)
                parameter.grad = None

    def update_paddings(self, loads: Sequence[Mapping[int, Load]]) -> None:
        """Tell the token routers that pad their experts' rows what each task of a step needed."""
        for layer, padding in self.paddings.items():
            if needs := [each[layer].need for each in loads if layer in each]:
                # One size for all ranks, since a checkpoint keeps one.
                padding.step(*comm.all_reduce_max([max(needs)], self.sharded.mesh.data))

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

    def set_weights(self, whole: Mapping[str, Tensor]) -> None:
        """Those of them that this rank trains. Their moving averages start from there too."""
        for name in self.parameters.keys() & whole.keys():
            self._assign({name: self.sharded.parts[name].region.cut(whole[name])})
            if name in self.average:
                self.average[name].copy_(self.parameters[name].detach())

    @torch.no_grad()
    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.parameters[name].copy_(value)

    def state(self) -> tuple[Parts, dict[str, Any]]:
        """What this rank saves, and plain values. A resumed run builds frozen weights as the first did."""
        regions = {name: part.region for name in self.parameters if (part := self.sharded.parts[name]).is_first}
        moments = {
            f"{name}:{kind}": (value, region if kind != "step" else Region.whole(()))
            for name, region in regions.items()
            for kind, value in self.optimizer.state.get(self.parameters[name], {}).items()
        }
        parts: Parts = {
            "weights": {name: (self.parameters[name], region) for name, region in regions.items()},
            "optimizer": moments,
            "average": {name: (self.average[name], region) for name, region in regions.items() if self.average},
        }
        paddings = {str(layer): padding.state_dict() for layer, padding in self.paddings.items()}
        world = self.sharded.mesh.world
        return parts, {
            "scaler": self.loss_scale.state_dict(),
            "optimizer_steps": self.lamb_steps,
            "paddings": {key: each[key] for each in reversed(comm.gather_results(paddings, world)) for key in each},
        }

    def restore(self, tensors: Mapping[str, Mapping[str, Tensor]], values: Mapping[str, Any]) -> None:
        if different := sorted(set(self.sharded.trainable) ^ set(tensors["weights"])):
            raise InputError(f"The checkpoint does not fit the model: only one of them trains {different[0]}.")

        def own(kind: str, key: str, name: str) -> Tensor:
            whole, region = tensors[kind][key], self.sharded.parts[name].region
            if tuple(whole.shape) != region.shape and not key.endswith(":step"):
                raise InputError(
                    f"The checkpoint does not fit the model: {key} has shape {list(whole.shape)}, but the model needs "
                    f"{list(region.shape)}."
                )
            return (whole if key.endswith(":step") else region.cut(whole)).to(self.sharded.mesh.device, copy=True)

        for name in self.parameters:
            self._assign({name: own("weights", name, name)})
            if self.average:
                self.average[name] = own("average" if name in tensors["average"] else "weights", name, name)
        for key in tensors["optimizer"]:
            name, _, kind = key.rpartition(":")
            if name in self.parameters:
                self.optimizer.state[self.parameters[name]][kind] = own("optimizer", key, name)
        self.lamb_steps = values["optimizer_steps"]
        self.loss_scale.load_state_dict(values["scaler"])
        for layer, padding in self.paddings.items():
            padding.load_state_dict(values["paddings"][str(layer)])
