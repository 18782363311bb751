"""How long a user waits: for `--help`, for a first caption, for a whole recipe, and for data during training."""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from original_shape import base_model, processor
from PIL import Image
from timing import hardware

from uniperceiver.config import load_config, train
from uniperceiver.data.read import read_records
from uniperceiver.data.records import Source
from uniperceiver.data.splits import share_of
from uniperceiver.training.loader import Loaded
from uniperceiver.training.trainer import Trainer

OURS, PLAIN = ("-m", "uniperceiver"), str(Path(__file__).with_name("plain.py"))
CHAT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def python_seconds(*arguments: object, repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=sys.stderr)
        times.append(time.perf_counter() - began)
    return median(times)


def start_up(scratch: Path) -> dict[str, float]:
    """The model is the base MoE, whose files are in the system's cache."""
    base_model().save_pretrained(scratch)
    processor().save_pretrained(scratch)
    Image.effect_noise((640, 480), 50).save(scratch / "photo.jpg")
    return {
        "help": python_seconds(*OURS, "--help", repeats=9),
        "first_caption": python_seconds(*OURS, "caption", scratch, scratch / "photo.jpg", repeats=3),
    }


def first_caption(photo: str) -> dict[str, float]:
    """From a hub model. The median leaves out a first run that downloads it."""
    return {
        "ours": python_seconds(*OURS, "caption", CHAT_MODEL, photo, repeats=3),
        "peer": python_seconds(PLAIN, photo, repeats=3),
    }


def recipe(scratch: Path, root: Path) -> dict[str, float]:
    """All of `adapt/captions` on 100 Flickr8k training photos, of which 10 are held out."""
    source = Source(root / "flickr8k/dataset_flickr8k.json", root / "flickr8k/images", "train")
    photos, file = share_of(read_records(source, "captions"), 1 / 60), scratch / "photos.jsonl"
    rows = (
        {"file": str(each.file), "captions": each.captions, "split": "train" if at % 10 else "val"}
        for at, each in enumerate(photos)
    )
    file.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    keys = "DATA", file, "OUTPUT_DIR", scratch / "run", "SOLVER.PRECISION", "fp32"
    return {
        "ours": python_seconds(*OURS, "train", "--config-file", "adapt/captions", *keys),
        "peer": python_seconds(PLAIN, file),
    }


def data_wait(scratch: Path, config: str, overrides: list[str]) -> dict[str, float]:
    """The time between steps of a real run: at its start, and after two epochs of Flickr8k."""
    marks, take_step = [], Trainer.take_step

    def timed(trainer: Trainer, loaded: Loaded) -> None:
        began = time.perf_counter()
        take_step(trainer, loaded)
        marks.append((began, time.perf_counter()))
        if len(marks) == 200:
            raise KeyboardInterrupt

    Trainer.take_step = timed  # type: ignore[method-assign, assignment]
    with suppress(KeyboardInterrupt):
        train(load_config(config, [*overrides, "OUTPUT_DIR", str(scratch)]))
    result: dict[str, float] = {}
    for name, first, last in (("early", 5, 25), ("later", 150, 200)):
        busy, total = sum(end - start for start, end in marks[first:last]), marks[last - 1][1] - marks[first - 1][1]
        result |= {f"{name}_step": total / (last - first), f"{name}_waiting_share": 1 - busy / total}
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["start", "caption", "recipe", "data"])
    parser.add_argument("--config-file", default="flickr8k/scratch", help="for `data`")
    parser.add_argument("given", nargs="*", help="a photo for `caption`, a data root for `recipe`, keys for `data`")
    options = parser.parse_intermixed_args()
    with TemporaryDirectory() as folder:
        result = {
            "start": lambda: start_up(Path(folder)),
            "caption": lambda: first_caption(*options.given),
            "recipe": lambda: recipe(Path(folder), Path(*options.given).absolute()),
            "data": lambda: data_wait(Path(folder), options.config_file, options.given),
        }[options.name]()
    print(json.dumps({**result, "hardware": hardware(torch.device("cpu"))}))
