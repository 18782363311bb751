"""Dense models against experts: trains each row of a comparison for several seeds, and prints the table.

Finished runs are kept, and stopped ones resumed. Scores are the mean and its standard error.
"""

import argparse
import json
import logging
from collections.abc import Callable
from functools import cache
from itertools import cycle
from math import sqrt
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

import torch
from timing import hardware, medians

from uniperceiver.config import load_config, train
from uniperceiver.data.sampling import Pool, plans
from uniperceiver.inference.evaluator import evaluate
from uniperceiver.run.build_solver import build_solver_config
from uniperceiver.run.train import build
from uniperceiver.tasks.visuals import VisualLoader
from uniperceiver.training.loader import load_steps
from uniperceiver.training.trainer import Trainer

STEPS, SAMPLES = 20, 64
DENSE = "MOE.ROUTER none"
ALONE = "alone"
"""The row in which each task has a dense model to itself."""


class Comparison(NamedTuple):
    config: str
    seeds: int
    metrics: list[tuple[str, str]]
    """Each column's task and metric."""
    rows: dict[str, str]
    """Each row's overrides."""


OTHER_ROWS = {name: f"MOE.ROUTER {name}" for name in ("modality", "task", "token", "context")}
OTHER_ROWS["paper"] = "MOE.BASE false"
COMPARISONS = {
    "digits": Comparison(
        "routers_digits",
        5,
        [("caption", "BLEU-4"), ("retrieval", "t2i_R@1"), ("classification", "top1")],
        {"dense": f"{DENSE} SOLVER.BASE_LR 8e-3", "attribute": "", "top1": "MOE.TOP_K 1"},
    ),
    "real": Comparison(
        "routers",
        3,
        [("imagenette", "top1"), ("caption", "CIDEr"), ("wikitext2", "perplexity")],
        {
            "dense": f"{DENSE} SOLVER.BASE_LR 1.6e-2",
            "attribute": "",
            "wide": f"{DENSE} MODEL.WIDTH 60",  # As many parameters as the model with experts.
            ALONE: f"{DENSE} SOLVER.BASE_LR 1.6e-2",
        },
    ),
}


def scores(comparison: Comparison, overrides: list[str], folder: Path) -> dict[str, dict[str, float]]:
    if not (folder / "eval.json").exists():
        train(load_config(comparison.config, [*overrides, "OUTPUT_DIR", str(folder)]), resume=True)
    return json.loads((folder / "eval.json").read_text(encoding="utf-8"))


def measure(comparison: Comparison, row: str, overrides: list[str], folder: Path) -> list[float]:
    """One seed's value for each column."""
    if row != ALONE:
        return [scores(comparison, overrides, folder)[task][metric] for task, metric in comparison.metrics]
    values = []
    for task, metric in comparison.metrics:
        # The other tasks are all but never drawn. They stay, so that the tokenizer is the same.
        others = [f"TASKS.{other}.WEIGHT=1e-12" for other, _ in comparison.metrics if other != task]
        values.append(scores(comparison, [*overrides, *others, "SOLVER.TASKS_PER_STEP=1"], folder / task)[task][metric])
    return values


def workloads(run: Path, data_root: str) -> tuple[Callable[[], object], Callable[[], object]]:
    """A further training step of a trained run, and its tasks' evaluation, both on loaded data."""
    overrides = ["DATA_ROOT", data_root, "SOLVER.BASE_LR", "1e-6", "MODEL.WEIGHTS", str(run), "MODEL.DEVICE", "cpu"]
    config = load_config(run / "config.yaml", overrides)
    sharded, processor, tasks = build(config)
    trainer = Trainer(sharded, tasks, build_solver_config(config, sharded.model.config, tasks), run, processor)
    sharded.model.train()
    pools = [Pool(entry.name, len(entry.train), entry.batch_size, entry.weight) for entry in tasks]
    steps, model = cycle(list(load_steps(tasks, plans(pools, 0, 0, 0, STEPS), 0, 0))), build(config)[0].model
    for entry in tasks:
        _keep_views(entry.task.visuals)
    held_out = [(entry.task, list(entry.test[:SAMPLES])) for entry in tasks]
    return (
        lambda: trainer.take_step(next(steps)),
        lambda: [evaluate(model, task, records) for task, records in held_out],
    )


def _keep_views(loader: VisualLoader) -> None:
    loader.views = cache(loader.views)  # type: ignore[method-assign, assignment]


def print_times(runs: dict[str, Path], data_root: str) -> None:
    """Taken in one process and in turn."""
    found, cpu = {row: workloads(run, data_root) for row, run in runs.items()}, torch.device("cpu")
    training = medians({row: each[0] for row, each in found.items()}, STEPS, cpu)
    inference = medians({row: each[1] for row, each in found.items()}, 5, cpu)
    for row in runs:
        print(f"{row}: {training[row]:.3f} s a step, {inference[row]:.2f} s to evaluate {SAMPLES} samples of each task")
    print(hardware(cpu))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data_root", nargs="?", help="holds imagenette/, flickr8k/ and wikitext2/; by default use digits"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/routers"))
    parser.add_argument("--seeds", type=int, help="at least 2")
    parser.add_argument("--rows", nargs="+", help="by default all")
    parser.add_argument("--times", action="store_true", help="also time a step and an evaluation of each row")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    name, data_root = "real" if options.data_root else "digits", options.data_root or "."
    comparison, out = COMPARISONS[name], options.out / name
    known = comparison.rows | OTHER_ROWS
    if unknown := set(rows := options.rows or list(known)) - known.keys():
        parser.error(f"there is no row {min(unknown)}; choose from {', '.join(known)}")
    print("| Model |", " | ".join(metric for _, metric in comparison.metrics), "|\n" + "|---" * 4 + "|")
    for row in rows:
        results = [
            measure(
                comparison, row, [*known[row].split(), "DATA_ROOT", data_root, f"SEED={seed}"], out / f"{row}_{seed}"
            )
            for seed in range(options.seeds or comparison.seeds)
        ]
        cells = (f"{mean(each):.1f} ± {stdev(each) / sqrt(len(each)):.1f}" for each in zip(*results, strict=True))
        print(f"| {row} |", " | ".join(cells), "|", flush=True)
    if options.times:
        print_times({row: out / f"{row}_0" for row in rows if row != ALONE}, data_root)


if __name__ == "__main__":
    main()
