"""Scoring a model on records, and keeping what it predicted."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from uniperceiver.data.records import Record
from uniperceiver.errors import InputError
from uniperceiver.files import write_json
from uniperceiver.inference.contact_sheet import draw_captions
from uniperceiver.metrics.report import format_scores
from uniperceiver.model import UniPerceiver
from uniperceiver.model.encoder import evaluating
from uniperceiver.parallel import Placed
from uniperceiver.parallel.mesh import on_first
from uniperceiver.tasks import Caption, Evaluation, Task
from uniperceiver.tasks.task_data import Job

SHOWN = 12

logger = logging.getLogger(__name__)


def evaluate(model: UniPerceiver, task: Task, records: Sequence[Record]) -> Evaluation:
    with evaluating(model):
        return task.evaluate(model, records)


def evaluate_placed(placed: Placed, task: Task, records: Sequence[Record]) -> Evaluation:
    """All ranks call it, share out the batches, and get the same result."""
    task.group = placed.mesh.data
    with evaluating(placed.model):
        return placed.call(lambda: task.evaluate(placed.model, records))


def check_files(jobs: Sequence[Job]) -> None:
    """Fail before a long run, rather than after it, if a file that will be scored is not there."""
    for job in jobs:
        missing = [record for record in (*job.val, *job.test) if record.file is not None and not record.file.is_file()]
        if missing:
            raise InputError(
                f"{missing[0].origin}: {missing[0].file} does not exist ({len(missing)} held-out records of the task "
                f"{job.name} have no file). Fix or remove them, or set TASKS.{job.name}.MEDIA."
            )


def evaluate_jobs(placed: Placed, jobs: Sequence[Job], folder: Path) -> dict[str, dict[str, float]]:
    """Write `eval.json` and `predictions/` into `folder`, with a picture of some captions for each caption task."""
    scores = {}
    for job in (job for job in jobs if job.test):
        result = evaluate_placed(placed, job.task, job.test)
        scores[job.name] = result.metrics
        on_first(placed.mesh.world, partial(_keep_predictions, job, result, folder / "predictions"))
    on_first(placed.mesh.world, partial(write_json, folder / "eval.json", scores))
    logger.info("Scores, saved in %s\n%s", folder / "eval.json", format_scores(scores))
    return scores


def _keep_predictions(job: Job, result: Evaluation, folder: Path) -> None:
    if result.predictions:
        write_json(folder / f"{job.name}.json", result.predictions)
    if isinstance(job.task, Caption):
        shown = list(zip(job.test, (entry["caption"] for entry in result.predictions), strict=True))
        shown = shown[:: max(len(shown) // SHOWN, 1)][:SHOWN]
        draw_captions(shown, folder / f"{job.name}.png")
        lines = [f"  {record.file}\n    {caption}" for record, caption in shown[:3]]
        logger.info("Captions of held-out files (%s shows more)\n%s", folder / f"{job.name}.png", "\n".join(lines))


def report_changes(
    jobs: Sequence[Job], before: Mapping[str, Mapping[str, float]], after: Mapping[str, Mapping[str, float]]
) -> None:
    """Say how training moved the tasks that were scored before it."""
    for job in (job for job in jobs if job.name in before and job.name in after):
        metric = job.task.main_metric
        old, new = before[job.name][metric], after[job.name][metric]
        logger.info("%s, not trained: %s went from %.1f to %.1f (%+.1f).", job.name, metric, old, new, new - old)
