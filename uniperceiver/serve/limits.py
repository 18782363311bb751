"""What one request may ask for, and the checks of it that come before any memory is spent."""

import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from PIL import Image, UnidentifiedImageError

from uniperceiver.errors import InputError
from uniperceiver.inputs.conversation import inline_bytes
from uniperceiver.inputs.media_files import is_video
from uniperceiver.inputs.pages import open_page, pages_of
from uniperceiver.listening import Refusal

DATA_ADDRESS = re.compile(r"data:[\w.+-]+/[\w.+-]+(?:;[\w=.-]+){0,4};base64,")
MAX_CHARACTERS = 250_000
"""Of all the texts of a request, and of its schema."""
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
"""Those whose size can be read without decoding them."""


@dataclass(frozen=True)
class Limits:
    body: int = 20
    """Megabytes."""
    pixels: int = 50
    """Millions, in one picture or page."""
    pages: int = 16
    """Of one request, with each picture as one."""
    tokens: int = 2048
    """Of one reply."""
    requests: int = 64
    """Those that wait and those that run."""

    def check_texts(self, texts: Iterable[str]) -> None:
        if (count := sum(map(len, texts))) > MAX_CHARACTERS:
            message = f"The texts have {count:,} characters, and the limit is {MAX_CHARACTERS:,}."
            raise Refusal(413, message, code="context_length_exceeded")

    def files(self, addresses: Sequence[str]) -> list[bytes]:
        """What `data:` addresses hold. Nothing else that a client sends is ever taken for a file."""
        files, pages = [], 0
        for number, address in enumerate(addresses, 1):
            files.append(file := _decoded(address, name := f"Picture {number}"))
            pages += (count := len(pages_of(file)))
            if pages > self.pages:
                raise Refusal(413, f"A request may have {self.pages} pictures or pages. See --max-pages.")
            if _most_pixels(file, count, name) > self.pixels * 1e6:
                raise Refusal(413, f"{name} has over {self.pixels} megapixels. Shrink it, or see --max-pixels.")
        return files


def _decoded(address: str, name: str) -> bytes:
    if not DATA_ADDRESS.match(address):
        raise InputError(f"{name} must be sent as data:image/jpeg;base64,... This server opens no address and no path.")
    return inline_bytes(address, name)


def _most_pixels(file: bytes, pages: int, name: str) -> float:
    """Of any of its pages, by their headers. A PDF is drawn at a size of our own."""
    unreadable = f"{name} is damaged, or is none of {', '.join(_FORMATS)} and PDF."
    if not file or is_video(file):
        raise InputError(unreadable)
    try:
        Image.open(io.BytesIO(file), formats=_FORMATS)
        opened = (open_page(io.BytesIO(file), file, number, _FORMATS) for number in range(1, pages + 1))
        return max(image.width * image.height for image in opened)
    except Image.DecompressionBombError:
        return float("inf")
    except Exception as error:  # Pillow's readers raise many classes.
        if isinstance(error, UnidentifiedImageError) and file.startswith(b"%PDF-"):
            return 0
        raise InputError(unreadable) from error
