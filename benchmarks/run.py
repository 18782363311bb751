"""Times us and a peer in one process, in turn, and prints the ratio of the medians. See docs/speed.md."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import chat
import int8
import models
import token_layers
import torch
from timing import Contenders, hardware, medians

from uniperceiver.inference.devices import pick_device, pick_dtype

BENCHMARKS: dict[str, tuple[Callable[[torch.device, torch.dtype, Path], Contenders], int]] = {
    "encode": (models.encode, 9),
    "generate": (partial(models.generate, 4, 2), 7),
    "generate_one": (partial(models.generate, 1, 1), 9),
    "train": (models.train, 7),
    "packing": (models.packing, 3),
    "token_moe": (partial(token_layers.contenders, 8), 15),
    "token_moe_64": (partial(token_layers.contenders, 64), 15),
    "int8": (int8.contenders, 9),
    "vlm": (chat.vlm, 7),
    "vlm_int8": (chat.vlm_int8, 7),
    "adapt": (chat.adapt, 5),
}
"""What makes the contenders, `ours` and `peer` among them, and how often each is timed."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="fp32", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--repeats", type=int, help="timed calls of each contender")
    options = parser.parse_args()
    device, (build, repeats) = pick_device(options.device), BENCHMARKS[options.name]
    torch.manual_seed(0)
    with TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        seconds = medians(build(device, pick_dtype(options.dtype), Path(scratch)), options.repeats or repeats, device)
    ratios = {name: round(each / seconds["peer"], 3) for name, each in seconds.items()}
    if options.json:
        result = {"name": options.name, "ratio": ratios["ours"], "seconds": seconds, "ratios": ratios}
        print(json.dumps(result | {"dtype": options.dtype, "hardware": hardware(device)}))
        return
    for name, each in seconds.items():
        print(f"{name:14} {each:8.3f} s  {ratios[name]:.2f}")
    print(", ".join(f"{key} {value}" for key, value in hardware(device).items() if value))


if __name__ == "__main__":
    main()
