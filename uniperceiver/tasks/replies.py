"""Texts that a model writes after an image and a prompt: captions and, from a chat model, answers and class names."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import captions
from uniperceiver.segments import Batch, Route
from uniperceiver.tasks.base import Task
from uniperceiver.tasks.candidates import vocabulary_routes, word_batch
from uniperceiver.tasks.visuals import Visual, middle_view, over_views, view_batches


def reply_routes(task: Task) -> list[Route]:
    name = task.card.route_name
    return [captions.image_route(name), captions.word_route(name), *vocabulary_routes(task.config, name)]


def reply_batch(task: Task, visuals: Visual | None, prompts: Sequence[str], replies: Sequence[Sequence[str]]) -> Batch:
    """For teacher forcing. All the `replies[b]` to an image and its prompt are packed behind one copy of those."""
    config, name = task.config, task.card.route_name
    words, labels = captions.teacher_forced(config, name, [[_reply_ids(task, text) for text in row] for row in replies])
    prompt = captions.prompt_segments(config, name, [task.tokenizer.encode(text) for text in prompts])
    image = task.training_image(visuals, captions.image_route(name))
    return word_batch(config, name, (image, *prompt, *words), labels, task.options.candidates)


def generate_replies(
    task: Task,
    model: UniPerceiver,
    visuals: Sequence[Visual],
    prompts: Sequence[str],
    generator: torch.Generator | None = None,
) -> list[list[int]]:
    """The tokens that the model writes for each visual, filled up with the end token."""
    written: dict[int, list[int]] = {}
    for views, owners in view_batches([middle_view(each) for each in visuals], task.group):
        asked = [task.tokenizer.encode(prompts[owner]) for owner in owners]
        ids = model.generate(views.to(model.device), prompt_ids=asked, task=task.card, generator=generator)
        written.update(zip(owners, cast(Tensor, ids).tolist(), strict=True))
    return [written[index] for index in range(len(visuals))]


def reply_probabilities(
    task: Task, model: UniPerceiver, visuals: Sequence[Visual], prompts: Sequence[str], replies: Sequence[str]
) -> Tensor:
    """[n, replies]: how likely the model is to write each reply rather than the others, averaged over the views."""
    ids, texts = [task.tokenizer.encode(text) for text in prompts], [_reply_ids(task, text) for text in replies]

    def probabilities(views: Visual, owners: list[int]) -> Tensor:
        asked = [ids[owner] for owner in owners]
        return model.log_likelihoods(views.to(model.device), texts, task.card, asked).softmax(dim=1)

    return torch.stack([rows.mean(dim=0) for rows in over_views(visuals, probabilities, task.group)]).cpu()


def _reply_ids(task: Task, text: str) -> list[int]:
    prefix = task.config.chat.reply_prefix if task.config.chat else ""
    return [*task.tokenizer.encode(prefix + text)[: task.card.max_length - 1], task.config.text.end_id]
