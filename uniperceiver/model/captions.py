"""The segments of a conversation and its reply, for teacher forcing and for one step of generation."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.model.config import ChatConfig, ModelConfig
from uniperceiver.segments import PAD, SLOT, Route, Segment, Tiles


def image_route(task: str) -> Route:
    return Route.of(task, "image", reads=("image", "text"))


def word_route(task: str) -> Route:
    return Route.of(task, "text", reads=("image", "text"), causal=True)


def prompt_segments(config: ModelConfig, task: str, prompts: Sequence[Sequence[int]]) -> list[Segment]:
    """What stands between each image and its answer: the prompt, and the end of a chat template. It may be nothing."""
    rows = [[*ids, *(config.chat.closing if config.chat else ())] for ids in prompts]
    _check_lengths(config, rows)
    return [_text(task, rows)] if any(rows) else []


def one_view_tokens(config: ModelConfig, frames: int) -> list[int]:
    """The `Segment.tokens` of a picture that opens a conversation, with one view of each frame."""
    chat = config.chat or ChatConfig()
    return [*chat.opening, *[*chat.before_image, *[SLOT] * config.tile_tokens, *chat.after_image] * frames]


def conversation_segments(config: ModelConfig, task: str, tiles: Tiles, rows: Sequence[Sequence[int]]) -> list[Segment]:
    """Two segments: all up to the end of the last picture, and the text after it.

    Each of `rows` holds a conversation's ids with their `SLOT`s. The last is left out: the reply starts from it.
    """
    assert config.chat is not None
    _check_lengths(config, rows)
    cuts = [len(ids) - ids[::-1].index(SLOT) + len(config.chat.after_image) if SLOT in ids else 0 for ids in rows]
    tokens = _padded([ids[:cut] for ids, cut in zip(rows, cuts, strict=True)], PAD)
    frames, shown = tiles.places[:, :, 3], tiles.places[:, :, 0] > 0
    image = Segment(tiles.data, image_route(task), positions=frames, tokens=tokens, tiles=shown)
    return [image, _text(task, [ids[cut:-1] for ids, cut in zip(rows, cuts, strict=True)])]


def with_earlier_turns(
    segments: Sequence[Segment], rows: Sequence[tuple[Sequence[int], Sequence[bool]]]
) -> tuple[list[Segment], Tensor]:
    """`conversation_segments` that also predict each row's ids where its flags are true, and their labels [B, L]."""
    image, text = segments
    assert image.tokens is not None and text.real is not None
    real = torch.cat([image.tokens != PAD, text.real], dim=1)
    labels, read = torch.zeros_like(real, dtype=torch.long), torch.zeros_like(real)
    labels[real] = torch.tensor([max(token, 0) for ids, _ in rows for token in ids[1:]])
    read[real] = torch.tensor([flag for _, learned in rows for flag in learned[1:]])
    edge = image.tokens.shape[1]
    return [replace(image, read=read[:, :edge]), replace(text, read=read[:, edge:])], labels


def _check_lengths(config: ModelConfig, rows: Sequence[Sequence[int]]) -> None:
    if (longest := max(map(len, rows), default=0)) > config.text.max_length:
        raise InputError(
            f"A prompt has {longest:,} tokens in all, but this model reads at most {config.text.max_length:,}."
        )


def _padded(rows: Sequence[Sequence[int]], filler: int) -> Tensor:
    """[B, L], where L is at least 1."""
    length = max([1, *map(len, rows)])
    return torch.tensor([[*row, *[filler] * (length - len(row))] for row in rows])


def _text(task: str, rows: Sequence[Sequence[int]]) -> Segment:
    ids = _padded(rows, PAD)
    return Segment(ids.clamp(min=0), word_route(task), "causal", ids != PAD)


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


def next_step(config: ModelConfig, task: str, last: Tensor | None, written: Tensor) -> list[Segment]:
    """What to feed after a cached past, to predict each beam's next token.

    `written` [B, beams] counts the tokens that each has so far, and `last` holds the newest of them, if there are any.
    """
    route, marker = word_route(task), torch.full_like(written, config.text.marker_id)
    groups = torch.arange(written.shape[1], device=written.device).expand_as(written)
    read = torch.ones(written.shape, dtype=torch.bool, device="cpu")
    if config.captions == "next_token":
        return [Segment(marker if last is None else last, route, "causal", None, written, groups, read)]
    words = [] if last is None else [Segment(last, route, "causal", None, written - 1, groups)]
    return [*words, Segment(marker, route, "probe", None, written, groups, read)]
