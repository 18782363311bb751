"""Scoring the model while it trains, and knowing which step was best."""

import logging
import math
from collections.abc import Sequence
from statistics import fmean

import torch

from uniperceiver.inference.evaluator import Evaluator, Scores
from uniperceiver.metrics.report import format_scores, headline
from uniperceiver.tasks.task_data import TaskData
from uniperceiver.training.precision import autocast
from uniperceiver.training.tally import Progress

logger = logging.getLogger(__name__)


def validate(evaluator: Evaluator, tasks: Sequence[TaskData], step: int, dtype: torch.dtype) -> Scores:
    scores = {}
    for data in (data for data in tasks if data.val):
        # A score that may turn out to be the final one is taken in that one's precision.
        with autocast(evaluator.sharded.mesh.device, torch.float32 if data.val == data.test else dtype):
            scores[data.name] = evaluator.score(data, "val", step).metrics
    if scores:
        logger.info("Validation at step %d\n%s", step, format_scores(scores))
    return scores


def record_validation(progress: Progress, tasks: Sequence[TaskData], step: int, scores: Scores) -> bool:
    """Returns whether it is the best so far, by the mean of the trained tasks' main metrics."""
    judged = [scores[data.name][data.task.main_metric] for data in tasks if data.train and data.val]
    if not judged:
        return False
    progress.last_scores = {name: headline(metrics) for name, metrics in scores.items()}
    if not fmean(judged) > (-math.inf if progress.best_score is None else progress.best_score):
        progress.validations_without_gain += 1
        return False
    progress.best_score, progress.best_step, progress.best_scores = fmean(judged), step, progress.last_scores
    progress.validations_without_gain = 0
    return True
