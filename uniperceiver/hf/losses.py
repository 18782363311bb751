"""The losses that `Trainer` minimises, and the weights that it may change."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.hf.chats import IGNORED, Chats, text_places
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import ModelConfig, TaskCard, captions
from uniperceiver.model.network import media_of_pixels
from uniperceiver.segments import Batch, Segment
from uniperceiver.tasks import TaskOptions
from uniperceiver.tasks.candidates import word_batch

Taught = tuple[TaskCard, Batch]
"""Its labels may be `IGNORED`."""


def freeze_earlier_tasks(model: UniPerceiver) -> None:
    """Of a base model with stages of experts, leave only the newest stage to learn: all else serves other tasks too.

    Folded experts belong to one task each, so they all stay free.
    """
    experts = model.config.experts
    last = len(experts.stages) - 1
    for name, role in model.roles.items() if experts.stages else ():
        if role.place == "gates":
            is_free = not last or name.split(".")[3].endswith(f"_{last}")
        else:
            is_free = role.expert is not None and (bool(experts.folded) or role.expert // experts.num_experts == last)
        model.get_parameter(name).requires_grad_(is_free)


def contrastive_loss(logits: Tensor) -> Tensor:
    """CLIP's, for logits [B, B] in which each image belongs with the text of the same row."""
    if logits.shape[0] != logits.shape[1]:
        raise InputError(f"The loss needs a text for each image, not {logits.shape[1]} for {logits.shape[0]}.")
    own = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2


def token_loss(model: UniPerceiver, parts: Iterable[Taught]) -> Tensor:
    """The mean over all tokens that are learned."""
    total, count = torch.zeros((), device=model.device), 0
    for card, batch in ((card, batch.to(model.device)) for card, batch in parts):
        features, answers = model(batch.inputs, batch.targets), batch.answers()
        logits = model.similarity(features.inputs, features.targets, card.temperature_name)
        logits = logits if batch.offsets is None else logits + batch.offsets
        total = total + F.cross_entropy(logits, answers, reduction="sum")
        count += int((answers != IGNORED).sum())
    return total / count


def taught_chats(
    config: ModelConfig, chats: Chats, ids: Tensor, mask: Tensor | None, labels: Tensor, task: str | None
) -> Iterator[Taught]:
    ids, mask = chats.tokens(ids, mask)
    learned = (labels != IGNORED) & (chats.mm_token_type_ids == 0)
    for rows, card, tiles, tokens in chats.groups(config, ids, mask, task):
        flags = [learned[row, mask[row]].tolist() for row in rows]
        segments = captions.conversation_segments(config, card.route_name, tiles, tokens)
        inputs, answers = captions.with_earlier_turns(segments, list(zip(tokens, flags, strict=True)))
        yield card, word_batch(config, card.route_name, tuple(inputs), answers, TaskOptions().candidates)


def taught_texts(
    config: ModelConfig, pixels: Tensor, ids: Tensor, mask: Tensor | None, labels: Tensor, task: str | None
) -> Taught:
    """Plain texts [B, L], each about one view. For a chat model, what comes before the first label is the prompt."""
    card = config.card("caption", media_of_pixels(pixels), task)
    name, prompts, rows, learned = card.route_name, [], [], []
    for row, wanted, places in zip(ids.tolist(), labels.tolist(), text_places(ids, mask, config), strict=True):
        counts = [wanted[at] != IGNORED for at in places]
        start = counts.index(True) if config.chat and any(counts) else 0
        prompts.append([row[at] for at in places[:start]] or card.prompt_ids)
        rows.append([[row[at] for at in places[start:]]])
        learned += counts[start:]
    words, tokens = captions.teacher_forced(config, name, rows)
    inputs = (Segment(pixels, captions.image_route(name)), *captions.prompt_segments(config, name, prompts), *words)
    batch = word_batch(config, name, inputs, tokens, TaskOptions().candidates)
    batch.labels[words[-1].read] = batch.answers().where(torch.tensor(learned), IGNORED)
    return card, batch
