"""`metrics.jsonl` and its copy for TensorBoard."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

from uniperceiver.files import atomic_file, strict_json, writing_to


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
