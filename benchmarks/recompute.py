#!/usr/bin/env python3
"""Activation memory and time of each recompute mode: a caption step of the base model, dense and with experts.

Memory is that of the tensors which the step itself makes, whoever keeps them: autograd, or a checkpoint's closure.
Weights and their gradients exist beforehand and are left out.
"""

import argparse
import json
import statistics
import time
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from uniperceiver import UniPerceiver
from uniperceiver.inference.devices import pick_device, pick_dtype
from uniperceiver.model import ExpertConfig, ModelConfig, captions
from uniperceiver.parallel import Mesh, Recompute, parallelize
from uniperceiver.segments import Batch, Segment
from uniperceiver.training.estimate import Setup, Workload, estimate
from uniperceiver.training.precision import autocast

MODES = {"none": Recompute(), "activation": Recompute(activations=-1), "block": Recompute(blocks=-1)}


class LiveBytes(TorchDispatchMode):
    """Follows each storage from the operation that makes it until it is freed."""

    def __init__(self, existing: Iterable[Tensor]) -> None:
        super().__init__()
        self.known = {each.untyped_storage().data_ptr() for each in existing}
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, Tensor)):
            if (address := storage.data_ptr()) not in self.known:
                self.known.add(address)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, address, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, address: int, size: int) -> None:
        self.known.discard(address)
        self.now -= size


def caption_batch(config: ModelConfig, rows: int, words: int) -> Batch:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(config.text.vocab_size, (rows, 1, words), generator=generator).tolist()
    texts, labels = captions.teacher_forced(config, "caption", ids)
    pixels = torch.randn(rows, 3, config.image.size, config.image.size, generator=generator)
    return Batch((Segment(pixels, captions.image_route("caption")), *texts), None, labels)


def measure(
    config: ModelConfig, batch: Batch, recompute: Recompute, device: torch.device, dtype: torch.dtype, repeats: int
) -> dict[str, Any]:
    with torch.device("meta"):
        model = UniPerceiver(config).train()
    first = estimate(model, [Workload.of(model, batch)], Setup(recompute=recompute, dtype=dtype))["ranks"][0]
    guess = first["estimated_memory_bytes"]
    parallelize(model, Mesh(device=device), recompute=recompute)
    batch, existing = batch.to(device), []
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
        existing += [parameter, parameter.grad]

    def forward() -> Tensor:
        with autocast(device, dtype):
            features = model(batch.inputs, None, noise_seed=0)
            return F.cross_entropy(model.similarity(features.inputs, None, "caption"), batch.answers())

    def timed() -> float:
        began = time.perf_counter()
        forward().backward()
        existing[1].sum().item()  # Waits for the device.
        return time.perf_counter() - began

    with LiveBytes(existing) as live:
        loss = forward()
        kept = live.now
        loss.backward()
    expected = guess["activations"] + guess["merged_weights"] + guess["cast_weights"]
    return {
        "kept_bytes": kept,
        "estimated_kept_bytes": expected,
        "peak_bytes": live.peak,
        "estimated_peak_bytes": expected + guess["backward_pass"],
        "seconds": round(statistics.median(timed() for _ in range(repeats)), 3) if repeats else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", help="of autocast")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--routers", nargs="+", default=["none", "attribute", "token"])
    parser.add_argument("--repeats", type=int, default=3, help="timed steps, of which the median is given; 0 for none")
    options = parser.parse_args()
    device, dtype, base = pick_device(options.device), pick_dtype(options.dtype), ModelConfig()
    batch, missed = caption_batch(base, options.batch_size, 32), []
    for router in options.routers:
        config, plain = replace(base, experts=ExpertConfig(router, layers=tuple(range(0, base.depth, 2)))), 0
        for mode, recompute in MODES.items():
            result = measure(config, batch, recompute, device, dtype, options.repeats)
            plain = plain or result["kept_bytes"]
            saved = 1 - result["kept_bytes"] / plain
            print(json.dumps({"router": router, "mode": mode, "saved": round(saved, 3), **result}), flush=True)
            missed += [router] * (mode == "block" and saved < 0.6)
    if missed:
        raise SystemExit(f"Whole-block recompute saved less than 60% with the router {missed[0]}.")


if __name__ == "__main__":
    main()
