"""Scores as text."""

from collections.abc import Mapping
from typing import TypeVar

Value = TypeVar("Value")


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
