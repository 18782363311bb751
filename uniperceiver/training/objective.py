"""The loss of one task's batch. Its gradient is the same however many microbatches and ranks it is computed in."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver import comm
from uniperceiver.model import Features
from uniperceiver.moe import Load
from uniperceiver.moe.matmul import full_precision
from uniperceiver.parallel import ShardedModel
from uniperceiver.seeding import derive_seed, seeded
from uniperceiver.segments import Batch
from uniperceiver.tasks import Task
from uniperceiver.training.precision import autocast, compute_dtype
from uniperceiver.training.solver import SolverConfig


class Outcome(NamedTuple):
    """This rank's shares, which add up over the ranks."""

    loss: Tensor
    loads: dict[int, Load]


class Objective:
    """Splits this rank's rows into microbatches, and gives the loss of each, times `factor`.

    `key` fixes the dropout and the routers' noise.
    """

    def __init__(
        self,
        sharded: ShardedModel,
        task: Task,
        batch: Batch,
        config: SolverConfig,
        *,
        key: tuple[object, ...],
        factor: Tensor | float = 1.0,
    ) -> None:
        self.sharded, self.model, self.mesh, self.task, self.config = sharded, sharded.model, sharded.mesh, task, config
        self.dtype = compute_dtype(config.precision, self.mesh.device)
        self.name, self.key, self.noise_seed, self.factor = task.card.name, key, derive_seed(*key), factor
        self.batch = batch.to(self.mesh.device)
        self.microbatches: Sequence[Batch] = self.batch.split(config.accumulate)
        predictions = batch.predictions if batch.whole is None else batch.whole.predictions
        self.shares = [part.predictions / max(predictions, 1) for part in self.microbatches]
        self.routed = sum(map(self.model.config.has_experts, range(self.model.config.depth)))
        self.total = torch.zeros((), device=self.mesh.device)
        self.loads: dict[int, list[Load]] = {}
        self.first_choices: dict[int, Tensor] = {}
        self.feature_gradients: list[tuple[Tensor, ...]] = []
        counts_tokens = self.model.config.experts.by_token and config.penalizes
        if len(self.microbatches) > 1 and config.is_joint and (batch.paired or counts_tokens):
            self._cache_gradients()

    @contextmanager
    def scope(self, index: int, stage: int = 0) -> Iterator[None]:
        """The randomness and the precision of one microbatch."""
        place, device = self.mesh.at.data * len(self.microbatches) + index, self.mesh.device
        with seeded(*self.key, self.name, place, *[stage][:stage], device=device), autocast(device, self.dtype):
            yield

    def _cache_gradients(self) -> None:
        """Where a loss ties microbatches together, a first pass finds what each needs to know of the others.

        That is a token router's counts, and the gradient of a retrieval loss with respect to each feature, as in
        GradCache. The second pass, with the same dropout, carries it into the weights a microbatch at a time.
        """
        found: list[Features] = []
        for index, part in enumerate(self.microbatches):
            with torch.no_grad(), self.scope(index):
                found.append(self.sharded.call(self.model, part.inputs, part.targets, self.noise_seed))
        loads = [self._counted(index, each.loads, each.target_loads) for index, each in enumerate(found)]
        for layer in loads[0]:
            self.first_choices[layer] = comm.all_reduce(sum(each[layer].first for each in loads), self.mesh.data)  # type: ignore[arg-type]
        if self.batch.paired:
            inputs = [each.inputs.requires_grad_() for each in found]
            targets = [each.targets.requires_grad_() for each in found if each.targets is not None]
            joined = found[0]._replace(inputs=torch.cat(inputs), targets=torch.cat(targets))
            with autocast(self.mesh.device, self.dtype):
                loss = self._record(self._paired_loss(joined))
            loss.backward()
            self.feature_gradients = [(a.grad, b.grad) for a, b in zip(inputs, targets, strict=True)]  # type: ignore[misc]

    def loss(self, index: int, features: Features) -> Tensor:
        """The task's loss, and the balance loss of the segment gates."""
        part, share = self.microbatches[index], self.shares[index]
        outputs = [each for each in (features.inputs, features.targets) if each is not None]
        balance = self._record(share * self.config.balance_loss * features.balance)
        if self.feature_gradients:
            pairs = zip(outputs, self.feature_gradients[index], strict=True)
            return balance + sum((output.float() * gradient).sum() for output, gradient in pairs)
        if part.paired and self.config.is_joint:
            return balance + self._record(self._paired_loss(features))
        if not share:  # With no rows it has no loss, but its backward pass must still meet those of other ranks.
            return balance + 0 * sum(output.float().sum() for output in outputs)
        return balance + self._record(share * self.task.loss(self.model, features, part))

    def _paired_loss(self, features: Features) -> Tensor:
        """This rank's share of the loss over the pairs of all ranks."""
        group, whole = self.mesh.data, self.batch.whole
        assert features.targets is not None
        if whole is None:
            return self.task.loss(self.model, features, self.batch)
        inputs, targets = (comm.all_gather(each, group, whole.rows) for each in (features.inputs, features.targets))
        gathered = features._replace(inputs=inputs, targets=targets)
        return self.task.loss(self.model, gathered, replace(self.batch, labels=whole.labels)) / comm.size(group)

    def router_loss(self, index: int, loads: Mapping[int, Load], target_loads: Mapping[int, Load]) -> Tensor:
        """The token routers' losses. They add up over layers, so each stage of a pipeline takes its own."""
        config, total = self.config, torch.zeros((), device=self.mesh.device)
        for layer, load in self._counted(index, loads, target_loads).items():
            self.loads.setdefault(layer, []).append(load.detach())
            first, share = load.first, self.shares[index]
            if self.config.is_joint:
                first = self.first_choices[layer] if self.first_choices else comm.all_reduce(first, self.mesh.data)
                share = 1
            with full_precision(self.mesh.device):
                losses = config.balance_loss * load.balance_loss(first) + config.z_loss * load.z_loss(first)
            total = total + share * losses / self.routed
        return self._record(total)

    def outcome(self) -> Outcome:
        return Outcome(self.total, {layer: Load.total(loads) for layer, loads in self.loads.items()})

    def _counted(self, index: int, loads: Mapping[int, Load], target_loads: Mapping[int, Load]) -> dict[int, Load]:
        """Targets that every microbatch encodes, such as class names, count once over all of them."""
        share = self.shares[index] if self.config.is_joint and not self.batch.paired else 1.0
        sides = loads, {layer: load.scaled(share) for layer, load in target_loads.items()}
        layers = sorted({*loads, *target_loads})
        return {layer: Load.total([side[layer] for side in sides if layer in side]) for layer in layers}

    def _record(self, loss: Tensor) -> Tensor:
        loss = loss / self.mesh.plan.grid  # Every rank of a tensor grid computes it.
        self.total = self.total + loss.detach()
        return loss * self.factor
