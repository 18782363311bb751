"""Picking parameters by name: to freeze them, and to give them their learning rate and weight decay."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from uniperceiver.errors import InputError
from uniperceiver.model import UniPerceiver


def select(model: UniPerceiver, pattern: str, key: str) -> set[str]:
    """The names that contain `pattern`. `image` and `text` mean that modality's tower, short of its projection."""
    names = [name for name, _ in model.named_parameters()]
    if pattern in ("image", "text"):
        if model.config.tower_name(pattern) == "shared":
            raise InputError(
                f"{key}: {pattern} has no tower of its own in this model. Start it from one with MODEL.INIT, or name "
                f"parts of the shared weights, such as embeddings.{pattern}."
            )
        return {name for name in names if f".{pattern}." in name and ".projection." not in name}
    chosen = {name for name in names if pattern in name}
    if not chosen:
        raise InputError(f"{key}: no parameter has {pattern!r} in its name. Names look like {names[len(names) // 2]}.")
    return chosen


def freeze(model: UniPerceiver, frozen: Sequence[str] = (), only: Sequence[str] = ()) -> None:
    """Stop the gradients of what `frozen` selects and, if `only` is given, of all that it does not."""
    off = set().union(*(select(model, pattern, "MODEL.FREEZE") for pattern in frozen))
    on = set().union(*(select(model, pattern, "MODEL.TRAIN_ONLY") for pattern in only))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in off and (not only or name in on))


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def parameter_groups(
    model: UniPerceiver, weight_decay: float, layer_decay: float, factors: Mapping[str, float]
) -> list[dict[str, Any]]:
    """Optimizer groups, each with the `scale` of its learning rate."""
    selected = [(select(model, pattern, "SOLVER.LR_FACTORS"), factor) for pattern, factor in factors.items()]
    depth = model.config.depth
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in trainable(model).items():
        layer = re.search(r"\.(?:blocks|gates)\.(\d+)\.", name)
        height = int(layer[1]) + 1 if layer else 0 if ".embeddings." in name else depth + 1
        scale = layer_decay ** (depth + 1 - height)
        for names, factor in selected:
            scale *= factor if name in names else 1
        decays = parameter.dim() > 1 and name.endswith(".weight") and "prompt" not in name
        groups.setdefault((scale, weight_decay * decays), []).append(parameter)
    return [{"params": members, "scale": scale, "weight_decay": decay} for (scale, decay), members in groups.items()]
