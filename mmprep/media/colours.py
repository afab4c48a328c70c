"""HDR and wide-gamut pixels become those that a player shows on an ordinary screen.

This follows ITU-R BT.2408: HDR's reference white, 203 nits, is the screen's white. FFmpeg's `scale` filter gives the
same below the highlights. But it clips all that is brighter than that white, and takes seconds to set up.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

# The numbers of H.273, by which videos and pictures state their colours.
UNSPECIFIED = 2
BT709, BT2020 = 1, 9  # both as primaries and as a matrix
_PQ, _HLG = 16, 18
# Linear light in each of the wide primaries, as BT.709's. DCI-P3 is adapted to the white of the others.
_TO_BT709 = {
    BT2020: ((1.6605, -0.5876, -0.0729), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1188)),
    11: ((1.1575, -0.1550, -0.0025), (-0.0415, 1.0456, -0.0041), (-0.0181, -0.0785, 1.0966)),  # DCI-P3
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0982)),  # Display P3
}
_SRGB_TRANSFER = 13
_SDR_GAMMA = 2.4  # BT.1886

_WHITE_NITS = 203
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2  # of BT.2100's reference display
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_KNEE = 0.8  # Light up to this share of white is shown as it is.
_SHOULDER = 0.044  # With this, the curve above the knee reaches the screen's white at 1,000 nits.
_BAND_PIXELS = 1 << 15  # So many are converted at a time, while they are in the processor's cache.


@dataclass(frozen=True)
class Colours:
    """The primaries and the transfer function that a video or a picture states."""

    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    @property
    def need_conversion(self) -> bool:
        return self.is_hdr or self.primaries in _TO_BT709

    def to_srgb(self, pixels: np.ndarray) -> np.ndarray:
        """Return uint8 [H, W, 3] for RGB in these colours, which is uint8 or uint16."""
        light_of_code = _light_of_codes(self.transfer, np.iinfo(pixels.dtype).max)
        primaries = BT2020 if self.primaries == UNSPECIFIED else self.primaries
        matrix = np.array(_TO_BT709.get(primaries, np.eye(3)), np.float32)
        result, rows = np.empty(pixels.shape, np.uint8), max(_BAND_PIXELS // pixels.shape[1], 1)
        for top in range(0, len(pixels), rows):
            light = light_of_code[np.moveaxis(pixels[top : top + rows], 2, 0).copy()]  # [3, rows, W]
            if self.transfer == _HLG:  # Its signal is the scene's light, to which a display adds contrast.
                light *= _weighted(light, _BT2020_LUMINANCE) ** (_HLG_GAMMA - 1) * (_HLG_PEAK_NITS / _WHITE_NITS)
            light = np.stack([_weighted(light, weights) for weights in matrix])
            if self.is_hdr:
                light = _with_highlights_compressed(light)
            result[top : top + rows] = np.moveaxis(np.rint(255 * self._signal(light.clip(0, 1))), 0, 2)
        return result

    def _signal(self, light: np.ndarray) -> np.ndarray:
        if self.transfer == _SRGB_TRANSFER:
            return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        return light ** (1 / _SDR_GAMMA)


def _weighted(light: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A product of matrices would start BLAS's threads in every worker."""
    return weights[0] * light[0] + weights[1] * light[1] + weights[2] * light[2]


@cache
def _light_of_codes(transfer: int, highest_code: int) -> np.ndarray:
    """Return each code's linear light. White is 1, but for HLG, where 1 is the peak. The formulas are BT.2100's."""
    signal = np.linspace(0, 1, highest_code + 1)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        light = nits / _WHITE_NITS
    elif transfer == _HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    elif transfer == _SRGB_TRANSFER:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    else:
        light = signal**_SDR_GAMMA
    return light.astype(np.float32)


def _with_highlights_compressed(light: np.ndarray) -> np.ndarray:
    """Dim a bright pixel's three channels alike, which keeps its hue. One curve serves all frames, so none flickers."""
    brightest = np.maximum(light.max(axis=0), _KNEE)
    shown = np.minimum(_KNEE + _SHOULDER * np.log1p((brightest - _KNEE) / _SHOULDER), 1)
    return light * (shown / brightest)
