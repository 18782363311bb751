"""The demo's data: small scenes of scikit-learn's handwritten digits, with captions of their colours and places.

The digits are the test part of the UCI Optical Recognition of Handwritten Digits set (Alpaydin and Kaynak).
"""

import json
import random
from pathlib import Path

import numpy as np
from PIL import Image

from uniperceiver.errors import import_extra
from uniperceiver.files import atomic_folder

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
COLOURS = {
    "red": (255, 60, 50),
    "green": (60, 230, 70),
    "blue": (70, 120, 255),
    "yellow": (255, 230, 40),
    "white": (255, 255, 255),
}
PLACES = ("top left", "top right", "bottom left", "bottom right")
CELL = 16

# The rows of scikit-learn's table that each split may draw, and its number of scenes. No digit is in two splits.
SPLITS = {"train": (range(1297), 6000), "val": (range(1297, 1447), 150), "test": (range(1447, 1797), 350)}


def write_digit_scenes(folder: Path) -> None:
    """Write `scenes.jsonl` (one or two digits, captioned), `digits.jsonl` (one, labelled) and their images."""
    if folder.exists():
        return
    digits = import_extra("sklearn.datasets", "demo", "The demo's data").load_digits()
    draw = random.Random(0)
    lines: dict[str, list[dict[str, str]]] = {"scenes": [], "digits": []}

    def add(kind: str, split: str, rows: list[int]) -> None:
        canvas, phrases = np.zeros((2 * CELL, 2 * CELL, 3), np.uint8), []
        for row, place in zip(rows, sorted(draw.sample(range(4), len(rows))), strict=True):
            colour, top, left = draw.choice(list(COLOURS)), place // 2 * CELL, place % 2 * CELL
            canvas[top : top + CELL, left : left + CELL] = (
                _ink(digits.images[row], draw if split == "train" else None) * COLOURS[colour]
            )
            phrases.append(f"a {colour} {NAMES[digits.target[row]]} at the {PLACES[place]}")
        name = f"{split}/{kind}_{len(lines[kind]):05d}.png"
        Image.fromarray(canvas).save(temporary / name, compress_level=1)
        answer = {"caption": " and ".join(phrases)} if kind == "scenes" else {"label": NAMES[digits.target[rows[0]]]}
        lines[kind].append({"file": name, "split": split, **answer})

    with atomic_folder(folder, durable=False) as temporary:
        for split, (rows, scenes) in SPLITS.items():
            (temporary / split).mkdir()
            for _ in range(scenes):
                add("scenes", split, draw.sample(rows, draw.choice((1, 2, 2, 2))))
            for row in list(rows) * (6 if split == "train" else 1):
                add("digits", split, [row])
        for kind, entries in lines.items():
            (temporary / f"{kind}.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))


def _ink(digit: np.ndarray, draw: random.Random | None) -> np.ndarray:
    """[CELL, CELL, 1] from 0 to 1. With `draw` it is tilted and shifted a little, to stand in for more handwriting."""
    cell = Image.new("L", (CELL, CELL))
    small = Image.fromarray((digit * 255 / 16).astype(np.uint8))
    cell.paste(small.resize((CELL - 2, CELL - 2), Image.Resampling.BILINEAR), (1, 1))
    if draw is not None:
        shift = draw.uniform(-1, 1), draw.uniform(-0.5, 0.5)
        cell = cell.rotate(draw.uniform(-12, 12), Image.Resampling.BILINEAR, translate=shift)  # type: ignore[arg-type]
    return np.asarray(cell)[:, :, None] / 255
