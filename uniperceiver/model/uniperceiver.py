"""The model: one encoder for inputs and targets, and their similarity. F feature width, V words."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.errors import InputError
from uniperceiver.model import captions, model_card, storage
from uniperceiver.model.assembly import matmul_for
from uniperceiver.model.cards import Media, TaskCard
from uniperceiver.model.config import ModelConfig
from uniperceiver.model.encoder import Encoder, Pass, evaluating
from uniperceiver.model.generation import Generation, log_likelihoods, search
from uniperceiver.model.initialization import initial_value
from uniperceiver.model.locating import at_revision, find_folder
from uniperceiver.model.roles import parameter_roles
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


class UniPerceiver(nn.Module):
    """A model with a copy of the `weights` given and, for the rest, initial ones drawn from `seed`.

    Under `torch.device("meta")` nothing is allocated.
    """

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
        self.vocabularies, self.roles = Vocabularies(self.encoder), parameter_roles(self)
        expected, weights = self.state_dict(), weights or {}
        if problems := storage.mismatches({name: expected[name] for name in weights if name in expected}, weights):
            raise InputError(f"The weights do not fit the model: {storage.describe_mismatches(problems)}.")
        device = torch.get_default_device()
        if device.type == "meta":
            return
        values = {}
        for name, role in self.roles.items():
            value = weights[name].detach() if name in weights else initial_value(config, name, role, seed)
            values[name] = value.to(device, torch.float32, copy=name in weights).contiguous()
        self.load_state_dict(values, assign=True)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        revision: str | None = None,
    ) -> "UniPerceiver":
        """Load a model folder or a Hugging Face id, strictly, in evaluation mode."""
        folder = find_folder(at_revision(model, revision))
        stored = storage.read(folder, mapped=True)
        with torch.device("meta"):
            expected = cls(stored.config).state_dict()
        if problems := storage.mismatches(expected, stored.weights):
            raise InputError(
                f"{folder / storage.WEIGHTS} does not fit {storage.CONFIG}: {storage.describe_mismatches(problems)}."
            )
        loaded = cls(stored.config, stored.weights).to(device, dtype).eval()
        loaded.vocabularies.adopt(stored.vocabularies)
        return loaded

    def save_pretrained(self, folder: str | os.PathLike[str], *, base: str | os.PathLike[str] | None = None) -> None:
        """Write the config, the weights, any vocabulary that has been encoded with them, and a card if there is none.

        With `base`, a model folder, only the weights that differ from it are stored, and loading needs it too.
        """
        stored = storage.Stored(self.config, self.state_dict(), self.vocabularies.current())
        storage.write(Path(folder), stored, None if base is None else find_folder(base))
        if not Path(folder, model_card.NAME).exists():
            model_card.write_model_card(Path(folder), self.config, parameters=sum(map(torch.numel, self.parameters())))

    @property
    def device(self) -> torch.device:
        return self.encoder.embeddings.text.words.device

    @property
    def dtype(self) -> torch.dtype:
        return self.encoder.embeddings.text.words.dtype

    def train(self, mode: bool = True) -> "UniPerceiver":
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
        return self.encoder(segments, self.encoder.routing(segment.route for segment in segments), project=project)

    def similarity(
        self, inputs: Tensor, targets: Tensor | None, temperature: str, classes: Tensor | None = None
    ) -> Tensor:
        """fp32 logits [n, targets]: scaled cosines, or products with the word table where `targets` is None.

        `classes` [targets] says which rows of the FC prompt, if the model has one, the targets stand for.
        """
        if targets is None:
            return matmul_for(self.config, "text")(inputs, self.encoder.word_table, None).float()
        # Half precision resolves a cosine to about 0.004, which a scale of 100 would turn into large errors.
        with full_precision(inputs.device):
            inputs = inputs.float()
            logits = self.logit_scale(temperature) * F.normalize(inputs, dim=1) @ F.normalize(targets.float(), dim=1).T
            if self.fc_prompt is not None and self.similarity_prompt is not None and classes is not None:
                weight, bias = self.fc_prompt.weight[classes].float(), self.fc_prompt.bias[classes].float()
                logits = self.similarity_prompt.float() * logits + F.linear(inputs, weight, bias)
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

    @torch.no_grad()
    def generate(
        self,
        pixel_values: Visual,
        *,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        max_new_tokens: int | None = None,
        min_new_tokens: int | None = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        no_repeat_ngram_size: int | None = None,
        repetition_penalty: float | None = None,
        prompt_ids: Sequence[Sequence[int]] | None = None,
        use_cache: bool = True,
        generator: torch.Generator | None = None,
        task: str | TaskCard | None = None,
        return_dict_in_generate: bool = False,
    ) -> Tensor | Generation:
        """Caption images or clips. Options that are left out take the values stored with the caption task.

        `prompt_ids` holds the tokens of an instruction or a question for each image, without any chat template.
        Returns token ids [B, max_new_tokens], filled up with the end token; with `return_dict_in_generate`, their
        log-probabilities too.
        """
        card = task if isinstance(task, TaskCard) else self.config.card("caption", media_of_pixels(pixel_values), task)
        given: dict[str, Any] = {
            "beams": 1 if do_sample and num_beams is None else num_beams,
            "length_penalty": length_penalty,
            "max_tokens": max_new_tokens,
            "min_tokens": min_new_tokens,
            "sample": do_sample,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "no_repeat_ngram": no_repeat_ngram_size,
            "repetition_penalty": repetition_penalty,
        }
        decoding = replace(card.decoding, **{name: value for name, value in given.items() if value is not None})
        if decoding.max_tokens > self.config.text.max_length:
            raise InputError(
                f"This model writes at most {self.config.text.max_length} tokens, not {decoding.max_tokens}."
            )
        prefix = self._prefix(pixel_values, prompt_ids, card)
        with evaluating(self):
            scorer = self.word_scorer(card)
            result = search(
                self.encoder, prefix, card.route_name, scorer, decoding, use_cache=use_cache, generator=generator
            )
        return result if return_dict_in_generate else result.sequences

    def log_likelihoods(
        self,
        pixel_values: Visual,
        texts: Sequence[Sequence[int]],
        card: TaskCard,
        prompt_ids: Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        """[B, texts]: the log-probability that `generate` writes each of these token sequences."""
        with evaluating(self):
            prefix = self._prefix(pixel_values, prompt_ids, card)
            return log_likelihoods(self.encoder, prefix, card.route_name, self.word_scorer(card), texts)

    def _prefix(self, pixels: Visual, prompt_ids: Sequence[Sequence[int]] | None, card: TaskCard) -> list[Segment]:
        image = Segment(pixels, captions.image_route(card.route_name))
        prompts = [card.prompt_ids] * max(len(image), 1) if prompt_ids is None else prompt_ids
        if prompt_ids is not None and len(prompts) != len(image):
            raise InputError(f"There are {len(prompts)} prompts for {len(image)} images.")
        texts = captions.prompt_segments(self.config, card.route_name, prompts)
        return [image, *(text[: len(image)].to(image.device) for text in texts)]


def media_of_pixels(pixels: Visual) -> Media:
    return "video" if isinstance(pixels, Tensor) and pixels.dim() == 5 and pixels.shape[1] > 1 else "image"
