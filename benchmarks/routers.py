"""Dense against the five routers: trains `configs/routers.yaml` for each router and seed, and prints the table.

Finished runs are kept, and stopped ones resumed. Times are taken afterwards, in one process and in turn.
"""

import argparse
import json
import logging
from collections.abc import Callable
from functools import cache
from itertools import cycle
from pathlib import Path
from statistics import mean, stdev

import torch
from timing import hardware, medians

from uniperceiver.config import load_config, train
from uniperceiver.data.sampling import Pool, plans
from uniperceiver.inference.evaluator import evaluate
from uniperceiver.run.build import build
from uniperceiver.run.build_solver import build_solver_config
from uniperceiver.tasks.visuals import VisualLoader
from uniperceiver.training.loader import load_steps
from uniperceiver.training.saving import ModelSaver
from uniperceiver.training.trainer import Trainer

ROUTERS = ("none", "attribute", "modality", "task", "token", "context")
SCORES = (("imagenette", "top1"), ("caption", "CIDEr"), ("wikitext2", "perplexity"))
STEPS, SAMPLES = 20, 64


def workloads(run: Path, data_root: str) -> tuple[int, Callable[[], object], Callable[[], object]]:
    """A trained run's parameters, a further training step, and its tasks' evaluation, all on loaded data."""
    overrides = ["DATA_ROOT", data_root, "SOLVER.BASE_LR", "1e-6", "MODEL.WEIGHTS", str(run), "MODEL.DEVICE", "cpu"]
    config = load_config(run / "config.yaml", overrides)
    sharded, processor, tasks = build(config)
    trainer = Trainer(
        sharded, tasks, build_solver_config(config, sharded.model.config, tasks), run, ModelSaver(sharded, processor)
    )
    sharded.model.train()
    pools = [Pool(entry.name, len(entry.train), entry.batch_size, entry.weight) for entry in tasks]
    steps, model = cycle(list(load_steps(tasks, plans(pools, 0, 0, 0, STEPS), 0, 0))), build(config)[0].model
    for entry in tasks:
        _keep_views(entry.task.visuals)
    held_out = [(entry.task, list(entry.test[:SAMPLES])) for entry in tasks]
    return (
        sum(each.numel() for each in model.parameters()),
        lambda: trainer.take_step(next(steps)),
        lambda: [evaluate(model, task, records) for task, records in held_out],
    )


def _keep_views(loader: VisualLoader) -> None:
    loader.views = cache(loader.views)  # type: ignore[method-assign, assignment]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", help="holds imagenette/, flickr8k/ and wikitext2/")
    parser.add_argument("--out", type=Path, default=Path("runs/routers"))
    parser.add_argument("--seeds", type=int, default=3, help="at least 2")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    runs = {router: [options.out / f"{router}_{seed}" for seed in range(options.seeds)] for router in ROUTERS}
    for router, folders in runs.items():
        for seed, folder in enumerate(folders):
            if not (folder / "eval.json").exists():
                keys = {"DATA_ROOT": options.data_root, "OUTPUT_DIR": folder, "MOE.ROUTER": router, "SEED": seed}
                train(load_config("routers", [str(each) for pair in keys.items() for each in pair]), resume=True)
    found = {router: workloads(folders[0], options.data_root) for router, folders in runs.items()}
    cpu = torch.device("cpu")
    training = medians({router: each[1] for router, each in found.items()}, STEPS, cpu)
    inference = medians({router: each[2] for router, each in found.items()}, 5, cpu)
    print("| Router | Parameters | Top-1 | CIDEr | Perplexity | Training time | Inference time |\n" + "|---" * 7 + "|")
    for router, folders in runs.items():
        results = [json.loads((folder / "eval.json").read_text(encoding="utf-8")) for folder in folders]
        values = [[each[task][metric] for each in results] for task, metric in SCORES]
        cells = [router, f"{found[router][0] / 1e6:.1f}M", *(f"{mean(v):.1f} ± {stdev(v):.1f}" for v in values)]
        print("|", " | ".join([*cells, *(f"{each[router] / each['none']:.2f}" for each in (training, inference))]), "|")
    print(f"Dense: {training['none']:.3f} s a step, {inference['none']:.2f} s to evaluate. {hardware(cpu)}")


if __name__ == "__main__":
    main()
