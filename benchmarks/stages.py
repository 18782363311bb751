"""Teaches SmolVLM four tasks in turn, and scores each after every stage.

Experts are compared with one PEFT LoRA of the same total size that all tasks share, and with a LoRA for each task
alone. All see the same batches at the same rates. Finished rows are kept in the output folder.
"""

import argparse
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model

from uniperceiver import UniPerceiver
from uniperceiver.config import load_config, train
from uniperceiver.config.load import Config, with_keys
from uniperceiver.data import Record
from uniperceiver.data.read import read_records
from uniperceiver.data.records import Need, Source
from uniperceiver.data.sampling import plans
from uniperceiver.data.splits import evenly_spaced, share_of
from uniperceiver.inference.evaluator import evaluate
from uniperceiver.run.build_solver import build_solver_config
from uniperceiver.run.train import build
from uniperceiver.store import DiskStore
from uniperceiver.tasks.base import Cache, TaskData
from uniperceiver.tasks.frozen import Frozen
from uniperceiver.training.image_cache import cache_images
from uniperceiver.training.loader import load_steps
from uniperceiver.training.solver import SolverConfig

START, STEPS, RANK = "HuggingFaceTB/SmolVLM-256M-Instruct", 24, 8
"""A stage of the recipes has two experts of rank 4."""
RECIPES = {
    "captions": ("caption", "CIDEr", 4),
    "answers": ("vqa", "accuracy", 8),
    "classes": ("classification", "top1", 4),
    "search": ("retrieval", "t2i_R@1", 8),
}
"""Each one's task, metric and batch size."""

Row = tuple[str, dict[str, float]]


class Stage(NamedTuple):
    recipe: str
    config: Config
    data: TaskData
    cache: Cache
    solver: SolverConfig


def subsets(root: Path) -> dict[str, tuple[Sequence[Record], Sequence[Record]]]:
    """What each recipe trains on, and what it is scored on."""

    def read(need: Need, path: str, media: str | None = None, split: str | None = None) -> list[Record]:
        return read_records(Source(root / path, root / media if media else None, split), need)

    photos, held = (read("captions", "flickr8k/dataset_flickr8k.json", "flickr8k/images", s) for s in ("train", "val"))
    asked, unasked = (read("question", f"daquar/{split}.json", "daquar/images") for split in ("train", "test"))
    labelled, unseen = (read("label", "imagenette", split=split) for split in ("train", "val"))
    flickr = share_of(photos, 1 / 60), evenly_spaced(held, 50)
    return {
        "captions": flickr,
        "answers": (share_of(asked, 0.03), share_of(unasked, 0.02)),
        "classes": (share_of(labelled, 0.02), share_of(unseen, 0.1)),
        "search": flickr,
    }


def prepare(recipe: str, learned: Sequence[Record], scored: Sequence[Record], out: Path) -> Stage:
    (task, _, size), file = RECIPES[recipe], out / f"{recipe}.jsonl"
    rows = [
        {"file": str(each.file), "captions": each.captions, "label": each.label, "split": split}
        | {"question": each.question, "answers": each.answers}
        for split, records in (("train", learned), ("val", scored))
        for each in records
    ]
    lines = (json.dumps({column: value for column, value in row.items() if value}) for row in rows)
    file.write_text("\n".join(lines), encoding="utf-8")
    keys = f"TASKS.{task}.BATCH_SIZE {size} SOLVER.MAX_ITER {STEPS} SOLVER.PATIENCE 0 SOLVER.EVAL_PERIOD 0"
    keys += f" SOLVER.WARMUP_ITERS {STEPS // 10} SOLVER.BEST_BY score SOLVER.PRECISION fp32"
    keys += " SOLVER.BASE_LR 1e-3 MOE.RANK 4"
    keys += f" EVAL.BEFORE false MOE.LAYERS all MODEL.DEVICE cpu MODEL.WEIGHTS {START}"
    config = load_config(f"adapt/{recipe}", [*keys.split(), "DATA", str(file), "OUTPUT_DIR", str(out / recipe)])
    sharded, _, (data,) = build(config)
    frozen = Frozen(sharded.model, DiskStore(), ["tower"])
    cache = Cache(frozen, cache_images(frozen, [data]))
    data = replace(data, task=data.task.for_evaluation(None, cache))
    return Stage(recipe, config, data, cache, build_solver_config(config, sharded.model.config, [data]))


def scores(model: UniPerceiver, stages: Sequence[Stage]) -> dict[str, float]:
    return {s.recipe: evaluate(model, s.data.task, s.data.test).metrics[RECIPES[s.recipe][1]] for s in stages}


def untrained(stages: Sequence[Stage]) -> Iterator[Row]:
    yield "untrained", scores(UniPerceiver.from_pretrained(START), stages)


def experts(stages: Sequence[Stage]) -> Iterator[Row]:
    start = START
    for at, stage in enumerate(stages):
        newest = train(with_keys(stage.config, {"MODEL.WEIGHTS": start}), resume=True)[stage.data.name]
        start = stage.config.OUTPUT_DIR
        earlier = scores(UniPerceiver.from_pretrained(start), stages[:at])
        yield f"experts, after {stage.recipe}", earlier | {stage.recipe: newest[RECIPES[stage.recipe][1]]}


def shared(stages: Sequence[Stage]) -> Iterator[Row]:
    model = with_lora(RANK * len(stages))
    for at, stage in enumerate(stages):
        yield f"one LoRA, after {stage.recipe}", scores(teach(model, stage), stages[: at + 1])


def alone(stages: Sequence[Stage]) -> Iterator[Row]:
    yield "a LoRA for each task", {s.recipe: scores(teach(with_lora(RANK), s), [s])[s.recipe] for s in stages}


def with_lora(rank: int) -> UniPerceiver:
    """On the projections that have experts. The last layer's queries are computed apart, which PEFT cannot follow."""
    model = UniPerceiver.from_pretrained(START)
    targets, last = r".*\.towers\.text\.(qkv|out|mlp\.up|mlp\.down)", rf".*\.{model.config.depth - 1}\..*qkv"
    torch.manual_seed(0)
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, exclude_modules=last), model)
    return model


def teach(model: UniPerceiver, stage: Stage) -> UniPerceiver:
    data, solver, seed = stage.data, stage.solver, stage.config.SEED
    learning = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(learning, betas=solver.betas, eps=solver.eps, weight_decay=solver.weight_decay)
    for loaded in load_steps([data], plans([data.pool], 1, seed, 0, STEPS), seed, 0, cache=stage.cache.images):
        batch, optimizer.param_groups[0]["lr"] = loaded.batches[data.name], solver.learning_rate(loaded.plan.step)
        data.task.loss(model, model(batch.inputs, batch.targets), batch).backward()
        torch.nn.utils.clip_grad_norm_(learning, solver.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path, help="holds flickr8k/, daquar/ and imagenette/")
    parser.add_argument("--out", type=Path, default=Path("runs/stages"))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    out = options.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("UNIPERCEIVER_CACHE", str(out / "cache"))
    stages = [prepare(recipe, *parts, out) for recipe, parts in subsets(options.data_root.absolute()).items()]
    print("| Model |", " | ".join(RECIPES), "|\n" + "|---" * (1 + len(RECIPES)) + "|")
    for method in (untrained, experts, shared, alone):
        file = out / f"{method.__name__}.json"
        if not file.exists():
            file.write_text(json.dumps(dict(method(stages))), encoding="utf-8")
        for name, row in json.loads(file.read_text(encoding="utf-8")).items():
            print(f"| {name} |", " | ".join(f"{row[r]:.1f}" if r in row else "" for r in RECIPES), "|", flush=True)


if __name__ == "__main__":
    main()
