"""The demo's data: small scenes of scikit-learn's handwritten digits, with captions of their colours and places.

The digits are the test part of the UCI Optical Recognition of Handwritten Digits set (Alpaydin and Kaynak).
"""

import json
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import product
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
_WARPS = 16

_Scene = tuple[str, str, list[int]]  # The annotation file's stem, the split, and the row of each digit.


def write_digit_scenes(folder: Path) -> None:
    """Write `scenes.jsonl` (one or two digits, captioned), `digits.jsonl` (one, labelled) and their images."""
    draw = random.Random(0)

    def scenes() -> Iterator[_Scene]:
        for split, (rows, count) in SPLITS.items():
            yield from (("scenes", split, draw.sample(rows, draw.choice((1, 2, 2, 2)))) for _ in range(count))
            yield from (("digits", split, [row]) for row in list(rows) * (6 if split == "train" else 1))

    _write(folder, scenes(), _tilted, draw)


def write_warped_digits(folder: Path) -> None:
    """Write `digits.jsonl` and its images, with more and bolder variants of each digit. Use it for training alone."""
    _write(folder, (("digits", "train", [row]) for row in list(SPLITS["train"][0]) * _WARPS), _warped, random.Random(0))


def _write(folder: Path, scenes: Iterable[_Scene], vary: Callable[..., Image.Image], draw: random.Random) -> None:
    """Unless the folder exists. `vary` changes each training digit, to stand in for more handwriting."""
    if folder.exists():
        return
    digits = import_extra("sklearn.datasets", "demo", "The demo's data").load_digits()
    lines: dict[str, list[str]] = defaultdict(list)
    with atomic_folder(folder, durable=False) as temporary:
        for kind, split, rows in scenes:
            canvas, phrases = np.zeros((2 * CELL, 2 * CELL, 3), np.uint8), []
            for row, place in zip(rows, sorted(draw.sample(range(4), len(rows))), strict=True):
                colour, top, left = draw.choice(list(COLOURS)), place // 2 * CELL, place % 2 * CELL
                cell, label = _cell(digits.images[row]), NAMES[digits.target[row]]
                ink = np.asarray(vary(cell, draw) if split == "train" else cell)[:, :, None] / 255
                canvas[top : top + CELL, left : left + CELL] = ink * COLOURS[colour]
                phrases.append(f"a {colour} {label} at the {PLACES[place]}")
            name = f"{split}/{kind}_{len(lines[kind]):05d}.png"
            (temporary / split).mkdir(exist_ok=True)
            Image.fromarray(canvas).save(temporary / name, compress_level=1)
            answer = {"caption": " and ".join(phrases)} if kind == "scenes" else {"label": label}
            lines[kind].append(json.dumps({"file": name, "split": split, **answer}) + "\n")
        for kind in lines:
            (temporary / f"{kind}.jsonl").write_text("".join(lines[kind]))


def _cell(digit: np.ndarray) -> Image.Image:
    cell, small = Image.new("L", (CELL, CELL)), Image.fromarray((digit * 255 / 16).astype(np.uint8))
    cell.paste(small.resize((CELL - 2, CELL - 2), Image.Resampling.BILINEAR), (1, 1))
    return cell


def _tilted(cell: Image.Image, draw: random.Random) -> Image.Image:
    shift = draw.uniform(-1, 1), draw.uniform(-0.5, 0.5)
    return cell.rotate(draw.uniform(-12, 12), Image.Resampling.BILINEAR, translate=shift)  # type: ignore[arg-type]


def _warped(cell: Image.Image, draw: random.Random) -> Image.Image:
    """Tilted, then stretched, slanted and bent by moving the points of a 3 x 3 grid, and made fainter or bolder."""
    half = CELL // 2
    wider, taller, slant = draw.uniform(-0.15, 0.15), draw.uniform(-0.08, 0.08), draw.uniform(-0.2, 0.2)
    moved = {
        (x, y): (
            x + wider * (x - half) + slant * (y - half) + draw.gauss(0, 0.7),
            y + taller * (y - half) + draw.gauss(0, 0.7),
        )
        for x, y in product((0, half, CELL), repeat=2)
    }
    mesh = [
        ((x, y, x + half, y + half), moved[x, y] + moved[x, y + half] + moved[x + half, y + half] + moved[x + half, y])
        for x, y in product((0, half), repeat=2)
    ]
    bent = _tilted(cell, draw).transform(cell.size, Image.Transform.MESH, mesh, Image.Resampling.BILINEAR)
    return Image.fromarray((255 * (np.asarray(bent) / 255) ** math.exp(draw.uniform(-0.4, 0.4))).astype(np.uint8))
