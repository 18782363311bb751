"""Scoring the model while it trains, and knowing which step was best."""

import logging
import math
import random
from collections.abc import Sequence
from statistics import fmean

import torch

from uniperceiver.inference.evaluator import Evaluator, Scores
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.metrics.report import format_scores, headline
from uniperceiver.model import evaluating
from uniperceiver.seeding import seeded
from uniperceiver.tasks import Evaluation, Task, TaskData, concatenate
from uniperceiver.training.precision import autocast
from uniperceiver.training.solver import BestBy, SolverConfig
from uniperceiver.training.tally import Progress

logger = logging.getLogger(__name__)


def validate(evaluator: Evaluator, tasks: Sequence[TaskData], step: int, dtype: torch.dtype, by: BestBy) -> Scores:
    scores, sharded = {}, evaluator.sharded
    for data in (data for data in tasks if data.val):
        scores[data.name] = dict(score_validation(evaluator, data, step, dtype).metrics)
        if by == "loss" and data.train:
            task = data.task.for_evaluation(None, evaluator.cache)
            with evaluating(sharded.model), autocast(sharded.mesh.device, dtype), seeded(data.name):
                scores[data.name]["loss"] = sharded.call(_mean_loss, sharded.model, task, data)
    if scores:
        logger.info("Validation at step %d\n%s", step, format_scores(scores))
    return scores


def score_validation(evaluator: Evaluator, data: TaskData, step: int, dtype: torch.dtype) -> Evaluation:
    """A score that may turn out to be the final one is taken in that one's precision."""
    with autocast(evaluator.sharded.mesh.device, torch.float32 if data.val == data.test else dtype):
        return evaluator.score(data, "val", step)


def _mean_loss(model: UniPerceiver, task: Task, data: TaskData) -> float:
    """The training loss on the validation records, with the same random choices each time. Every rank takes all."""
    records, total, predictions = list(task.samples(data.val)), 0.0, 0
    random.shuffle(records)  # Neighbours are often alike, and the loss may compare the rows of a batch.
    for start in range(0, len(records), data.batch_size):
        some = records[start : start + data.batch_size]
        views = [view for each in some if (view := task.visuals.for_training(each, (each.origin,))) is not None]
        batch = task.cache.apply(task.batch(some, concatenate(views) if views else None)).to(model.device)
        total += task.loss(model, model(batch.inputs, batch.targets), batch).item() * batch.predictions
        predictions += batch.predictions
    return total / max(predictions, 1)


def record_validation(
    progress: Progress, tasks: Sequence[TaskData], step: int, scores: Scores, config: SolverConfig
) -> bool:
    """Returns whether it is the best so far, by the mean of the trained tasks' main metrics or of their losses.

    Of equal ones, a run that stops early keeps the first, and any other the last. With `last`, only the
    starting model can win against a later step, and must lead by a whole record, since less is mostly chance.
    """
    own = [(scores[data.name], data.task.main_metric) for data in tasks if data.train and data.val]
    if not own:
        return False
    score = fmean(-metrics["loss"] if config.best_by == "loss" else metrics[main] for metrics, main in own)
    best = -math.inf if progress.best_score is None else progress.best_score
    progress.last_scores = {name: headline(metrics) for name, metrics in scores.items()}
    progress.validations_without_gain = 0 if score > best else progress.validations_without_gain + 1
    if is_best := score > best or (score == best and not config.patience):
        progress.best_step, progress.best_scores = step, progress.last_scores
        if config.best_by != "last":
            progress.best_score = score
        elif step == 0:
            progress.best_score = score - 100 / min(len(data.val) for data in tasks if data.train and data.val)
    return is_best
