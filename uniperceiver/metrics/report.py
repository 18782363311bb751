"""Scores as text, and what they say of a task that has learned nothing."""

import math
from collections.abc import Iterator, Mapping
from typing import TypeVar

Value = TypeVar("Value")

_FEWEST = 30
"""With fewer samples, a model that has learned may well score like one that has not."""


def headline(metrics: Mapping[str, Value]) -> dict[str, Value]:
    """Without the recall of each class, of which there may be thousands."""
    return {name: value for name, value in metrics.items() if not name.startswith("recall/")}


def format_metrics(metrics: Mapping[str, float]) -> str:
    """One line. Of the classes, it names the three with the lowest recall."""
    main = headline(metrics)
    parts = [
        f"{name} {x:{'d' if isinstance(x, int) else '.3f' if name == 'loss' else '.1f'}}" for name, x in main.items()
    ]
    if worst := sorted((value, name.removeprefix("recall/")) for name, value in metrics.items() if name not in main):
        parts.append(f"(lowest recall: {', '.join(f'{name} {value:.1f}' for value, name in worst[:3])})")
    return "  ".join(parts)


def format_scores(scores: Mapping[str, Mapping[str, float]]) -> str:
    """A line for each task."""
    width = max(map(len, scores), default=0)
    return "\n".join(f"  {task:<{width}}  {format_metrics(metrics)}" for task, metrics in scores.items())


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
