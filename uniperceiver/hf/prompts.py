"""Captions that begin with given words."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.model import TaskCard, TextConfig, UniPerceiver, captions
from uniperceiver.model.encoder import evaluating
from uniperceiver.model.generation import Generation, search
from uniperceiver.segments import Segment

Prompt = tuple[int, ...]


def read_prompts(ids: Tensor | None, mask: Tensor | None, count: int, text: TextConfig) -> list[Prompt]:
    """The words of whole texts [B, L], for each of `count` images. One text serves them all."""
    if ids is None:
        return [()] * count
    if len(ids) not in (1, count):
        raise InputError(f"There are {len(ids)} texts for {count} images: give one, or one for each.")
    prompts = []
    for row, real in zip(ids, torch.ones_like(ids) if mask is None else mask, strict=True):
        tokens = [*row[real.bool()].tolist(), text.end_id]
        # The tokenizers that have a start token use it as the marker.
        prompts.append(tuple(token for token in tokens[: tokens.index(text.end_id)] if token != text.marker_id))
    return prompts * (count // len(ids))


def continue_prompts(
    model: UniPerceiver, pixels: Tensor, prompts: Sequence[Prompt], card_after: Callable[[int], TaskCard]
) -> Generation:
    """[B, the longest caption]. `card_after` gives the decoding for a prompt's length; its limits count the prompt."""
    end, shape = model.config.text.end_id, (len(prompts), model.config.text.max_length)
    sequences, logprobs = torch.full(shape, end, device=model.device), torch.zeros(shape, device=model.device)
    longest = 0
    for prompt in dict.fromkeys(prompts):
        rows = [row for row, each in enumerate(prompts) if each == prompt]
        found = _search(model, pixels[rows], prompt, card_after(len(prompt)))
        room = found.sequences.shape[1]
        sequences[rows, :room], logprobs[rows, :room] = found
        longest = max(longest, min(room, int((found.sequences != end).sum(dim=1).max()) + 1))
    return Generation(sequences[:, :longest], logprobs[:, :longest])


def _search(model: UniPerceiver, pixels: Tensor, prompt: Prompt, card: TaskCard) -> Generation:
    """The usual search, left no choice in its first steps."""
    forced = chain(prompt, repeat(None))
    with evaluating(model):
        scorer = model.word_scorer(card)

        def word_logits(features: Tensor) -> Tensor:
            logits, token = scorer(features), next(forced)  # The search asks once a step.
            if token is None:
                return logits
            return F.one_hot(torch.tensor(token, device=logits.device), logits.shape[1]).log().expand_as(logits)

        image = Segment(pixels, captions.image_route(card.route_name))
        return search(model.encoder, [image], card.route_name, word_logits, card.decoding)
