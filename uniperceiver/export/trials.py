"""The passes that each kind of task makes, on random inputs: run once to trace, and at other sizes to check."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver.generation.loop import Stepper
from uniperceiver.layers.cache import KVCache
from uniperceiver.model import ModelConfig, TaskCard, captions
from uniperceiver.model.config import BASE
from uniperceiver.segments import Route, Segment

KINDS = ("caption", "retrieval", "classification", "vqa", "fields", "masked_words", "text_classification")


class Sizes(NamedTuple):
    batch: int
    frames: int
    length: int
    beams: int


class Trial(NamedTuple):
    routes: tuple[Route, ...]
    """Of the segments of one sequence."""
    with_classes: bool = False
    with_prompt: bool = False


def kinds_of(config: ModelConfig) -> tuple[str, ...]:
    """The kinds of task that a model can try without having been trained on them."""
    if config.chat:
        return "caption", "vqa", "classification"
    contrastive = not config.text_reads_images or config.experts.stages or any(c.name == BASE for c in config.tasks)
    return ("retrieval", "classification") if contrastive else tuple(kind for kind in KINDS if kind != "fields")


def trials_of(config: ModelConfig, card: TaskCard) -> list[Trial]:
    task = card.route_name
    if config.generates(card.kind):
        routes = captions.image_route(task), captions.word_route(task)
        return [Trial(routes, with_prompt=bool(config.chat or card.prompt))]
    inputs: tuple[Route, ...] = (Route.of(task, "text", reads=("text",)),)
    target = Route.of_words(task)
    if card.kind == "masked_words":
        return [Trial(inputs)]
    if card.kind == "vqa":
        inputs = (captions.image_route(task), Route.of(task, "text", reads=("image", "text")))
    elif card.kind != "text_classification":
        inputs = (Route.of(task, "image", reads=("image",)),)
        target = Route.of(task, "text", reads=("image",), target=True)
    prompted = [Trial((target,), with_classes=True)] if card.class_prompts and config.prompts.label else []
    return [Trial(inputs), Trial((target,)), *prompted]


def scores_words(config: ModelConfig, card: TaskCard) -> bool:
    """Whether it chooses among all words, as a question does when no answers are stored."""
    return config.generates(card.kind) or card.kind == "masked_words" or (card.kind == "vqa" and not card.labels)


def run_trial(encoder: Stepper, trial: Trial, sizes: Sizes) -> list[Tensor]:
    """The features [n, F] of each pass. The inputs depend on `sizes` alone."""
    draw, routing = torch.Generator().manual_seed(0), encoder.routing(trial.routes)
    if trial.routes[-1].attributes.is_causal:
        return list(_caption(encoder, trial, sizes, draw))
    return [
        encoder([_segment(encoder.config, route, trial.with_classes, sizes, draw) for route in trial.routes], routing)
    ]


def _caption(encoder: Stepper, trial: Trial, sizes: Sizes, draw: torch.Generator) -> Iterator[Tensor]:
    config, routing, beams = encoder.config, encoder.routing(trial.routes), (sizes.batch, sizes.beams)
    steps = min(3, config.text.max_length)
    cache = KVCache(config.depth, room=(steps + 1) * sizes.beams, groups=sizes.beams)
    prefix = [_segment(config, route, False, sizes, draw) for route in trial.routes[: 1 + trial.with_prompt]]
    prefix[1:] = [replace(prompt, attend="causal", read=None) for prompt in prefix[1:]]
    encoder.prefill(prefix, routing, cache)
    for step in range(steps):
        last = torch.randint(config.text.vocab_size, beams, generator=draw) if step else None
        segments = captions.next_step(config, trial.routes[1].task, last, torch.full(beams, step))
        yield encoder(segments, routing, cache, project=config.vocabulary == "encoded")
        cache.follow(torch.randint(sizes.beams, beams, generator=draw))


def _segment(config: ModelConfig, route: Route, with_classes: bool, sizes: Sizes, draw: torch.Generator) -> Segment:
    if route.modality == "image":
        frames, side = min(sizes.frames, config.image.max_frames), config.image.size
        return Segment(torch.randn(sizes.batch, frames, 3, side, side, generator=draw), route)
    length = min(sizes.length, config.text.max_length)
    places, ends = torch.arange(length), (length - torch.arange(sizes.batch)).clamp(min=1)[:, None]
    text = Segment(
        torch.randint(config.text.vocab_size, (sizes.batch, length), generator=draw), route, real=places < ends
    )
    if with_classes:
        return replace(text, classes=torch.randint(config.prompts.classes, (sizes.batch,), generator=draw))
    return text if route.attributes.is_target else replace(text, read=(places == 0) | (places == ends - 1))
