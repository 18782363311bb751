"""Low-rank experts in anyone's model, with no change to its `forward`."""

import copy
import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from uniperceiver.errors import InputError, suggest
from uniperceiver.files import check_version
from uniperceiver.moe.fused import Choice, FusedExperts, LowRankExpert, Merged
from uniperceiver.moe.gates import Decision, Question, Reuse, TableGate, decide_in_stages
from uniperceiver.segments import Route
from uniperceiver.tensor_files import read_tensors, write_tensors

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
    return AttachedExperts(model, linears, _new_tasks(tasks, known=()), rank, num_experts, top_k)


def load_experts(model: nn.Module, path: str | os.PathLike[str]) -> "AttachedExperts":
    """Attach the experts that `AttachedExperts.save` wrote. `model` must have the weights that they were trained on."""
    tensors, metadata = read_tensors(Path(path))
    try:
        settings = json.loads(metadata["experts"])
    except (KeyError, ValueError) as error:
        raise InputError(f"{path} is not a file of attached experts: name one that `save` wrote.") from error
    check_version(Path(path), settings["format_version"], FORMAT_VERSION)
    sizes, (first, *later) = settings["layers"], settings["stages"]
    modules = dict(model.named_modules())
    for name, size in sizes.items():
        if not isinstance(modules.get(name), nn.Linear) or list(modules[name].weight.shape) != size:
            raise InputError(f"{path} was made for another model: {name} is not an nn.Linear of the shape {size}.")
    linears = {name: modules[name] for name in sizes}
    experts = AttachedExperts(model, linears, first, settings["rank"], settings["num_experts"], settings["top_k"])
    for tasks in later:
        experts.add_tasks(tasks)
    experts.load_state_dict(tensors)
    return experts


class AttachedExperts(nn.Module):
    """The experts and gates that `attach_experts` put into a model. Its parameters are those alone."""

    def __init__(
        self,
        model: nn.Module,
        linears: Mapping[str, nn.Linear],
        tasks: Sequence[str],
        rank: int,
        num_experts: int,
        top_k: int,
    ) -> None:
        super().__init__()
        model.requires_grad_(False)
        self._current = _Current()
        layers = {name: RoutedLinear(linear, rank, self._current) for name, linear in linears.items()}
        for name, layer in layers.items():
            model.set_submodule(name, layer)
        self._attached = model, layers  # In a tuple, so that the model's own weights do not count as ours.
        self.rank, self.num_experts, self.top_k = rank, num_experts, top_k
        self.stages: list[tuple[str, ...]] = []
        self.parts = nn.ModuleList(nn.ModuleList([each.experts, each.gates, each.reuse]) for each in layers.values())
        self.add_tasks(tasks)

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
        """Run the model as `task`, in this thread."""
        before, self._current.route = self._current.route, self._route(task)
        try:
            yield
        finally:
            self._current.route = before

    def fold(self, task: str) -> nn.Module:
        """A copy of the model with a plain `nn.Linear` in each place, which computes what `task` does."""
        model, layers = self._attached
        return copy.deepcopy(model, {id(layer): layer.folded(self._route(task)) for layer in layers.values()})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the experts and gates, without the model's own weights, into one safetensors file."""
        sizes = {name: [layer.out_features, layer.in_features] for name, layer in self._attached[1].items()}
        settings = {"format_version": FORMAT_VERSION, "layers": sizes, "stages": self.stages}
        settings |= {"rank": self.rank, "num_experts": self.num_experts, "top_k": self.top_k}
        write_tensors(Path(path), self.state_dict(), {"experts": json.dumps(settings)})

    def _route(self, task: str) -> Route:
        if task not in self.tasks:
            raise InputError(f"There are no experts for the task {task!r}. {suggest(task, self.tasks)}")
        return Route.of(task, "text", reads=("text",))


class _Current(threading.local):
    """The route that each thread is using."""

    def __init__(self) -> None:
        self.route: Route | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Current, ()


class RoutedLinear(FusedExperts):
    """Takes the place of a linear layer, and asks its own gates which experts the current task uses."""

    def __init__(self, linear: nn.Linear, rank: int, current: _Current) -> None:
        with torch.device("meta"):
            super().__init__(linear.in_features, linear.out_features, 0, rank=rank)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight, self.bias, self.matmul = linear.weight, linear.bias, nn.functional.linear
        self.gates, self.reuse, self._current = nn.ModuleList(), nn.ModuleList(), current
        self._routes_run: dict[int, set[Route | None]] = {}  # By thread, since its last backward pass.
        self._recomputed: set[int] = set()
        # The very tables of hooks, so that their handles still remove them. PyTorch has no public way to move them.
        vars(self).update({name: table for name, table in vars(linear).items() if "_hook" in name})
        self.train(linear.training)

    def __getattr__(self, name: str) -> Any:
        """Code that multiplies by `weight` itself, and never calls the layer, gets the current task's weight."""
        if name == "weight" and name in self._parameters:
            route = self._route_of_this_pass(called=False)
            if route is not None:
                return self.merge(self._decide(route)).weight
        return super().__getattr__(name)

    def base(self) -> Merged:
        weight = self._parameters["weight"]
        assert weight is not None
        return Merged(weight, self.bias)

    def add_stage(self, tasks: Sequence[str], count: int, top_k: int) -> None:
        device = self.base().weight.device
        self.gates.append(TableGate(count, top_k, router="task", tasks=tasks).to(device))
        if self.num_experts:
            self.reuse.append(Reuse(tasks, self.num_experts).to(device))
        # They stay in fp32 in a half-precision model, where Adam's moments would underflow.
        for index in range(self.num_experts, self.num_experts + count):
            self.experts[str(index)] = LowRankExpert(self.in_features, self.out_features, self.rank).to(device)
        self.num_experts += count
        self.train(self.training)

    def forward(self, x: Tensor, choice: Choice = None, rows: slice | None = None) -> Tensor:
        route = self._route_of_this_pass(called=True)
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
        stages = [pair for pair in zip(gates, [0, *self.reuse], strict=True) if route.task in pair[0].tasks]
        return decide_in_stages([Question(route, stages)], gates[0].top_k, alone=self.training)[0]

    def _route_of_this_pass(self, called: bool) -> Route | None:
        """Gradient checkpointing runs the layer again in the backward pass, perhaps after `use` has ended."""
        if torch.compiler.is_compiling():
            return self._current.route
        thread = threading.get_ident()
        if not ModuleTracker().is_bw:
            if not called and self._current.route is None:  # A look at the base weight is no pass.
                return None
            if thread in self._recomputed:
                self._recomputed.remove(thread)
                del self._routes_run[thread]
            if self.training or torch.is_grad_enabled():
                self._routes_run.setdefault(thread, set()).add(self._current.route)
            return self._current.route
        # A GPU's backward pass has a thread of its own.
        threads = [thread] if thread in self._routes_run else list(self._routes_run)
        self._recomputed.update(threads)
        routes = {route for each in threads for route in self._routes_run.get(each, ())}
        if len(routes) > 1:
            raise InputError(
                "Under gradient checkpointing, call backward() for one task before running the model as another. "
                "Passes that need no gradient belong under model.eval() and torch.no_grad()."
            )
        return next(iter(routes), self._current.route)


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
        if own := [name for name, each in linears.items() if type(each).forward is not nn.Linear.forward]:
            raise InputError(f"{own[0]} has a forward of its own, which experts in its place would not run.")
        found |= linears
    return found


def _new_tasks(tasks: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    names = (tasks,) if isinstance(tasks, str) else tuple(tasks)
    if not names or len({*names, *known}) < len(names) + len(known):
        raise InputError(f"Give one or more new task names, each once, not {list(names)}.")
    return names
