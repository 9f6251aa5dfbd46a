"""Tone mapping HDR frames to sRGB by the curves of ITU-R BT.2100, on a worker thread.

FFmpeg's scaler can do this, but spends seconds on a table for each clip, which cannot be
cancelled, and then either clips every highlight or dims the whole frame.
"""

from functools import cache
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from media._decoders.bands import bands

# Curves and primaries go by their numbers in H.273.
PQ = 16
HLG = 18
_BT709 = 1
_BT2020 = 9
_P3 = 12
_TO_SRGB = MappingProxyType(
    {
        _BT709: ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
        _BT2020: (
            (1.6605, -0.5876, -0.0728),
            (-0.1246, 1.1329, -0.0083),
            (-0.0182, -0.1006, 1.1187),
        ),
        _P3: ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983)),
    }
)
_LUMINANCE_WEIGHTS = (0.2126, 0.7152, 0.0722)
# Light up to this share of paper white is kept. All brighter light is compressed into the rest.
_KNEE = 0.7
_UINT16_MAX = 65535


def tone_map(signal: NDArray[np.uint16], curve: int, primaries: int) -> NDArray[np.uint8]:
    """Convert HxWx3 samples of 16 bits to 8-bit sRGB. A fourth channel, alpha, is only scaled."""
    matrix = np.array(_TO_SRGB.get(primaries, _TO_SRGB[_BT2020]), np.float32).T
    pixels = np.empty(signal.shape, np.uint8)
    height, width = signal.shape[:2]
    for top, bottom in bands(4 * width, height):
        light = _linear_light_table(curve).take(signal[top:bottom, :, :3]) @ matrix
        light.clip(0, None, out=light)
        if curve == HLG:  # It holds the scene's light, to which a display adds contrast.
            light *= (light @ np.array(_LUMINANCE_WEIGHTS, np.float32))[..., None] ** 0.2
        # The channels are scaled together, which keeps the hue.
        peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]).clip(_KNEE)
        compressed_peak = 1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)
        light *= (_UINT16_MAX * compressed_peak / peak)[..., None]
        pixels[top:bottom, :, :3] = _srgb_table().take(light.astype(np.uint16))
        pixels[top:bottom, :, 3:] = signal[top:bottom, :, 3:] >> 8
    return pixels


@cache
def _linear_light_table(curve: int) -> NDArray[np.float32]:
    """Return the linear light of each 16-bit sample. Paper white (203 nits, 75% of HLG) is 1."""
    signal = np.linspace(0, 1, _UINT16_MAX + 1)
    if curve == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, bright) / 0.26496
    else:
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        light = ratio ** (1 / 0.1593017578125) * 10000 / 203
    return light.astype(np.float32)


@cache
def _srgb_table() -> NDArray[np.uint8]:
    """Return the 8-bit sRGB value of each 16-bit amount of linear light."""
    light = np.linspace(0, 1, _UINT16_MAX + 1)
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * encoded).round().astype(np.uint8)
