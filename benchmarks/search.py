#!/usr/bin/env python3
"""The time of a query over a large index once it is loaded: encoding it, comparing, ranking and checking the hits."""

import argparse
import json
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image

from uniperceiver import Predictor
from uniperceiver.loading.locating import find_folder
from uniperceiver.search import Searcher
from uniperceiver.search.index import DEFAULT_NAME, Entry, Index, Origin, Place, fingerprint


def write_index(model: Path, folder: Path, items: int) -> int:
    """Random vectors for empty files, since the time depends on neither's content. Returns the vectors' width."""
    width = Predictor.from_pretrained(model, device="cpu").embed(texts="a").shape[1]
    vectors = F.normalize(torch.randn(items, width, generator=torch.Generator().manual_seed(0)), dim=1).numpy()
    entries = {f"{row:07}.jpg": Entry((0, 0, 0), bytes(32), vector[None]) for row, vector in enumerate(vectors)}
    for name in entries:
        (folder / name).touch()
    file = folder / DEFAULT_NAME
    Index.of(Origin(Place.of(folder, file), Place.of(model, file), fingerprint(model)), entries).write(file)
    return width


def milliseconds(query: Callable[[int], object], repeats: int) -> dict[str, float]:
    times = []
    for repeat in range(repeats + 1):
        start = time.perf_counter()
        query(repeat)
        times.append(1000 * (time.perf_counter() - start))
    first, *rest = times
    return {"first": round(first, 1), "median": round(statistics.median(rest), 1), "slowest": round(max(rest), 1)}


def measure(model: str, items: int, repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        width = write_index(find_folder(model), Path(folder), items)
        start = time.perf_counter()
        searcher = Searcher.open(folder, device="cpu")
        load = time.perf_counter() - start
        example = Image.effect_noise((640, 480), 64).convert("RGB")
        return {
            "items": items,
            "width": width,
            "index_mb": round((Path(folder) / DEFAULT_NAME).stat().st_size / 1e6, 1),
            "load_s": round(load, 2),
            "by_text_ms": milliseconds(lambda n: searcher.by_text(f"{n} dogs are running through the snow"), repeats),
            "by_example_ms": milliseconds(lambda _: searcher.by_example(example), repeats),
            "hardware": f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} threads",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()
    print(json.dumps(measure(options.model, options.items, options.repeats)))
