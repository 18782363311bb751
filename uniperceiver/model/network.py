"""The model: one encoder for inputs and targets, and their similarity. F feature width, V words."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.errors import InputError
from uniperceiver.model.assembly import matmul_for
from uniperceiver.model.cards import Media, TaskCard
from uniperceiver.model.config import ModelConfig
from uniperceiver.model.encoder import Encoder, Pass
from uniperceiver.model.roles import initial_value, parameter_roles
from uniperceiver.model.vocabulary import Vocabularies
from uniperceiver.moe import Load
from uniperceiver.moe.matmul import full_precision, linear
from uniperceiver.segments import Route, Segment, Visual


class Features(NamedTuple):
    inputs: Tensor
    """[predictions, F]"""
    targets: Tensor | None
    """[targets, F], or None for the `tied` word table."""
    balance: Tensor
    """The balance loss of the gates that route by segment."""
    loads: Mapping[int, Load] = MappingProxyType({})
    """By layer, what the token routers did with the inputs."""
    target_loads: Mapping[int, Load] = MappingProxyType({})


class Network(nn.Module):
    """A model with a copy of the `weights` given and, for the rest, initial ones drawn from `seed`."""

    def __init__(self, config: ModelConfig, weights: Mapping[str, Tensor] | None = None, seed: int = 0) -> None:
        super().__init__()
        config.check()
        self.config = config
        with torch.device("meta"):
            self.encoder = Encoder(config)
            self.logit_scales = nn.ParameterDict({name: nn.Parameter(torch.zeros(())) for name in config.temperatures})
            with_fc = config.prompts.fc
            self.fc_prompt = nn.Linear(config.features, config.prompts.classes) if with_fc else None
            self.similarity_prompt = nn.Parameter(torch.ones(())) if with_fc else None
            self.classifiers = nn.ModuleDict()
            for card in (card for card in config.tasks if card.fitted):
                self.classifiers[_key(card.name)] = nn.Linear(config.features, len(card.labels), bias=False)
        self.vocabularies, self.roles = Vocabularies(self.encoder), parameter_roles(self)
        expected, weights = self.state_dict(), weights or {}
        if problems := mismatches({name: expected[name] for name in weights if name in expected}, weights):
            raise InputError(f"The weights do not fit the model: {describe_mismatches(problems)}.")
        device = torch.get_default_device()
        if device.type == "meta":
            return
        values = {}
        for name, role in self.roles.items():
            value = weights[name].detach() if name in weights else initial_value(config, name, role, seed)
            values[name] = value.to(device, torch.float32, copy=name in weights).contiguous()
        self.load_state_dict(values, assign=True)

    @classmethod
    def outline(cls, config: ModelConfig, weights: Mapping[str, Tensor] | None = None) -> Self:
        """On the meta device: the names, shapes and roles of its parameters, with nothing allocated."""
        with torch.device("meta"):
            return cls(config, weights)

    @property
    def device(self) -> torch.device:
        return self.encoder.anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.encoder.anchor.dtype

    def is_int8(self, task: str) -> bool:
        """Whether the task with this route predicts in int8."""
        return isinstance(self.encoder, Encoder) and self.encoder.prepared.is_int8(task)

    def train(self, mode: bool = True) -> Self:
        if mode:
            self.vocabularies.adopt({})
        return super().train(mode)

    def forward(self, inputs: Sequence[Segment], targets: Segment | None, noise_seed: int | None = None) -> Features:
        """Encode a batch of input sequences and their candidate targets, under one set of routing decisions."""
        routes = [segment.route for segment in (*inputs, targets) if segment is not None]
        routing = self.encoder.gates(routes, noise_seed)
        sides = [inputs] if targets is None else [inputs, [targets]]
        return self.features(
            [self.encoder.advance(self.encoder.begin(each), routing) for each in sides], routing.balance
        )

    def features(self, passes: Sequence[Pass], balance: Tensor) -> Features:
        """From the finished pass of the inputs and, unless the targets are the word table, that of the targets."""
        inputs = self.encoder.finish(passes[0], project=len(passes) > 1)
        if len(passes) == 1:
            return Features(inputs, None, balance, passes[0].loads, {})
        return Features(inputs, self.encoder.finish(passes[1]), balance, passes[0].loads, passes[1].loads)

    def encode(self, segments: Sequence[Segment], *, project: bool = True) -> Tensor:
        """The features of one batch of sequences: [n, F] at their `read` positions, or else pooled, [B, F]."""
        routing, first = self.encoder.routing(segment.route for segment in segments), segments[0]
        if first.modality == "image" and not torch.is_grad_enabled() and self.is_int8(first.route.task):
            # With more at once, a CPU would spend a third of its time fetching fresh memory.
            rows = torch.arange(first.batch).split(self.encoder.images_at_once)
            return torch.cat([self.encoder([x[some] for x in segments], routing, project=project) for some in rows])
        return self.encoder(segments, routing, project=project)

    def similarity(
        self, inputs: Tensor, targets: Tensor | None, temperature: str, classes: Tensor | None = None, task: str = ""
    ) -> Tensor:
        """fp32 logits [n, targets]: scaled cosines, or products with the word table where `targets` is None.

        `classes` [targets] says which rows of the FC prompt, or of the `task`'s classifier, the targets stand for. In
        a classifier, -1 is a label that it lacks.
        """
        if targets is None:
            return matmul_for(self.config, "text")(inputs, self.encoder.prepared.cast_table(), None).float()
        # Half precision resolves a cosine to about 0.004, which a scale of 100 would turn into large errors.
        with full_precision(inputs.device):
            inputs = inputs.float()
            logits = self.logit_scale(temperature) * F.normalize(inputs, dim=1) @ F.normalize(targets.float(), dim=1).T
            if self.fc_prompt is not None and self.similarity_prompt is not None and classes is not None:
                weight, bias = self.fc_prompt.weight[classes].float(), self.fc_prompt.bias[classes].float()
                logits = self.similarity_prompt.float() * logits + F.linear(inputs, weight, bias)
            if _key(task) in self.classifiers and classes is not None:
                weight = self.get_parameter(classifier_weight(task))[classes].float() * (classes >= 0)[:, None]
                logits = logits + F.linear(F.normalize(inputs, dim=1), weight)
        return logits

    def logit_scale(self, temperature: str) -> Tensor:
        """The inverse of a learned temperature. One that the model never had stays at its initial value."""
        if temperature not in self.logit_scales:
            initial = min(1 / self.config.initial_temperature, self.config.max_logit_scale)
            return torch.full((), initial, device=self.device)
        scale = self.logit_scales[temperature].float()
        # The gradient passes the limit, or a scale that had reached it could never come down again.
        return (scale.detach().clamp(max=math.log(self.config.max_logit_scale)) + (scale - scale.detach())).exp()

    @torch.no_grad()
    def limit_logit_scales(self) -> None:
        """After an update, bring back any scale that has gone past its limit, where it would go on growing unseen."""
        for scale in self.logit_scales.values():
            if scale.requires_grad:
                scale.clamp_(max=math.log(self.config.max_logit_scale))

    def word_logits(self, inputs: Sequence[Segment], card: TaskCard) -> Tensor:
        """[n, V] over the whole vocabulary at each `read` position, for evaluation."""
        return self.word_scorer(card)(self.encode(inputs, project=self.config.vocabulary == "encoded"))

    def word_scorer(self, card: TaskCard) -> Callable[[Tensor], Tensor]:
        """From features [n, F] to logits [n, V]."""
        if self.config.vocabulary == "tied" and self.is_int8(card.route_name):
            return self.encoder.prepared.int8_table()
        if self.config.vocabulary == "tied":
            return lambda features: self.similarity(features, None, card.temperature_name)
        table = self.vocabularies.get(card.route_name).float()
        # Dividing the logits saves a normalised copy of the table.
        scales = self.logit_scale(card.temperature_name) / table.norm(dim=1).clamp(min=1e-12)
        return lambda features: linear(F.normalize(features.float(), dim=1), table) * scales

    def get_image_features(self, pixel_values: Tensor, *, task: str | None = None) -> Tensor:
        """Unit vectors [B, F] for images [B, 3, S, S] or clips [B, T, 3, S, S], as retrieval compares them."""
        card = self.config.card("retrieval", media_of_pixels(pixel_values), task)
        image = Segment(pixel_values, Route.of(card.route_name, "image", reads=("image",)))
        return F.normalize(self.encode([image]), dim=1)

    def get_text_features(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, *, task: str | None = None
    ) -> Tensor:
        """Unit vectors [B, F] for texts [B, L], whose `attention_mask` is 0 on padding."""
        route = Route.of(self.config.card("retrieval", name=task).route_name, "text", reads=("image",), target=True)
        real = None if attention_mask is None else attention_mask.bool()
        return F.normalize(self.encode([Segment(input_ids, route, real=real)]), dim=1)


def _key(task: str) -> str:
    return f"task_{task}"  # A bare name, such as `type`, could be that of a module's attribute.


def classifier_weight(task: str) -> str:
    """The name of the parameter [classes, F] of a task that is `fitted`."""
    return f"classifiers.{_key(task)}.weight"


def media_of_pixels(pixels: Visual) -> Media:
    return "video" if isinstance(pixels, Tensor) and pixels.dim() == 5 and pixels.shape[1] > 1 else "image"


def mismatches(expected: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name that is missing, unknown or of another shape, what is wrong."""
    problems = {name: "is not part of the model" for name in given if name not in expected}
    for name, wanted in expected.items():
        if name not in given:
            problems[name] = "is missing"
        elif given[name].shape != wanted.shape:
            problems[name] = f"has shape {list(given[name].shape)}, but the model needs {list(wanted.shape)}"
    return problems


def describe_mismatches(problems: Mapping[str, str]) -> str:
    shown = "; ".join(f"{name} {problem}" for name, problem in list(problems.items())[:3])
    return shown + (f"; and {len(problems) - 3} more" if len(problems) > 3 else "")
