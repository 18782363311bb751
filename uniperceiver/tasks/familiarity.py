"""Whether a picture is like those that a task was taught on. D is the width of the frozen tower's states.

A picture is described by the mean of its states, and is familiar if that lies near the mean of a group of training
pictures. No expert has touched those states, so one description serves all the tasks of a model.
"""

import base64
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import TaskCard, captions
from uniperceiver.model.cards import Familiarity
from uniperceiver.model.encoder import Encoder
from uniperceiver.segments import EncodedImage, Segment, States, Tiles, Visual, first_tensor

LEAST_IN_GROUP = 3
"""So that no stored mean gives away one picture."""
_MOST_GROUPS = 64
_FOLDS = 10
_ROUNDS = 6


def known_pictures(model: UniPerceiver, card: TaskCard) -> list[Familiarity]:
    """What a task remembers, as far as this model can compare with it. An ONNX graph shows no states."""
    layer = model.config.states_layer("image")
    return [each for each in card.familiarity if each.layer == layer and isinstance(model.encoder, Encoder)]


def _encode(model: UniPerceiver, pixels: Tensor) -> EncodedImage | States:
    return model.encoder.encode_image(Segment(pixels, captions.image_route("")).to(model.device))


def describe(model: UniPerceiver, visual: Visual) -> Tensor | None:
    """A unit vector [D] on the CPU, over all views. Of tiles, the overviews count. None if there is no picture."""
    if isinstance(visual, Tiles):
        is_overview = (visual.places[:, :, 0] > 0) & (visual.places[:, :, 1] == 0)
        if not is_overview.any():
            return None
        visual = Tiles(visual.values[is_overview][:, None], visual.places[is_overview][:, None]).data
    states = first_tensor(_encode(model, visual) if isinstance(visual, Tensor) else visual)
    return F.normalize(states.flatten(0, -2).float().mean(dim=0), dim=0).cpu()


def compare(known: Sequence[Familiarity], description: Tensor) -> tuple[bool, float]:
    """Whether a picture is familiar, and its distance from the nearest group."""
    distances = [(_means(each, len(description)) - description).norm(dim=1).min().item() for each in known]
    return any(distance <= each.radius for distance, each in zip(distances, known, strict=True)), min(distances)


def is_familiar(model: UniPerceiver, card: TaskCard, visual: Visual) -> bool | None:
    """None if the task remembers no pictures, or none is shown. Give it states, or the tower runs again."""
    known = known_pictures(model, card)
    description = describe(model, visual) if known else None
    return None if description is None else compare(known, description)[0]


def _means(familiarity: Familiarity, width: int) -> Tensor:
    try:
        return torch.tensor(np.frombuffer(base64.b64decode(familiarity.means), "<f2").reshape(-1, width)).float()
    except ValueError as error:
        raise InputError(f"A task's familiarity in the model's config.json is damaged: {error}.") from error


def fit_familiarity(descriptions: Tensor, layer: int | None) -> Familiarity:
    """From more than `LEAST_IN_GROUP` different pictures [n, D].

    The radius follows from how far each picture lies from the groups of the others. It takes in 98 in 100 of them. A
    few pictures cannot show that share, so it is also about two deviations above their mean, and more for very few.
    """
    count = len(descriptions)
    folds = torch.arange(count) % _FOLDS
    held_out = [torch.cdist(descriptions[folds == x], _groups(descriptions[folds != x])) for x in folds.unique()]
    logs = torch.cat([each.min(dim=1).values for each in held_out]).clamp(min=1e-3).log()
    radius = torch.maximum(logs.quantile(0.98), logs.mean() + (2 + 6 / count) * logs.std()).exp().item()
    return Familiarity(layer, radius, base64.b64encode(_groups(descriptions).numpy().astype("<f2").tobytes()).decode())


def _groups(points: Tensor) -> Tensor:
    """The means [groups, D] of k-means, in which a group that is too small is dissolved."""
    means = points[torch.linspace(0, len(points) - 1, min(len(points) // LEAST_IN_GROUP, _MOST_GROUPS)).long()]
    rounds = 0
    while rounds < _ROUNDS:
        members = F.one_hot(torch.cdist(points, means).argmin(dim=1), len(means)).float()
        sizes = members.sum(dim=0)
        means = members.T @ points / sizes.clamp(min=1)[:, None]
        if sizes.min() < LEAST_IN_GROUP:
            means = means[torch.arange(len(means)) != sizes.argmin()]
        else:
            rounds += 1
    return means
