"""Measured interference as JSON, as heat maps and as a few lines of text."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.files import read_versioned_json, write_json
from uniperceiver.loading.model_card import short_path
from uniperceiver.report.charts import cell, heat_map
from uniperceiver.report.interference import Estimate, Interference
from uniperceiver.report.page import Markup, check_page_name, note, row, table, tag, write_page

FORMAT_VERSION = 1
HEADING = ("Layer", "Median", "Opposed pairs", "Lowest clear value")


def as_json(result: Interference) -> dict[str, Any]:
    def plain(matrix: Tensor) -> list[list[float | None]]:
        return [[value if math.isfinite(value) else None for value in line] for line in matrix.tolist()]

    layers = [
        {"layer": layer, "interference": plain(each.values), "standard_error": plain(each.errors)}
        for layer, each in result.layers.items()
    ]
    return {"format_version": FORMAT_VERSION, "tasks": list(result.tasks), "batches": result.batches, "layers": layers}


def summary(result: Interference) -> list[tuple[str, str, str, str]]:
    """A row under `HEADING` for each layer, over the ordered pairs of different tasks."""
    rows, tasks = [], result.tasks
    for layer, each in result.layers.items():
        if not (pairs := _pairs(each)):
            rows.append((str(layer), "", "", "fewer than two tasks have a gradient here"))
            continue
        clear = sorted((float(each.values[i, j]), i, j) for i, j in pairs if _is_clear(each, i, j))
        lowest = next((f"{value:.2f}, of {tasks[j]} on {tasks[i]}" for value, i, j in clear), "none")
        # One ratio with a denominator near 0 would carry a mean away.
        middle, opposed = median(float(each.values[pair]) for pair in pairs), sum(value < 0 for value, _, _ in clear)
        rows.append((str(layer), f"{middle:z.2f}", f"{opposed} of {len(pairs)}", lowest))
    return rows


def cautions(result: Interference, *, trained: bool) -> list[str]:
    """Reasons not to rely on this result."""
    clear = [_is_clear(each, *pair) for each in result.layers.values() for pair in _pairs(each)]
    initial = "These are the initial weights. Trained ones conflict in other ways: name a run, or set MODEL.WEIGHTS."
    noisy = (
        f"Only {sum(clear)} of {len(clear)} values stand out from their noise. Raise --batches or BATCH_SIZE, or try "
        "a shorter run: the gradients of a converged model are mostly noise."
    )
    return [initial] * (not trained) + [noisy] * (4 * sum(clear) < len(clear))


def check_names(path: Path) -> None:
    """The JSON beside the page may replace an earlier result, but not, say, a run's eval.json."""
    check_page_name(path)
    beside = path.with_suffix(".json")
    with suppress(InputError):
        if not beside.exists() or {"tasks", "batches", "layers"} <= read_versioned_json(beside, FORMAT_VERSION).keys():
            return
    raise InputError(f"The JSON would replace {beside}, which holds something else. Give --out another name.")


def write_interference(path: Path, result: Interference, source: str, notes: Sequence[str] = ()) -> None:
    """The page at `path`, and the JSON beside it. `source` says which weights were measured."""
    write_json(path.with_suffix(".json"), as_json(result))
    maps = (heat_map(f"Layer {at}", result.tasks, _rows(each, result.tasks)) for at, each in result.layers.items())
    meaning = (
        "A cell says what a step for its column's task does for its row's task, as a share of what a step for the "
        "row's own task would do. At 1, blue, it helps as much; at 0 it does nothing; below 0, red, it undoes "
        "learning. Experts have most to offer in the layers with the lowest values."
    )
    doubt = (
        "A value in brackets is not clear: it lies within two standard errors of 0, and is left uncoloured. "
        "Only clear values count as opposed. Grey: one of the tasks has no gradient in this layer."
    )
    body = [tag("p", f"{result.batches} batches of each task, on {short_path(source)}."), *map(note, notes)]
    body += [tag("p", meaning), tag("p", doubt), table(summary(result), HEADING), tag("h2", "By layer"), row(maps)]
    write_page(path, "Task interference", body)


def _pairs(each: Estimate) -> list[tuple[int, int]]:
    return [(i, j) for i, j in each.values.isfinite().nonzero().tolist() if i != j]


def _is_clear(each: Estimate, i: int, j: int) -> bool:
    return bool(each.values[i, j].abs() >= 2 * each.errors[i, j])


def _rows(each: Estimate, tasks: tuple[str, ...]) -> list[tuple[str, list[Markup]]]:
    def shown(i: int, j: int) -> Markup:
        value, error = float(each.values[i, j]), float(each.errors[i, j])
        if not math.isfinite(value):
            return cell(None, "No gradient")
        text, hint = f"{value:z.2f}", f"{tasks[j]} on {tasks[i]}: {value:.3f} ± {error:.3f}"
        return cell(value, hint, text) if _is_clear(each, i, j) else cell(0.0, hint, f"({text})")

    return [(task, [shown(i, j) for j in range(len(tasks))]) for i, task in enumerate(tasks)]
