#!/usr/bin/env python3
"""Peak memory of caption training against the `encoded` vocabulary: the base MoE in its published shape, in fp32."""

import argparse
import json
import resource
import sys
from typing import Any

import torch
from original_shape import CONFIG, processor

from uniperceiver import UniPerceiver
from uniperceiver.model import TaskCard, captions
from uniperceiver.parallel import parallelize
from uniperceiver.segments import Segment
from uniperceiver.tasks import Caption, TaskOptions
from uniperceiver.tasks.base import TaskData
from uniperceiver.tasks.candidates import word_batch
from uniperceiver.training.solver import Solver, SolverConfig
from uniperceiver.training.step import train_step


def measure(batch_size: int, candidates: int) -> dict[str, Any]:
    model = UniPerceiver(CONFIG).train()
    sharded = parallelize(model)
    solver = Solver(sharded, SolverConfig())
    # A long run ends up with moments for every expert, not only for those that its first steps choose.
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    train_step(sharded, solver, {}, {}, 1)
    task = Caption(TaskCard("caption", "caption"), CONFIG, processor())
    for step in (2, 3):
        ids = torch.randint(CONFIG.text.vocab_size, (batch_size, 1, 30)).tolist()
        words, labels = captions.teacher_forced(CONFIG, "caption", ids)
        image = Segment(torch.randn(batch_size, 3, 224, 224), captions.image_route("caption"))
        batch = word_batch(CONFIG, "caption", (image, *words), labels, candidates)
        train_step(sharded, solver, {"caption": TaskData(task)}, {"caption": batch}, step)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"parameters": sum(each.numel() for each in model.parameters()), "peak_gb": round(peak / 1e9, 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--candidates", type=int, default=TaskOptions.candidates)
    options = parser.parse_args()
    print(json.dumps(measure(options.batch_size, options.candidates)))
