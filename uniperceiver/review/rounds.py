"""Training on the labels so far, in another process."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uniperceiver.files import read_json
from uniperceiver.review.job import Job, Kind
from uniperceiver.tasks import TASK_TYPES

RECIPES: dict[Kind, str] = {
    "fields": "adapt/fields",
    "classification": "adapt/classes",
    "caption": "adapt/captions",
    "vqa": "adapt/answers",
}


@dataclass(frozen=True)
class Round:
    """A run that has finished."""

    name: str
    """Of its folder."""
    start: str
    """The model that it started from."""
    task: str
    labels: int
    metric: str
    held_out: int
    before: float | None
    after: float | None

    @property
    def verdict(self) -> str:
        is_better = self.before is None or self.after is None or self.after > self.before
        return "" if is_better else "It scores no better than the starting model. Label more, and train again."


class Training:
    """A run of the job's recipe, which starts at once. Its log lies beside its `folder`."""

    def __init__(self, job: Job, start: str, folder: Path, labels: int, keys: Sequence[str]) -> None:
        self.job, self.start, self.folder, self.labels = job, start, folder, labels
        self.log = folder.with_suffix(".log")
        command = [sys.executable, "-m", "uniperceiver", "train", "--config-file", RECIPES[job.kind]]
        command += ["MODEL.WEIGHTS", start, "OUTPUT_DIR", str(folder), "EVAL.BEFORE", "true", *keys]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | {"PYTHONUTF8": "1"}
            )

    def progress(self) -> dict[str, Any]:
        """The last thing that it said, and the share of its steps that it has taken."""
        text = self.log.read_text(encoding="utf-8", errors="replace")
        steps, lines = re.findall(r"^step (\d+)/(\d+)", text, re.M), re.findall(r"^\S.*", text, re.M)
        return {"line": lines[-1] if lines else "Starting.", "share": steps and int(steps[-1][0]) / int(steps[-1][1])}

    def result(self) -> Round:
        """Once the process has succeeded."""
        ((task, after),) = read_json(self.folder / "eval.json").items()
        first, metric = self.folder / "before" / "eval.json", TASK_TYPES[self.job.kind].main_metric
        before = read_json(first)[task].get(metric) if first.exists() else None
        return Round(self.folder.name, self.start, task, self.labels, metric, after["n"], before, after.get(metric))

    def discard(self) -> None:
        """No round is resumed, so there is no checkpoint to wait for."""
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
