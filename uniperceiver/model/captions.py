"""The segments of a caption or a written answer, for teacher forcing and for one step of generation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.model.config import ModelConfig
from uniperceiver.segments import Route, Segment


def image_route(task: str) -> Route:
    return Route.of(task, "image", reads=("image", "text"))


def word_route(task: str) -> Route:
    return Route.of(task, "text", reads=("image", "text"), causal=True)


def prompt_segments(config: ModelConfig, task: str, prompts: Sequence[Sequence[int]]) -> list[Segment]:
    """What stands between each image and its answer: the prompt, and the end of a chat template. It may be nothing."""
    rows = [[*ids, *(config.chat.closing if config.chat else ())] for ids in prompts]
    lengths = [len(row) for row in rows]
    if not any(lengths):
        return []
    if max(lengths) > config.text.max_length:
        raise InputError(f"A prompt has {max(lengths)} tokens, but this model reads at most {config.text.max_length}.")
    ids = torch.tensor([row + [0] * (max(lengths) - len(row)) for row in rows])
    return [Segment(ids, word_route(task), "causal", torch.arange(max(lengths)) < torch.tensor(lengths)[:, None])]


def teacher_forced(
    config: ModelConfig, task: str, captions: Sequence[Sequence[Sequence[int]]]
) -> tuple[tuple[Segment, ...], Tensor]:
    """The segments that follow the image, and the token [B, L] to predict at each `read` position.

    `captions[b]` holds the captions of image b, each ending in the end token. They are packed into one row as groups
    that do not see one another, so the image is encoded once for all of them.
    """
    length = max(sum(map(len, row)) for row in captions)
    columns = [
        [(token, position, group) for group, ids in enumerate(row) for position, token in enumerate(ids)]
        for row in captions
    ]
    ids, positions, groups = torch.tensor([row + [(0, 0, -1)] * (length - len(row)) for row in columns]).unbind(dim=2)
    real, route, marker = groups >= 0, word_route(task), config.text.marker_id
    if config.captions == "next_token":
        previous = ids.roll(1, dims=1).masked_fill(positions == 0, marker)
        return (Segment(previous, route, "causal", real, positions, groups, read=real),), ids
    words = Segment(ids, route, "causal", real, positions, groups)
    return (words, Segment(torch.full_like(ids, marker), route, "probe", real, positions, groups, read=real)), ids


def next_step(config: ModelConfig, task: str, history: Tensor) -> list[Segment]:
    """What to feed after a cached past, to predict the token that follows each beam's `history` [B, beams, t]."""
    batch, beams, step = history.shape
    route = word_route(task)
    groups = torch.arange(beams, device=history.device).expand(batch, beams)
    marker, here = torch.full_like(groups, config.text.marker_id), torch.full_like(groups, step)
    read = torch.ones(batch, beams, dtype=torch.bool, device="cpu")
    if config.captions == "next_token":
        return [Segment(history[:, :, -1] if step else marker, route, "causal", None, here, groups, read)]
    words = [Segment(history[:, :, -1], route, "causal", None, here - 1, groups)] if step else []
    return [*words, Segment(marker, route, "probe", None, here, groups, read)]
