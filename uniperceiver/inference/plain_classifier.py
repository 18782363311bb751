"""A task's linear classifier as an update of the text projection, so that a plain contrastive model can hold it."""

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.loading.adapters import Updates
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.tasks import Classification

_PROJECTION = "encoder.heads.text.projection"


def with_classifier(updates: Updates, model: UniPerceiver, task: Classification) -> tuple[Updates, float, list[str]]:
    """With an update that takes each class name to its class vector.

    Also returns the logit scale that gives the task's probabilities, and what users have to know.
    """
    card = task.card
    named, whole = (each.double() for each in task.class_vectors(model))
    states = model.encode([task.own_targets], project=False)
    before, states = model.encoder.head("text").projection(states).double(), states.double()
    if len(named) >= named.shape[1] or torch.linalg.matrix_rank(states, rtol=1e-5) < len(named):
        raise InputError(
            f"A plain model knows a class only by its name, and cannot tell all {len(named)} of {card.name} apart: "
            "they are too many, or two have the same tokens. `export` without --format keeps them, as ONNX."
        )
    scale = model.logit_scale(card.temperature_name).item()
    vectors = _equally_long(whole, named.mean(dim=0), scale)
    length = vectors[0].norm().item()
    change = vectors / length * before.norm(dim=1, keepdim=True) - before
    a, b = torch.linalg.pinv(states).T.float(), change.T.float()
    first_a, first_b = updates.get(_PROJECTION, (a[:0], b[:, :0]))
    notes = ["Its text tower is fitted to these labels in this template. Use it for no other texts, and in fp32."]
    if length > 1.001 * scale:
        notes.append(
            f"For the task's calibrated probabilities, take a softmax of the logits times {length / scale:.4f}."
        )
    return {**updates, _PROJECTION: (torch.cat([first_a, a]), torch.cat([first_b, b], dim=1))}, length, notes


def _equally_long(vectors: Tensor, direction: Tensor, least: float) -> Tensor:
    """`vectors` [C, F] plus one that they share, which changes no softmax, so that cosines can stand for products.

    They are centred on the point that is equally far from all. If that leaves them shorter than `least`, they move
    along the part of `direction` [F] that is at right angles to them.
    """
    edges = vectors[1:] - vectors[0]
    inverse = torch.linalg.pinv(edges)
    centred = vectors - vectors[0] - inverse @ edges.square().sum(dim=1) / 2
    across = direction - inverse @ (edges @ direction)
    return centred + across / across.norm() * (least**2 - centred[0].square().sum()).clamp(min=0).sqrt()
