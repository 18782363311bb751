"""Decoding images as a viewer shows them, and preparing them for the model."""

from contextlib import suppress

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.inputs.colours import to_srgb
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.media_files import File, is_file, name_of, open_media
from uniperceiver.inputs.pages import Page, open_page
from uniperceiver.inputs.transforms import fit_image, normalize

ImageInput = File | Page | Image.Image | np.ndarray | Tensor

MAX_PIXELS = 175_000_000
"""Larger images are refused from their header, before any decoding."""
FORMATS = (
    *("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "HEIF"),
    *("JPEG2000", "ICO", "PCX", "PSD", "QOI", "TGA"),
)
"""What is decoded, whatever the file is called. EPS is left out because Pillow runs Ghostscript on it."""
_FAX_DPI = ((204, 98), (200, 100))  # A standard fax has pixels that are twice as tall as wide.

pi_heif.register_heif_opener()


def load_image(source: ImageInput, at_least: int | None = None) -> Image.Image:
    """An 8-bit RGB image, as a viewer shows it.

    EXIF orientation and ICC profiles are applied, transparent parts lie over white, 16-bit values are scaled from
    0..65535, and an animation gives its first frame. Arrays and tensors are [H, W], [H, W, C] or [C, H, W], of 0..255
    integers or 0..1 floats. With `at_least`, a JPEG file may be decoded at a half, a quarter or an eighth of its size,
    while its short side stays that long. A missing, empty, cut-off or oversized file is an InputError, and so is one
    with several pages: `pages_of` gives those.
    """
    if isinstance(source, np.ndarray | Tensor):
        return _as_shown(_from_array(source))
    name = str(source) if isinstance(source, Page) else name_of(source)
    try:
        if isinstance(source, Image.Image):
            _check_size(source, name)
            return _as_shown(source, copy=True)
        whole, number = (source.source, source.number) if isinstance(source, Page) else (source, None)
        if not is_file(whole):
            raise InputError(
                f"An image is a path, bytes, an open file, a PIL image or an array, not {type(whole).__name__}."
            )
        with open_media(whole) as file:
            image = open_page(file, whole, number, FORMATS)
            _check_size(image, name)
            if at_least:
                image.draft(None, (at_least, at_least))
            return _as_shown(image)
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has too many pixels (the limit is {MAX_PIXELS:,}): shrink it.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is not an image in a format that can be read: save it as JPEG or PNG.") from error
    except Exception as error:  # Pillow's decoders raise many classes, from SyntaxError to struct.error.
        raise InputError(f"{name} is damaged or cut off ({error}): replace or remove it.") from error


def _check_size(image: Image.Image, name: object) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"{name} is {image.width} x {image.height}, but must have 1 to {MAX_PIXELS:,} pixels.")


def _as_shown(image: Image.Image, copy: bool = False) -> Image.Image:
    image.load()
    with suppress(Exception):  # Viewers show a picture whose metadata is damaged.
        if copy and ExifTags.Base.Orientation in image.getexif():
            image = image.copy()
        ImageOps.exif_transpose(image, in_place=True)
    shown = to_srgb(image)
    if shown is image and (copy or image.format not in (None, "JPEG", "PNG")):
        shown = image.copy()  # Other formats' classes keep their decoder and further frames alive.
    if image.format == "TIFF" and image.mode == "1" and image.info.get("dpi") in _FAX_DPI:
        shown = shown.resize((shown.width, 2 * shown.height), Image.Resampling.NEAREST)
    shown.info = {}  # Or loading the result would turn and convert it a second time.
    return shown


def _from_array(source: np.ndarray | Tensor) -> Image.Image:
    if isinstance(source, Tensor):
        array = (source.float() if source.is_floating_point() else source).numpy(force=True)
    else:
        array = source
    if array.ndim == 3:
        # Where both ends could be the channels, three or four beat one; then each library's habit decides.
        first, last = ({3: 2, 4: 2, 1: 1}.get(array.shape[axis], 0) for axis in (0, 2))
        if first > last or (first == last and isinstance(source, Tensor)):
            array = array.transpose(1, 2, 0)
        if array.shape[2] == 1:
            array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or array.size == 0:
        raise InputError(f"An image is [H, W], [H, W, C] or [C, H, W] with C of 1, 3 or 4, not {list(source.shape)}.")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise InputError(f"An image of shape {list(source.shape)} has over {MAX_PIXELS:,} pixels: shrink it.")
    if array.dtype.kind not in "buif":
        raise InputError(f"An image holds integers or floats, not {array.dtype}.")
    if array.dtype != np.uint8:
        white = 1 if array.dtype.kind in "bf" else 65535 if array.dtype == np.uint16 else 255
        low, high = float(array.min()), float(array.max())
        if not -0.001 <= low <= high <= white + 0.001:
            raise InputError(
                f"An image of {array.dtype} must lie in 0..{white}, not {low:g}..{high:g}: pass it unnormalised."
            )
        array = (array.astype(np.float32) * (255 / white)).round().astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(array))


def prepare_image(image: Image.Image, format: ImageFormat, crop: float = 1.0) -> Tensor:
    """[3, S, S], as evaluation and prediction see an RGB image: the middle, once its short side is floor(S / crop)."""
    return normalize(fit_image(image, format, crop)[0], format.mean, format.std)


class DecodedImages:
    """For later epochs, the first that fit in `budget` bytes. Epochs are shuffled, so no others come up more often."""

    def __init__(self, budget: int) -> None:
        self.room = budget
        self._kept: dict[tuple[object, ...], Image.Image] = {}

    def load(self, path: File | Page, at_least: int | None) -> Image.Image:
        """What `load_image` gives. The caller must leave it unchanged."""
        file = path.source if isinstance(path, Page) else path
        key = path, getattr(file, "extent", None), at_least  # A tar may hold one name twice.
        if key in self._kept:
            return self._kept[key]
        image = load_image(path, at_least)
        size = 4 * image.width * image.height + 1024  # Pillow pads RGB to four bytes, and the entry takes room too.
        if size <= self.room:
            self.room -= size
            self._kept[key] = image.copy()  # A copy holds none of the file's metadata.
        return image
