"""Running the microbatches of a batch forwards and backwards through a pipeline of ranks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.model.encoder import Pass
from uniperceiver.parallel import ShardedModel
from uniperceiver.segments import Batch
from uniperceiver.training.objective import Objective


class Pipeline:
    """1F1B, interleaved where a rank has several stages.

    Stages pass on one flat buffer: the routers' losses so far, the states of every span, and padding to a size that is
    fixed for each task. It grows, with a new schedule, only when a batch does not fit.
    """

    def __init__(self, sharded: ShardedModel) -> None:
        model, mesh = sharded.model, sharded.mesh
        self.model, self.mesh, self.group = model, mesh, mesh.group("data", "x", "y")
        self.stages = mesh.plan.stages(model.config.depth)
        self.schedules: dict[tuple[str, int], tuple[int, Any]] = {}
        self.objective: Objective | None = None

    def forward_backward(self, objective: Objective) -> None:
        count, device = len(objective.microbatches), self.mesh.device
        with torch.no_grad():
            shapes = (self._begin(each, stage) for each in objective.microbatches for stage in (0, -1))
            needed = 1 + max(sum(x.numel() for x in _states(passes)) for passes in shapes)
        if self.schedules.get((objective.name, count), (0, None))[0] < needed:
            size = needed + needed // 8
            self.schedules[objective.name, count] = size, self._schedule(size, count)
        self.objective = objective
        first = [torch.zeros(count, 1, device=device)] if self.mesh.at.stage == 0 else []
        self.schedules[objective.name, count][1].step(
            *first, target=torch.zeros(count), microbatch=torch.arange(count), return_outputs=False
        )
        self.objective = None

    def _schedule(self, size: int, count: int) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

        def example(boundary: int) -> Tensor:
            inside = 0 < boundary < len(self.stages)
            return torch.empty(1, size if inside else 1, device="meta", requires_grad=boundary > 0)

        def build(stage: int) -> PipelineStage:
            module: Any = nn.Module()
            module.forward = partial(self._forward, stage, size)
            examples = (example(stage),), (example(stage + 1),)
            return PipelineStage(module, stage, len(self.stages), self.mesh.device, *examples, group=self.group)

        own = [build(stage) for stage in range(self.mesh.at.stage, len(self.stages), self.mesh.plan.pipeline)]
        schedule: Any = partial(Schedule1F1B, own[0]) if len(own) == 1 else partial(ScheduleInterleaved1F1B, list(own))
        return schedule(count, loss_fn=lambda output, _: output.sum(), scale_grads=False)

    def _begin(self, batch: Batch, stage: int) -> list[Pass]:
        """The passes in the shapes in which they reach a stage."""
        encoder, first_text = self.model.encoder, self.model.config.text.first_layer
        sides = [batch.inputs] if batch.targets is None else [batch.inputs, [batch.targets]]
        passes = [encoder.begin(segments) for segments in sides]
        is_past_connector = encoder.connector is not None and self.stages[stage].start > first_text
        return [encoder.connect(each) for each in passes] if is_past_connector else passes

    def _forward(self, stage: int, size: int, received: Tensor, microbatch: Tensor) -> Tensor:
        objective, encoder, index = self.objective, self.model.encoder, int(microbatch)
        assert objective is not None
        batch = objective.microbatches[index]
        with objective.scope(index, stage):
            routing = encoder.gates(batch.routes, objective.noise_seed)
            with torch.set_grad_enabled(stage == 0):  # Later stages embed only to learn the shapes and masks.
                passes = self._begin(batch, stage)
            passes = _with_states(passes, received[0, 1:]) if stage else passes
            passes = [encoder.advance(each, routing, layers=self.stages[stage]) for each in passes]
            target_loads = passes[1].loads if passes[1:] else {}
            total = received[0, 0] + objective.router_loss(index, passes[0].loads, target_loads)
            if stage == len(self.stages) - 1:
                return (total + objective.loss(index, self.model.features(passes, routing.balance))).view(1, 1)
        sent = torch.cat([total[None], *(x.flatten() for x in _states(passes))])
        return F.pad(sent, (0, size - len(sent)))[None].requires_grad_()


def _states(passes: Sequence[Pass]) -> list[Tensor]:
    return [x for each in passes for x in each.states if x is not None]


def _with_states(passes: Sequence[Pass], flat: Tensor) -> list[Pass]:
    sizes = [x.numel() for x in _states(passes)]
    parts = iter(flat[: sum(sizes)].split(sizes))
    return [
        replace(each, states=[None if x is None else next(parts).view(x.shape) for x in each.states]) for each in passes
    ]
