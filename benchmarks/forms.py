"""Draws order forms with a list, an optional field and a number, as data for adapt/fields.

python benchmarks/forms.py forms
uniperceiver train --config-file adapt/fields DATA forms
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

GOODS = ["bolts", "nuts", "washers", "hinges", "screws", "brackets", "rivets", "springs", "clamps", "hooks", "nails"]
NOTES = ["urgent", "fragile", "call first", "back door", "second floor"]
SPLITS = {"train": 100, "val": 20, "test": 50}
WIDTHS = (440, 480, 620)
"""At a height of 1,100 pixels these give 3, 3 and 5 views, much as SROIE's receipts do."""


def draw_form(draw: random.Random, path: Path) -> dict[str, Any]:
    """Returns its fields."""
    lines = [{"item": item, "count": draw.randint(1, 40)} for item in draw.sample(GOODS, draw.randint(1, 4))]
    order, weight = f"{draw.randrange(1000):04d}", draw.randrange(10, 999) / 10
    fields = {"order": order, "lines": lines, "weight": weight}
    fields |= {"note": draw.choice(NOTES)} if draw.random() < 0.5 else {}
    rows = [("Order no.", order), ("", ""), *((each["item"], each["count"]) for each in lines), ("", "")]
    rows += [("Weight (kg)", weight), *([("Note", fields["note"])] if "note" in fields else [])]
    page, font = Image.new("L", (512, 512), draw.randint(225, 255)), ImageFont.load_default(draw.randint(24, 30))
    pen, left, top, step = ImageDraw.Draw(page), draw.randint(15, 70), draw.randint(15, 60), draw.randint(40, 48)
    for number, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            pen.text((left + 220 * column, top + step * number), str(cell), 0, font)
    page.save(path)
    return fields


def draw_receipt(number: int) -> Image.Image:
    draw, page = random.Random(number), Image.new("L", (WIDTHS[number % len(WIDTHS)], 1100), 245)
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(22)
    for top in range(20, 1070, 30):
        pen.text((15, top), f"{draw.randrange(10**8):08d} {draw.choice(GOODS).upper()}", 0, font)
        pen.text((page.width - 15, top), f"{draw.randint(1, 9)} x {draw.random() * 99:.2f}", 0, font, anchor="ra")
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, draw = parser.parse_args().folder, random.Random(0)
    (folder / "images").mkdir(parents=True)
    for split, count in SPLITS.items():
        names = [f"images/{split}{number}.png" for number in range(count)]
        rows = [json.dumps({"image": name, "fields": draw_form(draw, folder / name)}) for name in names]
        (folder / f"{split}.jsonl").write_text("\n".join(rows) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
