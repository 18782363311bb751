#!/usr/bin/env python3
"""What each layout stores and sends per rank, beside the estimate of `--dry-run`, on up to 4 CPU ranks over loopback.

A model whose weights are mostly experts takes steps of the demo's three tasks on random data. Traffic is what Linux
counts as written by the process during a step, so it includes gloo's own headers. All figures are rank 0's.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from PIL import Image
from yacs.config import CfgNode

from uniperceiver.config import load_config
from uniperceiver.data.sampling import Pool, plans
from uniperceiver.run.build_solver import build_solver_config
from uniperceiver.run.dry_run import dry_run
from uniperceiver.run.train import build
from uniperceiver.training.loader import load_steps
from uniperceiver.training.step import train_step
from uniperceiver.training.trainer import Trainer

MODEL = "MODEL.DEVICE cpu MODEL.WIDTH 128 MODEL.DEPTH 4 MODEL.MLP_RATIO 4 MOE.NUM_EXPERTS 8 MOE.LAYERS all"
MODEL += " MOE.BASE false"
TASKS = ("caption", "retrieval", "classification")
WORDS = ("red", "green", "blue", "white", "one", "two", "three", "four")
LAYOUTS = {
    1: [("", 32)],
    2: [("PARALLEL.EXPERT 2", 32), ("PARALLEL.EXPERT 2", 128)],
    4: [
        ("PARALLEL.EXPERT 4", 32),
        ("PARALLEL.EXPERT 4", 128),
        ("", 32),
        ("PARALLEL.SHARD 4", 32),
        ("PARALLEL.SHARD 4 PARALLEL.EXPERT 2", 32),
        ("PARALLEL.TENSOR [4,1]", 32),
        ("PARALLEL.TENSOR [2,2]", 32),
        ("PARALLEL.PIPELINE 4", 32),
    ],
}
"""For each number of ranks, layouts and batch sizes."""


def written() -> int:
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])


def measure(config: CfgNode) -> dict[str, int]:
    """On every rank."""
    sharded, processor, tasks = build(config, device=torch.device("cpu"))
    model = sharded.model
    trainer = Trainer(
        sharded, tasks, build_solver_config(config, model.config, tasks), Path(config.OUTPUT_DIR), processor
    )
    # A long run ends up with moments for every expert, not only for those that its first steps choose.
    for part in sharded.parts.values():
        part.value.grad = torch.zeros_like(part.value)
    train_step(sharded, trainer.solver, {}, {}, 1)
    model.train()
    pools = [Pool(entry.name, len(entry.train), entry.batch_size, entry.weight) for entry in tasks]
    for loaded in load_steps(tasks, plans(pools, 0, config.SEED, 0, 2), config.SEED, 0, sharded.mesh.data):
        dist.barrier()  # Only the second step counts: the first also sets a pipeline up.
        before = written()
        trainer.take_step(loaded)
        dist.barrier()
    states = trainer.solver.optimizer.state.values()
    return {
        "sent": written() - before,
        "weights": sum(part.value.nbytes for part in sharded.parts.values()),
        "experts": sum(part.value.nbytes for name, part in sharded.parts.items() if ".experts." in name),
        "optimizer": sum(value.nbytes for state in states for value in state.values()),
    }


def run_rank(rank: int, ranks: int, folder: str, routers: Sequence[str]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store{ranks}", timedelta(seconds=120), ranks, rank)
    for router in routers:
        for layout, rows in LAYOUTS[ranks]:
            tasks = [f"TASKS.{name}.BATCH_SIZE {rows} TASKS.{name}.DATA data.jsonl" for name in TASKS]
            tasks += [
                f"TASKS.classification.{part}_{key} null" for part in ("VAL", "TEST") for key in ("DATA", "SPLIT")
            ]
            overrides = " ".join([MODEL, f"MOE.ROUTER {router}", layout, *tasks]).split()
            config = load_config("demo", [*overrides, "OUTPUT_DIR", folder, "DATA_ROOT", folder])
            measured = measure(config)
            if rank == 0:
                case = {"router": router, "ranks": ranks, "layout": layout, "batch_size": rows}
                print(json.dumps(case | {"measured": measured, "estimated": estimated(config, ranks)}), flush=True)
    dist.barrier()
    dist.destroy_process_group()


def write_data(folder: Path) -> None:
    draw, lines = random.Random(0), []
    for index in range(40):
        Image.frombytes("RGB", (32, 32), draw.randbytes(3 * 32 * 32)).save(folder / f"{index}.png")
        caption, split = " ".join(draw.choices(WORDS, k=draw.randint(8, 16))), "train" if index < 32 else "test"
        lines.append({"file": f"{index}.png", "caption": caption, "label": WORDS[index % 8], "split": split})
    (folder / "data.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def estimated(config: CfgNode, ranks: int) -> dict[str, Any]:
    first = dry_run(config, ranks)["ranks"][0]
    memory, traffic = first["estimated_memory_bytes"], first["estimated_traffic_bytes"]
    return {
        "sent": traffic.pop("total"),
        "weights": memory["weights"],
        "optimizer": memory["optimizer"],
        "sent_by_kind": {kind: size for kind, size in traffic.items() if size},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS))
    parser.add_argument("--routers", nargs="+", default=["attribute", "token"])
    parser.add_argument("--timeout", type=int, default=900, help="seconds for each number of ranks")
    options = parser.parse_args()
    if not Path("/proc/self/io").exists():
        raise SystemExit("This benchmark reads /proc/self/io, which only Linux has.")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["uniperceiver.run.train", "torch._dynamo", "torch.distributed.fsdp"])
    with TemporaryDirectory() as folder:
        write_data(Path(folder))
        for ranks in dict.fromkeys(options.ranks):
            group = [context.Process(target=run_rank, args=(r, ranks, folder, options.routers)) for r in range(ranks)]
            for process in group:
                process.start()
            deadline = time.monotonic() + options.timeout
            try:
                while any(each.is_alive() for each in group) and not any(each.exitcode for each in group):
                    if time.monotonic() > deadline:
                        raise SystemExit(f"The {ranks} ranks took more than {options.timeout} seconds (--timeout).")
                    time.sleep(0.1)
                if any(each.exitcode for each in group):
                    raise SystemExit(f"One of the {ranks} ranks failed.")
            finally:
                for process in group:
                    process.kill()
                    process.join()


if __name__ == "__main__":
    main()
