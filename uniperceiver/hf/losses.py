"""The losses that `Trainer` minimises."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.hf.prompts import text_places
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import TaskCard, captions
from uniperceiver.segments import Segment
from uniperceiver.tasks import TaskOptions
from uniperceiver.tasks.candidates import word_batch

IGNORED = -100


def contrastive_loss(logits: Tensor) -> Tensor:
    """CLIP's, for logits [B, B] in which each image belongs with the text of the same row."""
    if logits.shape[0] != logits.shape[1]:
        raise InputError(f"The loss needs a text for each image, not {logits.shape[1]} for {logits.shape[0]}.")
    own = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2


def caption_loss(
    model: UniPerceiver, card: TaskCard, pixels: Tensor, ids: Tensor, mask: Tensor | None, labels: Tensor
) -> Tensor:
    """The mean over the tokens of `ids` [B, L] whose label is not `IGNORED`. A chat model's prompt comes first."""
    config, task = model.config, card.route_name
    if len(ids) != len(pixels) or labels.shape != ids.shape or ((labels != ids) & (labels != IGNORED)).any():
        raise InputError(f"labels is a copy of input_ids, with {IGNORED} on what is not learned, and a row per image.")
    prompts, rows, learned = [], [], []
    for row, wanted, places in zip(ids.tolist(), labels.tolist(), text_places(ids, mask, config), strict=True):
        counts = [wanted[at] != IGNORED for at in places]
        start = counts.index(True) if config.chat and any(counts) else 0
        prompts.append([row[at] for at in places[:start]] or card.prompt_ids)
        rows.append([[row[at] for at in places[start:]]])
        learned += counts[start:]
    words, tokens = captions.teacher_forced(config, task, rows)
    inputs = (Segment(pixels, captions.image_route(task)), *captions.prompt_segments(config, task, prompts), *words)
    batch = word_batch(config, task, inputs, tokens, TaskOptions().candidates).to(model.device)
    features = model(batch.inputs, batch.targets)
    logits = model.similarity(features.inputs, features.targets, card.temperature_name)
    answers = batch.answers().where(torch.tensor(learned, device=model.device), IGNORED)
    return F.cross_entropy(logits if batch.offsets is None else logits + batch.offsets, answers, ignore_index=IGNORED)
