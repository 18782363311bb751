"""What several commands load."""

import argparse
import os
import runpy
from collections.abc import Mapping
from inspect import isclass
from pathlib import Path

import torch

from uniperceiver.errors import InputError
from uniperceiver.inference.predictor import Predictor
from uniperceiver.tasks import TASK_TYPES, Task


def load_predictor(options: argparse.Namespace) -> Predictor:
    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():  # Under torchrun, each rank has a GPU of its own.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    cache = getattr(options, "cache", False)
    return Predictor.from_pretrained(
        options.model, device=options.device, dtype=options.dtype, batch_size=options.batch_size, cache=cache
    )


def load_task_types(plugins: list[Path]) -> Mapping[str, type[Task]]:
    """Plug-ins are named on the command line and never in a config, which therefore cannot run code."""
    types = dict(TASK_TYPES)
    for path in plugins:
        added = runpy.run_path(str(path)).get("TASK_TYPES")
        if not isinstance(added, Mapping) or not all(isclass(x) and issubclass(x, Task) for x in added.values()):
            raise InputError(f"{path} must define TASK_TYPES, a dict from a name to a subclass of Task.")
        types.update(added)
    return types
