"""Telling a task that has learned nothing from its scores."""

import math
from collections.abc import Iterator, Mapping

_FEWEST = 30
"""With fewer samples, a model that has learned may well score like one that has not."""


def chance_warnings(scores: Mapping[str, Mapping[str, float]]) -> Iterator[str]:
    """A sentence for each classification or retrieval task that is not two standard errors above chance."""
    for task, metrics in scores.items():
        count, classes = metrics.get("n", 0), sum(name.startswith("recall/") for name in metrics)
        if count < _FEWEST:
            continue
        # Unlike top-1, balanced accuracy is not flattered by always naming the commonest class.
        levels = {"balanced_accuracy": 1 / classes if classes > 1 else None, "t2i_R@5": 5 / count}
        for metric, chance in levels.items():
            if chance and metrics.get(metric, math.inf) / 100 <= chance + 2 * math.sqrt(chance * (1 - chance) / count):
                yield (
                    f"The task {task} is no better than chance: {metric} is {metrics[metric]:.1f}, and guessing gives "
                    f"{100 * chance:.1f}. Check its data, or try a lower SOLVER.BASE_LR, more steps or a higher "
                    "LOSS_WEIGHT."
                )
