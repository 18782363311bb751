"""The names of a run's tasks. A task continues an earlier one only where that is asked for."""

import logging
import re
from itertools import count

from uniperceiver.config.load import Config, with_keys
from uniperceiver.errors import InputError
from uniperceiver.loading.adapters import is_stand_in
from uniperceiver.model import ModelConfig

logger = logging.getLogger(__name__)


def with_task_names(config: Config, start: ModelConfig | None, begun: Config | None) -> Config:
    """Apply `NAME`, and number the tasks whose default name, that of their type, is taken in the `start` model.

    A run that has `begun` keeps the names that it has.
    """
    trained = [name for name, keys in config.TASKS.items() if keys.WEIGHT > 0]
    defaults = [name for name in trained if name == config.TASKS[name].TYPE and name != config.NAME]
    kinds, names = {card.name: card.kind for card in start.tasks} if start else {}, {}
    if config.NAME is not None and config.NAME not in config.TASKS:
        if len(trained) != 1:
            raise InputError(f"NAME is for a config that trains one task, and this one trains {len(trained)}.")
        if not re.fullmatch(r"\w[\w -]{0,99}", config.NAME):
            raise InputError(f"NAME {config.NAME!r} may hold only letters, digits, spaces, _ and -.")
        names[trained[0]] = config.NAME
    elif begun is not None:
        for given in (given for given in begun.TASKS if given not in config.TASKS):
            kind = begun.TASKS[given].TYPE
            if kind in defaults and kind not in begun.TASKS and (given == begun.NAME or given.startswith(f"{kind}_")):
                names[kind] = given
    elif start is not None and (config.MOE.RANK or start.experts.stages):
        for name in (name for name in defaults if name in kinds and not is_stand_in(start.experts, name)):
            names[name] = next(f"{name}_{n}" for n in count(2) if f"{name}_{n}" not in {*kinds, *config.TASKS})
            logger.info(
                "The starting model keeps its task %s, and this one is called %s. NAME gives it another name, and "
                "NAME %s continues the earlier task.",
                *(name, names[name], name),
            )
    for old, new in names.items():
        if kinds.get(new, config.TASKS[old].TYPE) != config.TASKS[old].TYPE:
            raise InputError(f"The starting model's task {new} is of the type {kinds[new]}. Choose another NAME.")
    return with_keys(config, {"TASKS": Config({names.get(name, name): keys for name, keys in config.TASKS.items()})})
