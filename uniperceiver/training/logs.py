"""`metrics.jsonl`, its copy for TensorBoard, and what they record of the gates of merged experts."""

import json
import logging
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from uniperceiver.files import atomic_file, strict_json, writing_to
from uniperceiver.model.separation import collapse_warning, route_weights, separations
from uniperceiver.parallel import ShardedModel
from uniperceiver.segments import Route
from uniperceiver.tasks import Task

logger = logging.getLogger(__name__)


class MetricsLog:
    """Continues a run's log after step `done`. Lines for later steps, which will be taken again, are dropped."""

    def __init__(self, folder: Path, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.folder, path = folder, folder / "metrics.jsonl"
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        with atomic_file(path) as temporary:
            temporary.write_bytes(b"".join(line for line in lines if _step_of(line) <= done))
        self.file = path.open("a", encoding="utf-8")
        self.board = SummaryWriter(folder / "tensorboard", purge_step=done + 1)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        with writing_to(self.folder):
            self.file.write(strict_json({"step": step, **values}) + "\n")
            self.file.flush()
            for name, value in values.items():
                self.board.add_scalar(name, value, step)

    def sync(self) -> None:
        """Before a checkpoint, so that its steps are on the disk no later than it is."""
        with writing_to(self.folder):
            os.fsync(self.file.fileno())
            self.board.flush()

    def close(self) -> None:
        with writing_to(self.folder):
            self.file.close()
            self.board.close()


def _step_of(line: bytes) -> float:
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):  # Cut off by a kill.
        return math.inf


class GateLog:
    """Follows the routes of `tasks`, except for a user's own task that does not define them."""

    def __init__(self, sharded: ShardedModel, tasks: Iterable[Task]) -> None:
        self.sharded, self.experts, self.has_warned = sharded, sharded.model.config.experts, False
        self.names: dict[Route, str] = {}
        for task in (task for task in tasks if len(sharded.model.encoder.gates) and task.has_routes):
            for route in task.routes():
                side = "target" if route.attributes.is_target else route.modality
                self.names.setdefault(route, f"{task.card.name}/{side}")

    def values(self, *, warn: bool) -> dict[str, float]:
        """Each route's weights on the experts that it takes, and each gate's separation. All ranks call it together."""
        if not self.names:
            return {}
        weights = self.sharded.call(route_weights, self.sharded.model, self.names)
        if warn and not self.has_warned and (warning := collapse_warning(self.experts, weights)):
            logger.warning("%s", warning)
            self.has_warned = True
        values = {f"separation/{layer}/{gate}": x for (gate, layer), x in separations(self.experts, weights).items()}
        for route, gates in weights.items():
            for (gate, layer), mix in gates.items():
                values |= {f"gate/{self.names[route]}/{layer}/{gate}/{at}": x for at, x in enumerate(mix) if x}
        return {name: round(value, 4) for name, value in values.items()}
