"""How long a user waits: for `--help`, for a first caption, and for data during training."""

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
from uniperceiver.training.loader import Loaded
from uniperceiver.training.trainer import Trainer


def command_seconds(*arguments: str, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "uniperceiver", *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return median(times)


def start_up(scratch: Path) -> dict[str, float]:
    """The model is the base MoE, whose files are in the system's cache."""
    base_model().save_pretrained(scratch)
    processor().save_pretrained(scratch)
    Image.effect_noise((640, 480), 50).save(scratch / "photo.jpg")
    return {
        "help": command_seconds("--help", repeats=9),
        "first_caption": command_seconds("caption", str(scratch), str(scratch / "photo.jpg"), repeats=3),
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
    parser.add_argument("name", choices=["start", "data"])
    parser.add_argument("--config-file", default="flickr8k/scratch", help="for `data`")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    options = parser.parse_intermixed_args()
    with TemporaryDirectory() as folder:
        place = Path(folder)
        result = (
            start_up(place) if options.name == "start" else data_wait(place, options.config_file, options.overrides)
        )
    print(json.dumps({**result, "hardware": hardware(torch.device("cpu"))}))
