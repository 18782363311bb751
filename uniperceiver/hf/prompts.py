"""Text given to `generate`: a chat model answers it, and any other begins its caption with it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.generation.reply import Generation, Reply
from uniperceiver.generation.rules import begin_with
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import ModelConfig, TaskCard
from uniperceiver.model.encoder import evaluating

Prompt = tuple[int, ...]


def text_places(ids: Tensor, mask: Tensor | None, config: ModelConfig) -> list[list[int]]:
    """Where the words and the end token of each whole text [B, L] stand, without any start token or padding."""
    # The tokenizers that have a start token use it as the marker, or open their chat template with it.
    start, found = config.chat.opening[:1] if config.chat else (config.text.marker_id,), []
    for row, real in zip(ids.tolist(), (torch.ones_like(ids) if mask is None else mask).tolist(), strict=True):
        places = [at for at, is_real in enumerate(real) if is_real]
        ends = [count for count, at in enumerate(places, 1) if row[at] == config.text.end_id]
        places = places[: ends[0]] if ends else places
        found.append(places[1:] if len(places) > 1 and row[places[0]] in start else places)
    return found


def read_prompts(ids: Tensor | None, mask: Tensor | None, count: int, config: ModelConfig) -> list[Prompt]:
    """The words of whole texts [B, L], for each of `count` images. One text serves them all."""
    if ids is None:
        return [()] * count
    if len(ids) not in (1, count):
        raise InputError(f"There are {len(ids)} texts for {count} images: give one, or one for each.")
    texts = zip(ids.tolist(), text_places(ids, mask, config), strict=True)
    prompts = [tuple(row[at] for at in places if row[at] != config.text.end_id) for row, places in texts]
    return prompts * (count // len(ids))


def answer_prompts(model: UniPerceiver, pixels: Tensor, prompts: Sequence[Prompt], card: TaskCard) -> Generation:
    """[B, the longest answer], from a chat model. An empty prompt stands for that of the task."""
    asked = [prompt or card.prompt_ids for prompt in prompts]
    found = cast(Generation, model.generate(pixels, prompt_ids=asked, task=card, return_dict_in_generate=True))
    longest = int((found.sequences != model.config.text.end_id).sum(dim=1).max()) + 1
    return Generation(found.sequences[:, :longest], found.logprobs[:, :longest])


def continue_prompts(
    model: UniPerceiver, pixels: Tensor, prompts: Sequence[Prompt], card_after: Callable[[int], TaskCard]
) -> Generation:
    """[B, the longest caption]. `card_after` gives the decoding for a prompt's length; its limits count the prompt."""
    end, cards = model.config.text.end_id, [card_after(len(prompt)) for prompt in prompts]
    replies = [Reply(card.decoding, end, [partial(begin_with, ids)]) for card, ids in zip(cards, prompts, strict=True)]
    with evaluating(model):
        decoder = model.decoder(cards[0])
        decoder.add(model.prefix(pixels, None, cards[0]), replies)
        decoder.finish()
    return Generation.of(replies, end, 0, model.device)
