"""Pictures that hold none of the fields, from which a model learns to write null rather than invent a value."""

import io
import random

from PIL import Image, ImageDraw, ImageFont

_WORDS = "the a of and to in is that it was for on with as by this from at but not they we when more one some"


def blank_page(number: int) -> bytes:
    """A PNG: in turn an empty page, one of shapes, and one of common words."""
    draw = random.Random(number)
    size = draw.randrange(300, 500), draw.randrange(300, 700)
    page = Image.new("RGB", size, (255, 255, 255) if number % 6 < 3 else (draw.randrange(256),) * 3)
    pen, ink = ImageDraw.Draw(page), "black" if page.getpixel((0, 0))[0] > 100 else "white"  # type: ignore[index]
    for _ in range(12 if number % 3 == 1 else 0):
        left, top, shape = draw.randrange(size[0]), draw.randrange(size[1]), draw.choice([pen.ellipse, pen.rectangle])
        colour = tuple(draw.randrange(256) for _ in range(3))
        shape((left, top, left + draw.randrange(200), top + draw.randrange(200)), colour)
    for top in range(20, size[1] - 30, 28) if number % 3 == 2 else ():
        pen.text((20, top), " ".join(draw.choices(_WORDS.split(), k=size[0] // 45)), ink, ImageFont.load_default(18))
    page.save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()
