"""From any colour mode, depth and profile to 8-bit sRGB."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms


def to_srgb(image: Image.Image) -> Image.Image:
    """An RGB image, with transparent parts over white. One that needs no change is returned as it is."""
    profile, alpha = image.info.get("icc_profile"), None
    if image.mode.startswith(("I", "F")):
        image, alpha = _to_eight_bits(image)
    elif image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA", "La") else "RGBA")
        image, alpha = image.convert(image.mode[:-1]), image.getchannel("A")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")

    transform = _profile_transform(profile, image.mode) if isinstance(profile, bytes) else None
    if transform is not None:
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _to_eight_bits(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Deep grey and its alpha, if any. Pillow's own conversion clips at 255, which turns such pictures white."""
    values = np.array(image, dtype=np.float32)
    clear = image.info.get("transparency")
    alpha = Image.fromarray(values != clear).convert("L") if isinstance(clear, int) else None
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        black, white = 0.0, 65535.0
    else:
        # Floats and 32-bit integers state no range: take the smallest usual one that fits, or else their own.
        finite = np.isfinite(values)
        low, high = float(values.min(where=finite, initial=np.inf)), float(values.max(where=finite, initial=-np.inf))
        usual = (1.0, 255.0) if image.mode == "F" else (255.0, 65535.0)
        # Resampling overshoots a little, which should not change the range.
        fitting = [top for top in usual if low >= -0.1 * top and high <= 1.1 * top]
        black, white = (0.0, fitting[0]) if fitting else (low, max(high, low + 1e-6))
    values -= black
    values *= 255 / ((white - black) or 1.0)
    np.nan_to_num(values, copy=False)
    return Image.fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8)), alpha


@functools.lru_cache(maxsize=16)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or meant for another mode, which viewers ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "RGB" and (source.profile.profile_description or "").startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
