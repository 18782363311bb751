"""Low-rank experts in anyone's model, with no change to its `forward`."""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from uniperceiver.errors import InputError, suggest
from uniperceiver.files import atomic_file
from uniperceiver.moe.fused import Choice, FusedExperts, LowRankExpert
from uniperceiver.moe.gates import Decision, TableGate
from uniperceiver.moe.stages import Reuse
from uniperceiver.segments import Route

FORMAT_VERSION = 1


def attach_experts(
    model: nn.Module,
    targets: Sequence[str],
    *,
    tasks: Sequence[str],
    rank: int = 8,
    num_experts: int = 4,
    top_k: int = 2,
) -> "AttachedExperts":
    """Freeze `model`, and give experts to each `nn.Linear` whose name ends in one of `targets`. It changes in place.

    Until they are trained, and outside `use`, the model computes what it did before.
    """
    if rank < 1 or not 1 <= top_k <= num_experts:
        raise InputError(f"Need rank >= 1 and 1 <= top_k <= num_experts, not {rank}, {top_k} and {num_experts}.")
    linears = _find_linears(model, [targets] if isinstance(targets, str) else targets)
    return _attach(model, linears, _new_tasks(tasks, known=()), rank, num_experts, top_k)


def _attach(
    model: nn.Module, linears: Mapping[str, nn.Linear], tasks: Sequence[str], rank: int, num_experts: int, top_k: int
) -> "AttachedExperts":
    model.requires_grad_(False)
    layers = {name: RoutedLinear(linear, rank) for name, linear in linears.items()}
    for name, layer in layers.items():
        model.set_submodule(name, layer)
        # In evaluation this parent would read the weights directly, unless one of its layers has a hook.
        if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.TransformerEncoderLayer):
            layer.register_forward_pre_hook(_do_nothing)
    experts = AttachedExperts(model, layers, rank, num_experts, top_k)
    experts.add_tasks(tasks)
    return experts


def load_experts(model: nn.Module, path: str | os.PathLike[str]) -> "AttachedExperts":
    """Attach the experts that `AttachedExperts.save` wrote. `model` must have the weights that they were trained on."""
    try:
        with safe_open(path, "pt") as stored:
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
            settings = json.loads(stored.metadata()["experts"])
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a file of attached experts: {error}") from error
    if settings.pop("format_version") > FORMAT_VERSION:
        raise InputError(f"{path} is from a later release. Upgrade uniperceiver.")
    sizes, (first, *later) = settings.pop("layers"), settings.pop("stages")
    modules = dict(model.named_modules())
    for name, size in sizes.items():
        if not isinstance(modules.get(name), nn.Linear) or list(modules[name].weight.shape) != size:
            raise InputError(f"{path} was made for another model: {name} is not an nn.Linear of the shape {size}.")
    linears = {name: modules[name] for name in sizes}
    experts = _attach(model, linears, first, settings["rank"], settings["num_experts"], settings["top_k"])
    for tasks in later:
        experts.add_tasks(tasks)
    experts.load_state_dict(tensors)
    return experts


class AttachedExperts(nn.Module):
    """The experts and gates that `attach_experts` put into a model. Its parameters are those alone."""

    def __init__(
        self, model: nn.Module, layers: dict[str, "RoutedLinear"], rank: int, num_experts: int, top_k: int
    ) -> None:
        super().__init__()
        self._attached = model, layers  # In a tuple, so that the model's own weights do not count as ours.
        self.rank, self.num_experts, self.top_k = rank, num_experts, top_k
        self.stages: list[tuple[str, ...]] = []
        self.parts = nn.ModuleList(nn.ModuleList([each.experts, each.gates, each.reuse]) for each in layers.values())

    @property
    def tasks(self) -> list[str]:
        return [task for stage in self.stages for task in stage]

    def add_tasks(self, tasks: Sequence[str]) -> None:
        """Freeze all that was learned, and add experts for these tasks. Make a new optimizer afterwards."""
        self.stages.append(_new_tasks(tasks, self.tasks))
        self.requires_grad_(False).zero_grad()
        for layer in self._attached[1].values():
            layer.add_stage(self.stages[-1], self.num_experts, self.top_k)

    @contextmanager
    def use(self, task: str) -> Iterator[None]:
        """Run the model as `task`. This holds for all threads."""
        route, layers = self._route(task), self._attached[1].values()
        before = [layer.route for layer in layers]
        for layer in layers:
            layer.route = route
        try:
            yield
        finally:
            for layer, earlier in zip(layers, before, strict=True):
                layer.route = earlier

    def fold(self, task: str) -> nn.Module:
        """A copy of the model with a plain `nn.Linear` in each place, which computes what `task` does."""
        model, layers = self._attached
        return copy.deepcopy(model, {id(layer): layer.folded(self._route(task)) for layer in layers.values()})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the experts and gates, without the model's own weights, into one safetensors file."""
        sizes = {name: [layer.out_features, layer.in_features] for name, layer in self._attached[1].items()}
        settings = {"format_version": FORMAT_VERSION, "layers": sizes, "stages": self.stages}
        settings |= {"rank": self.rank, "num_experts": self.num_experts, "top_k": self.top_k}
        with atomic_file(Path(path)) as temporary:
            save_file(self.state_dict(), temporary, {"experts": json.dumps(settings)})

    def _route(self, task: str) -> Route:
        if task not in self.tasks:
            raise InputError(f"There are no experts for the task {task!r}. {suggest(task, self.tasks)}")
        return Route.of(task, "text", reads=("text",))


class RoutedLinear(FusedExperts):
    """Takes the place of a linear layer, and asks its own gates which experts the current task uses."""

    def __init__(self, linear: nn.Linear, rank: int) -> None:
        with torch.device("meta"):
            super().__init__(linear.in_features, linear.out_features, 0, rank=rank)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight, self.bias, self.matmul = linear.weight, linear.bias, nn.functional.linear
        self.gates, self.reuse = nn.ModuleList(), nn.ModuleList()
        self.route: Route | None = None
        self._routes_run: set[Route | None] = set()
        self._recomputed = False
        self.train(linear.training)

    def add_stage(self, tasks: Sequence[str], count: int, top_k: int) -> None:
        assert self.weight is not None
        self.gates.append(TableGate(count, top_k, router="task", tasks=tasks).to(self.weight.device))
        if self.num_experts:
            self.reuse.append(Reuse(tasks, self.num_experts).to(self.weight.device))
        # They stay in fp32 in a half-precision model, where Adam's moments would underflow.
        for index in range(self.num_experts, self.num_experts + count):
            self.experts[str(index)] = LowRankExpert(self.in_features, self.out_features, self.rank).to(
                self.weight.device
            )
        self.num_experts += count
        self.train(self.training)

    def forward(self, x: Tensor, choice: Choice = None, rows: slice | None = None) -> Tensor:
        route = self.route if torch.compiler.is_compiling() else self._route_of_this_pass()
        return super().forward(x, choice if route is None else self._decide(route), rows)

    def folded(self, route: Route) -> nn.Linear:
        with torch.no_grad():
            weight, bias = self.merge(self._decide(route))
        linear = nn.Linear(self.in_features, self.out_features, bias is not None, device="meta")
        values = {"weight": weight} if bias is None else {"weight": weight, "bias": bias.detach().clone()}
        linear.load_state_dict(values, assign=True)
        return linear.requires_grad_(False).train(self.training)

    def _decide(self, route: Route) -> Decision:
        gates: list[Any] = list(self.gates)
        stage = next(stage for stage, gate in enumerate(gates) if route.task in gate.tasks)
        return self.reuse[stage - 1](route, None, gates[stage](route)) if stage else gates[0](route)

    def _route_of_this_pass(self) -> Route | None:
        """Gradient checkpointing runs the layer again in the backward pass, perhaps after `use` has ended."""
        if not ModuleTracker().is_bw:
            if self._recomputed:
                self._routes_run, self._recomputed = set(), False
            if self.training or torch.is_grad_enabled():
                self._routes_run.add(self.route)
            return self.route
        self._recomputed = True
        if len(self._routes_run) > 1:
            raise InputError(
                "Under gradient checkpointing, call backward() for one task before running the model as another. "
                "Passes that need no gradient belong under model.eval() and torch.no_grad()."
            )
        return next(iter(self._routes_run), self.route)


def _find_linears(model: nn.Module, targets: Sequence[str]) -> dict[str, nn.Linear]:
    modules = dict(model.named_modules())
    found: dict[str, nn.Linear] = {}
    for target in targets:
        named = {name: each for name, each in modules.items() if f".{name}".endswith(f".{target}")}
        if any(isinstance(each, RoutedLinear) for each in named.values()):
            raise InputError(f"{target} already has experts. Use `add_tasks` on those.")
        if not (linears := {name: each for name, each in named.items() if isinstance(each, nn.Linear)}):
            known = {name.rpartition(".")[2] for name, each in modules.items() if isinstance(each, nn.Linear)}
            raise InputError(f"No nn.Linear of the model is called {target!r}. {suggest(target, known)}")
        if any(isinstance(modules[name.rpartition(".")[0]], nn.MultiheadAttention) for name in linears):
            raise InputError(f"nn.MultiheadAttention never calls its {target}, so experts there would do nothing.")
        if own := [name for name, each in linears.items() if type(each).forward is not nn.Linear.forward]:
            raise InputError(f"{own[0]} has a forward of its own, which experts in its place would not run.")
        found |= linears
    return found


def _new_tasks(tasks: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    names = (tasks,) if isinstance(tasks, str) else tuple(tasks)
    if not names or len({*names, *known}) < len(names) + len(known):
        raise InputError(f"Give one or more new task names, each once, not {list(names)}.")
    return names


def _do_nothing(module: nn.Module, inputs: object) -> None:
    return None
