"""Every picture and frame is resized here, with SIMD.

The arithmetic is in integers, so every CPU gives the same pixels. It is that of torchvision's antialiased resize of
uint8, which transformers' processors call.
"""

from functools import cache

import numpy as np
from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

from mmprep.media.types import Size

_BAND_BYTES = 16 << 20  # The library copies what it is given, so a huge picture is narrowed band by band.
_FILTERS = {"bicubic": FilterType.catmull_rom, "lanczos": FilterType.lanczos3, "bilinear": FilterType.bilinear}


def resized(pixels: np.ndarray, size: Size, filter_name: str) -> np.ndarray:
    """Return uint8 [H, W, 3] at `size`.

    The width goes first, as in the processors. Values are clipped between the two passes, so the other order, which
    the library would choose, is only 35 dB from theirs on line art.
    """
    if pixels.nbytes > _BAND_BYTES and pixels.shape[1] > size[1]:
        bands = np.array_split(pixels, min(pixels.nbytes // _BAND_BYTES + 1, len(pixels)))
        pixels = np.concatenate([_resized_whole(band, (len(band), size[1]), filter_name) for band in bands])
    return _resized_whole(pixels, size, filter_name)


def _resized_whole(pixels: np.ndarray, size: Size, filter_name: str) -> np.ndarray:
    height, width = pixels.shape[:2]
    if (height, width) == size:
        return pixels
    image, resizer = ImageData(width, height, PixelType.U8x3, np.ascontiguousarray(pixels).tobytes()), Resizer()
    for step in ((height, size[1]), size):
        if step != (image.height, image.width):
            source, image = image, ImageData(step[1], step[0], PixelType.U8x3)
            resizer.resize(source, image, _options(filter_name))
    return np.frombuffer(image.get_buffer(), np.uint8).reshape(*size, 3)


@cache
def _options(filter_name: str) -> ResizeOptions:
    return ResizeOptions(ResizeAlg.convolution(_FILTERS[filter_name]))
