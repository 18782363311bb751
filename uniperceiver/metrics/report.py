"""Scores as text."""

from collections.abc import Mapping


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(
        f"{name} {value}" if isinstance(value, int) else f"{name} {value:.1f}" for name, value in metrics.items()
    )


def format_scores(scores: Mapping[str, Mapping[str, float]]) -> str:
    """A line for each task."""
    width = max(map(len, scores), default=0)
    return "\n".join(f"  {task:<{width}}  {format_metrics(metrics)}" for task, metrics in scores.items())
