"""Picking parameters by name: to freeze them, and to give them their learning rate and weight decay."""

import re
from collections.abc import Iterable, Mapping, Sequence

from uniperceiver.errors import InputError
from uniperceiver.model import ModelConfig, UniPerceiver
from uniperceiver.tasks.task_data import TaskData


def select(config: ModelConfig, among: Iterable[str], pattern: str, key: str) -> set[str]:
    """The names that contain `pattern`, in which a number is whole: `blocks.1` is not in `blocks.10`.

    `image` and `text` mean that modality's tower, short of its projection.
    """
    names = list(among)
    if pattern in ("image", "text"):
        if config.tower_name(pattern) == "shared":
            raise InputError(
                f"{key}: {pattern} has no tower of its own in this model. Start it from one with MODEL.INIT, or name "
                f"parts of the shared weights, such as embeddings.{pattern}."
            )
        return {name for name in names if f".{pattern}." in name and ".projection." not in name}
    whole_numbers = r"(?<!\d)" * pattern[:1].isdigit() + re.escape(pattern) + r"(?!\d)" * pattern[-1:].isdigit()
    chosen = {name for name in names if re.search(whole_numbers, name)}
    if not chosen:
        raise InputError(f"{key}: no parameter has {pattern!r} in its name. Names look like {names[len(names) // 2]}.")
    return chosen


def freeze(model: UniPerceiver, frozen: Sequence[str] = (), only: Sequence[str] = ()) -> None:
    """Stop the gradients of what `frozen` selects and, if `only` is given, of all that it does not."""
    names = dict(model.named_parameters())
    off = set().union(*(select(model.config, names, pattern, "MODEL.FREEZE") for pattern in frozen))
    on = set().union(*(select(model.config, names, pattern, "MODEL.TRAIN_ONLY") for pattern in only))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in off and (not only or name in on))


def check_trainable(model: UniPerceiver, tasks: Sequence[TaskData]) -> None:
    if not any(data.train for data in tasks):
        raise InputError("Every task has WEIGHT 0, so there is nothing to train. --eval-only scores them.")
    if not any(each.requires_grad for each in model.parameters()):
        raise InputError("Every parameter is frozen, so there is nothing to train. Check MODEL.FREEZE.")


def parameter_groups(
    config: ModelConfig,
    shapes: Mapping[str, Sequence[int]],
    weight_decay: float,
    layer_decay: float,
    factors: Mapping[str, float],
) -> dict[str, tuple[float, float]]:
    """For each parameter, the scale of its learning rate, and its weight decay."""
    selected = [(select(config, shapes, pattern, "SOLVER.LR_FACTORS"), factor) for pattern, factor in factors.items()]
    settings = {}
    for name, shape in shapes.items():
        layer = re.search(r"\.(?:blocks|gates)\.(\d+)\.", name)
        height = int(layer[1]) + 1 if layer else 0 if ".embeddings." in name else config.depth + 1
        scale = layer_decay ** (config.depth + 1 - height)
        for names, factor in selected:
            scale *= factor if name in names else 1
        decays = len(shape) > 1 and name.endswith(".weight") and "prompt" not in name
        settings[name] = scale, weight_decay * decays
    return settings
