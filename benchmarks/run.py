"""Times us and a peer in one process, in turn, and prints the ratio of the medians. See docs/speed.md."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import chat
import documents
import int8
import models
import serving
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
    "embed": (chat.embed, 1),
    "first_answer": (chat.first_answer, 3),
    "extract_one": (partial(documents.extract, 1), 5),
    "extract": (partial(documents.extract, 16), 1),
    "many_tasks": (documents.many_tasks, 1),
    "adapt_fields": (documents.adapt_fields, 1),
    "teach": (documents.teach, 1),
    "serve": (partial(serving.contenders, 16, 8), 1),
    "extract_llama": (partial(serving.contenders, 1, 1), 3),
}
"""What makes the contenders, `ours` and `peer` among them, and how often each is timed."""
CPU_ONLY = ("int8", "vlm_int8", "first_answer")
BY_NAME_ONLY = ("serve", "extract_llama")
"""`all` leaves out those that need another program."""


def measure(name: str, device: torch.device, dtype: str, repeats: int | None) -> dict[str, Any]:
    build, usual = BENCHMARKS[name]
    torch.manual_seed(0)
    with TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        seconds = medians(build(device, pick_dtype(dtype), Path(scratch)), repeats or usual, device)
    ratios = {name: round(each / seconds["peer"], 3) for name, each in seconds.items()}
    result = {"name": name, "ratio": ratios["ours"], "seconds": seconds, "ratios": ratios}
    return result | {"dtype": dtype, "hardware": hardware(device)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*BENCHMARKS, "all"], metavar="NAME", help="%(choices)s")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="fp32", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--repeats", type=int, help="timed calls of each contender")
    options = parser.parse_args()
    device, names = pick_device(options.device), options.names
    if "all" in names:
        names = [name for name in BENCHMARKS if name not in CPU_ONLY or (device.type, options.dtype) == ("cpu", "fp32")]
        names = [name for name in names if name not in BY_NAME_ONLY]
    if not options.json:
        print(", ".join(f"{key} {value}" for key, value in hardware(device).items() if value), options.dtype, sep=", ")
        print(f"{'':14}{'ours, ms':>10}{'peer, ms':>10}{'ratio':>7}")
    for name in names:
        result = measure(name, device, options.dtype, options.repeats)
        print(json.dumps(result) if options.json else _row(result), flush=True)


def _row(result: dict[str, Any]) -> str:
    ours, peer = (1000 * result["seconds"][each] for each in ("ours", "peer"))
    others = "".join(f"  {name} {x:.2f}" for name, x in result["ratios"].items() if name not in ("ours", "peer"))
    return f"{result['name']:14}{ours:10.1f}{peer:10.1f}{result['ratio']:7.2f}{others}"


if __name__ == "__main__":
    main()
