#!/usr/bin/env python3
"""Time and memory of a large entry at a tenth of its size and at full size, each in a fresh process. Linux only.

annotations  read 1,000,000 captions of 200,000 images, then read every record in two loader processes
shards       the same for 200,000 samples in WebDataset shards
parquet      the same for 200,000 rows of Parquet, each with a picture of 6 kB
retrieval    score 50,000 images against 250,000 texts
folder       caption a folder of 10,000 JPEGs from the command line, with a tiny model
"""

import argparse
import csv
import io
import json
import os
import platform
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from uniperceiver import UniPerceiver
from uniperceiver.cli.main import main as command
from uniperceiver.data.read import read_records
from uniperceiver.data.records import Record, Source
from uniperceiver.data.table import RecordTable
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.metrics.retrieval import recall_at_k
from uniperceiver.model import ImageConfig, ModelConfig, TaskCard, TextConfig

SIZES = {"annotations": 1_000_000, "shards": 200_000, "parquet": 200_000, "retrieval": 50_000, "folder": 10_000}
WORDS = ("a", "the", "dog", "child", "runs", "across", "through", "green", "field", "with", "red", "ball", "beside")

Figures = dict[str, Any]


def megabytes(file: str, field: str) -> float:
    return round(int(Path("/proc/self", file).read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6, 1)


def write_inputs(name: str, size: int, folder: Path) -> None:
    draw, jpeg = random.Random(0), io.BytesIO()
    Image.radial_gradient("L").resize((64, 48)).convert("RGB").save(jpeg, "JPEG")
    if name == "annotations":
        (folder / "images").mkdir()
        for image in range(size // 5):
            (folder / f"images/{image:09}.jpg").touch()
        with (folder / "captions.csv").open("w", newline="") as file:
            rows = ((f"{row // 5:09}.jpg", " ".join(draw.choices(WORDS, k=11))) for row in range(size))
            csv.writer(file).writerows([("image", "caption"), *rows])
    elif name == "shards":
        for start in range(0, size, 10_000):
            with tarfile.open(folder / f"{start:09}.tar", "w") as tar:
                for key in range(start, min(start + 10_000, size)):
                    text = " ".join(draw.choices(WORDS, k=11))
                    notes = json.dumps({"key": f"{key:09}", "caption": text, "width": 64, "height": 48})
                    for extension, data in ("jpg", jpeg.getvalue()), ("json", notes.encode()), ("txt", text.encode()):
                        info = tarfile.TarInfo(f"{key:09}.{extension}")
                        info.size = len(data)
                        tar.addfile(info, io.BytesIO(data))
    elif name == "parquet":
        import pyarrow.parquet

        for start in range(0, size, 10_000):
            # Bytes after a JPEG's end make each picture distinct, and as large as a small photo.
            samples = [
                {
                    "image": {"bytes": jpeg.getvalue() + draw.randbytes(5000), "path": f"{key:09}.jpg"},
                    "caption": " ".join(draw.choices(WORDS, k=11)),
                }
                for key in range(start, min(start + 10_000, size))
            ]
            table = pyarrow.Table.from_pylist(samples)
            pyarrow.parquet.write_table(table, folder / f"{start:09}.parquet", row_group_size=100)
    elif name == "folder":
        (folder / "images").mkdir()
        for image in range(size):
            (folder / f"images/{image:09}.jpg").write_bytes(jpeg.getvalue())
        tokenizer = TextTokenizer.train([], 259)
        words = TextConfig(vocab_size=len(tokenizer), end_id=257, marker_id=258)
        config = ModelConfig(
            width=32,
            depth=2,
            heads=2,
            image=ImageConfig(size=32, patch=8),
            text=words,
            tasks=(TaskCard("c", "caption"),),
        )
        UniPerceiver(config).save_pretrained(folder / "model")
        UniPerceiverProcessor(ImageFormat(32), tokenizer).save_pretrained(folder / "model")


class Epoch(Dataset):
    """A loader process reads every record, and reports the memory that it shares with no other process."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records

    def __getitem__(self, worker: int) -> float:
        for index in range(len(self.records)):
            record = self.records[index]
            _ = record.origin, str(record.file), *record.captions
        return megabytes("smaps_rollup", "Private_Dirty")


def worker_megabytes(records: Sequence[Record], method: str) -> float:
    return max(DataLoader(Epoch(records), None, sampler=[0, 1], num_workers=2, multiprocessing_context=method))


def measure_records(path: Path) -> Figures:
    began, used = time.perf_counter(), time.process_time()
    records = read_records(Source(path), "captions")
    table = RecordTable(records)
    figures = {"seconds": time.perf_counter() - began, "peak_mb": megabytes("status", "VmHWM")}
    figures["cpu_seconds"] = time.process_time() - used
    figures["worker_mb_list_fork"] = worker_megabytes(records, "fork")
    del records
    return figures | {f"worker_mb_{method}": worker_megabytes(table, method) for method in ("fork", "spawn")}


def measure_retrieval(size: int, width: int) -> Figures:
    torch.manual_seed(0)
    images, owners = F.normalize(torch.randn(size, width), dim=1), torch.arange(5 * size) // 5
    texts = images[owners]
    began = time.perf_counter()
    recall = min(recall_at_k(images, texts, owners).values())
    return {"seconds": time.perf_counter() - began, "peak_mb": megabytes("status", "VmHWM"), "recall": recall}


class Lines(io.TextIOBase):
    """Standard output that keeps only a count, and the time of the first line."""

    count, first = 0, 0.0

    def write(self, text: str) -> int:
        self.count, self.first = self.count + text.count("\n"), self.first or time.perf_counter()
        return len(text)


def measure_folder(folder: Path) -> Figures:
    began, lines = time.perf_counter(), Lines()
    with redirect_stdout(lines):
        status = command(["caption", f"{folder}/model", f"{folder}/images", "--max-tokens=4", "--device=cpu", "--json"])
    if status:
        raise SystemExit(status)
    figures = {"seconds": time.perf_counter() - began, "peak_mb": megabytes("status", "VmHWM")}
    return figures | {"first_result_seconds": lines.first - began, "captions": lines.count}


def measure(name: str, size: int, width: int, folder: Path) -> Figures:
    start = megabytes("status", "VmHWM")
    if name == "retrieval":
        figures = measure_retrieval(size, width)
    elif name == "folder":
        figures = measure_folder(folder)
    else:
        figures = measure_records(folder / "captions.csv" if name == "annotations" else folder)
    return {"size": size, "imports_mb": start} | {key: round(value, 2) for key, value in figures.items()}


def in_fresh_process(name: str, size: int, width: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(name, size, Path(folder))
        arguments = [name, f"--size={size}", f"--width={width}", f"--inputs={folder}"]
        return json.loads(subprocess.check_output([sys.executable, __file__, *arguments]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=SIZES)
    parser.add_argument("--size", type=int, help="the full size, if not the one above")
    parser.add_argument("--width", type=int, default=768, help="of retrieval's features")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--inputs", type=Path, help=argparse.SUPPRESS)  # Given to the fresh process.
    options = parser.parse_args()
    size = options.size or SIZES[options.name]
    if options.inputs:
        print(json.dumps(measure(options.name, size, options.width, options.inputs)))
        return
    tenth, full = (in_fresh_process(options.name, each, options.width) for each in (size // 10, size))
    hardware = f"{platform.machine()}, {os.cpu_count()} cores, PyTorch {torch.__version__}"
    if options.json:
        print(json.dumps({"name": options.name, "tenth": tenth, "full": full, "hardware": hardware}))
    else:
        print(f"{options.name} on {hardware}", *(f"{key:22}{tenth[key]:12,}{full[key]:12,}" for key in full), sep="\n")


if __name__ == "__main__":
    main()
