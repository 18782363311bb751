"""A sheet of held-out images with the captions that the model wrote."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from uniperceiver.data.records import Record
from uniperceiver.files import atomic_file
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.stills import load_still
from uniperceiver.inputs.transforms import fit_image

COLUMNS, SIDE, MARGIN, LINE, LINES = 4, 256, 12, 17, 3


def draw_captions(samples: Sequence[tuple[Record, str]], path: Path) -> None:
    """Under each image, the model's caption in black and a reference in grey."""
    width, height = SIDE + MARGIN, SIDE + 2 * LINES * LINE + 2 * MARGIN
    rows = -(-len(samples) // COLUMNS)
    sheet = Image.new("RGB", (min(COLUMNS, len(samples)) * width + MARGIN, rows * height + MARGIN), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for index, (record, caption) in enumerate(samples):
        assert record.file is not None
        left, top = MARGIN + index % COLUMNS * width, MARGIN + index // COLUMNS * height
        (square,) = fit_image(load_still(record.file, SIDE), ImageFormat(SIDE), crop=1.0)
        sheet.paste(Image.fromarray(square), (left, top))
        top += SIDE + 4
        for text, colour in ((caption, "black"), (f"Reference: {record.captions[0]}", "grey")):
            for line in textwrap.wrap(text, 37, max_lines=LINES, placeholder=" ..."):
                pen.text((left, top), line, colour, font)
                top += LINE
    with atomic_file(path) as temporary:
        sheet.save(temporary, "PNG")
