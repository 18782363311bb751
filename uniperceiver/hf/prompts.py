"""Text given to `generate`: a chat model answers it, and any other begins its caption with it."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.generation.loop import Generation, search
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import ModelConfig, TaskCard, captions
from uniperceiver.model.encoder import evaluating
from uniperceiver.segments import Segment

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
        stored = captions.prompt_segments(model.config, card.route_name, [card.prompt_ids] * len(pixels))
        prefix = [image, *(each.to(image.device) for each in stored)]
        return search(model.encoder, prefix, card.route_name, word_logits, card.decoding)
