"""What the starting model, and the run that is in the folder, settle of a config: above all its tasks' names."""

import logging
import re
from itertools import count

from uniperceiver import comm
from uniperceiver.config.load import Config, output_folder, with_keys
from uniperceiver.errors import InputError
from uniperceiver.families.family import Pretrained
from uniperceiver.loading.adapters import is_stand_in
from uniperceiver.model import ModelConfig
from uniperceiver.parallel import on_first
from uniperceiver.run.build_model import load_start
from uniperceiver.run.folder import check_folder, config_as_begun

logger = logging.getLogger(__name__)


def begin(config: Config, group: comm.Group = None) -> tuple[Config, Pretrained]:
    """The settled config, and the starting model."""
    on_first(group, check_folder, config, output_folder(config))
    start, begun = load_start(config), on_first(group, config_as_begun, output_folder(config))
    config = with_task_names(config, start.config, begun)
    if begun is None:
        return config, start
    # Where the config leaves the kind of experts or a tower's rate open, a run that is resumed keeps what it has.
    kept = {f"MOE.{name}": begun.MOE[name] for name in ("BASE", "NOISE") if config.MOE[name] is None}
    factors = {side: factor for side, factor in begun.SOLVER.LR_FACTORS.items() if side in ("image", "text")}
    return with_keys(config, kept | {"SOLVER.LR_FACTORS": Config(factors | config.SOLVER.LR_FACTORS)}), start


def with_task_names(config: Config, start: ModelConfig | None, begun: Config | None) -> Config:
    """Apply `NAME`, and number the tasks whose default name, that of their type, is taken in the `start` model.

    A task continues an earlier one only where that is asked for. A run that has `begun` keeps the names that it has.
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
