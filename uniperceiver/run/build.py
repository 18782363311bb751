"""From a config to a model and its tasks."""

from collections.abc import Mapping

import torch

from uniperceiver import comm
from uniperceiver.config.load import Config
from uniperceiver.data.contents import Digests
from uniperceiver.inference.devices import pick_device
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.parallel import Mesh, ShardedModel
from uniperceiver.run.build_model import build_model, load_start, load_weights
from uniperceiver.run.build_solver import build_mesh
from uniperceiver.run.build_tasks import build_tasks
from uniperceiver.run.names import with_task_names
from uniperceiver.run.splits import inherited_digests, read_splits
from uniperceiver.tasks import TASK_TYPES, Task
from uniperceiver.tasks.base import TaskData


def build(
    config: Config,
    *,
    training: bool = True,
    task_types: Mapping[str, type[Task]] = TASK_TYPES,
    device: torch.device | None = None,
    earlier: Digests | None = None,
) -> tuple[ShardedModel, UniPerceiverProcessor, list[TaskData]]:
    """The model with its starting weights, and the tasks. With a `device`, the model is laid out as `PARALLEL` says."""
    start, group = load_start(config), None if device is None else comm.world()
    config = with_task_names(config, start.config if training else None, None)
    earlier = inherited_digests(config, start) if earlier is None else earlier
    splits = read_splits(config, task_types, training=training, earlier=earlier, group=group)
    architecture, processor, tasks = build_tasks(config, start, splits, task_types, training=training)
    model, weights = build_model(config, start, architecture, training=training)
    mesh = Mesh(device=pick_device(config.MODEL.DEVICE)) if device is None else build_mesh(config, architecture, device)
    return load_weights(config, model, weights, mesh, training=training), processor, tasks
