"""Picking parameters by name: to freeze them, and to give them their learning rate and weight decay."""

import math
import re
from collections.abc import Mapping, Sequence

from uniperceiver.errors import InputError
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.tasks import TaskData


def select(model: UniPerceiver, pattern: str, key: str) -> set[str]:
    """The names that contain `pattern`, in which a number is whole: `blocks.1` is not in `blocks.10`.

    `image` and `text` mean that modality's tower, short of its projection or connector.
    """
    names = list(model.roles)
    if pattern in ("image", "text"):
        if model.config.tower_name(pattern) == "shared":
            raise InputError(
                f"{key}: {pattern} has no tower of its own in this model. Start it from one with MODEL.INIT, or name "
                f"parts of the shared weights, such as embeddings.{pattern}."
            )
        own = {name: role for name, role in model.roles.items() if role.tower == pattern}
        return {name for name, role in own.items() if role.part != "projection" and role.place != "connector"}
    whole_numbers = r"(?<!\d)" * pattern[:1].isdigit() + re.escape(pattern) + r"(?!\d)" * pattern[-1:].isdigit()
    chosen = {name for name in names if re.search(whole_numbers, name)}
    if not chosen:
        raise InputError(f"{key}: no parameter has {pattern!r} in its name. Names look like {names[len(names) // 2]}.")
    return chosen


def freeze(model: UniPerceiver, frozen: Sequence[str] = (), only: Sequence[str] = ()) -> None:
    """Stop the gradients of what `frozen` selects and, if `only` is given, of all that it does not."""
    off = set().union(*(select(model, pattern, "MODEL.FREEZE") for pattern in frozen))
    on = set().union(*(select(model, pattern, "MODEL.TRAIN_ONLY") for pattern in only))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in off and (not only or name in on))


def check_trainable(model: UniPerceiver, tasks: Sequence[TaskData]) -> None:
    if not any(data.train for data in tasks):
        raise InputError("Every task has WEIGHT 0, so there is nothing to train. --eval-only scores them.")
    if not any(each.requires_grad for each in model.parameters()):
        raise InputError("Every parameter is frozen, so there is nothing to train. Check MODEL.FREEZE.")


def parameter_groups(
    model: UniPerceiver, weight_decay: float, layer_decay: float, factors: Mapping[str, float]
) -> dict[str, tuple[float, float]]:
    """For each parameter, the scale of its learning rate, and its weight decay."""
    selected = [(select(model, pattern, "SOLVER.LR_FACTORS"), factor) for pattern, factor in factors.items()]
    settings, top = {}, model.config.depth + 1
    for name, role in model.roles.items():
        height = role.layer + 1 if role.layer is not None else 0 if role.place == "embeddings" else top
        scale = layer_decay ** (top - height) * math.prod(factor for names, factor in selected if name in names)
        is_prompt = role.place == "scoring"  # Its matrices are the FC prompt and the classifiers.
        settings[name] = scale, weight_decay * (role.is_matrix and not is_prompt)
    return settings
