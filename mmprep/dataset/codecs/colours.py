"""Full-range BT.601 planes become RGB planes, in integers, so that every machine gives the same values."""

from collections.abc import Sequence

import numpy as np

_BAND_VALUES = 1 << 16  # So many of a plane are converted at a time, while they are in the processor's cache.
_SHIFT = 7  # The weights are in 128ths, which keeps every sum within int16.
_HALF = 1 << _SHIFT - 1
_V_IN_RED, _U_IN_GREEN, _V_IN_GREEN, _U_IN_BLUE = 179, -44, -91, 227


class RgbConverter:
    """This converts frames of one size. Unlike swscale, it leaves the channels apart, as a model's inputs want them."""

    def __init__(self, height: int, width: int) -> None:
        self._rows = min(max(_BAND_VALUES // width, 1), height)
        self._scratch = np.empty((7, self._rows, width), np.int16)
        self._scratch[5], self._scratch[6] = 0, 255  # NumPy compares with an array much faster than with a number.

    def write(self, yuv: Sequence[np.ndarray], target: np.ndarray) -> None:
        """Fill uint8 [3, H, W] from three planes of uint8 [H, W]."""
        for top in range(0, target.shape[1], self._rows):
            red, green, blue = target[:, top : top + self._rows]
            y, u, v, total, term, black, white = self._scratch[:, : len(red)]
            y[...], u[...], v[...] = (plane[top : top + self._rows] for plane in yuv)
            u -= 128
            v -= 128
            for channel, chroma, weight in ((red, v, _V_IN_RED), (green, u, _U_IN_GREEN), (blue, u, _U_IN_BLUE)):
                np.multiply(chroma, weight, out=total)
                if channel is green:
                    total += np.multiply(v, _V_IN_GREEN, out=term)
                total += _HALF
                total >>= _SHIFT
                total += y
                channel[...] = np.minimum(np.maximum(total, black, out=total), white, out=total)
