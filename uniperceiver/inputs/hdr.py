"""HDR frames as an ordinary screen shows them, by the curves of ITU-R BT.2100."""

import functools

import numpy as np

PQ, HLG, BT2020 = 16, 18, 9
"""The codes by which a video states these two transfer curves, and wide primaries."""

_WHITE_NITS = 203  # Of paper and captions, as opposed to highlights.
_KNEE = 0.8
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


def tone_map(signal: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    """16-bit RGB [H, W, 3] to 8-bit sRGB. Light above the knee is compressed, so highlights keep hue and detail."""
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
