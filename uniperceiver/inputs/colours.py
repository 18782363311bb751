"""From any colour mode, depth and profile to 8-bit sRGB. HDR follows the curves of ITU-R BT.2100."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

PQ, HLG, BT2020 = 16, 18, 9
"""The codes by which a video states these two transfer curves, and wide primaries."""

_WHITE_NITS = 203  # Of paper and captions, as opposed to highlights.
_KNEE = 0.8
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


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


def tone_map(signal: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    """16-bit HDR [H, W, 3] to 8-bit sRGB. Light above the knee is compressed, so highlights keep hue and detail."""
    light = _light(curve)[signal]
    if curve == HLG:  # It codes the scene's light, which a display of 1,000 nits shows with more contrast.
        light *= (light @ _LUMINANCE)[..., None] ** 0.2 * 1000
    light /= _WHITE_NITS
    if primaries == BT2020:
        light = (light @ _TO_BT709.T).clip(min=0)
    over = (light.max(axis=2, keepdims=True) - _KNEE).clip(min=0)
    light *= (_KNEE + (1 - _KNEE) * over / (1 - _KNEE + over)) / (_KNEE + over)
    encoded = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * encoded).round().astype(np.uint8)


@functools.cache
def _light(curve: int) -> np.ndarray:
    """For each 16-bit value: nits with PQ, and a share of the scene's brightest light with HLG."""
    x = np.linspace(0, 1, 1 << 16)
    if curve == PQ:
        root = x ** (1 / 78.84375)
        light = 10_000 * ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        light = np.where(x <= 0.5, x * x / 3, (np.exp((x - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return light.astype(np.float32)
