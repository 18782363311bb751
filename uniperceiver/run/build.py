"""From a config to a model and its tasks."""

from collections.abc import Mapping, Set

import torch

from uniperceiver.config.load import Config
from uniperceiver.inference.devices import pick_device
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.parallel import Mesh, ShardedModel
from uniperceiver.run.build_model import build_model, load_start, load_weights
from uniperceiver.run.build_solver import build_mesh
from uniperceiver.run.build_tasks import build_tasks
from uniperceiver.run.splits import read_splits
from uniperceiver.tasks import TASK_TYPES, Task
from uniperceiver.tasks.task_data import TaskData


def build(
    config: Config,
    *,
    training: bool = True,
    task_types: Mapping[str, type[Task]] = TASK_TYPES,
    device: torch.device | None = None,
    held: Mapping[str, Set[int]] | None = None,
) -> tuple[ShardedModel, UniPerceiverProcessor, list[TaskData]]:
    """The model with its starting weights, and the tasks. With a `device`, the model is laid out as `PARALLEL` says."""
    splits = read_splits(config, task_types, training=training, held=held)
    start = load_start(config)
    architecture, processor, tasks = build_tasks(config, start, splits, task_types, training=training)
    model, weights = build_model(config, start, architecture, training=training)
    mesh = Mesh(device=pick_device(config.MODEL.DEVICE)) if device is None else build_mesh(config, architecture, device)
    return load_weights(config, model, weights, mesh, training=training), processor, tasks
