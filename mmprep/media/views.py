"""One upright RGB picture becomes the resized tiles that a plan asks for."""

import numpy as np
from av import VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from mmprep.media.types import Plan, Size


class PlaneScaler:
    """Resizes one channel with swscale: five times as fast as Pillow, and over 50 dB from it.

    swscale's SIMD code serves planes. Interleaved RGB would go through YUV, and slowly.
    """

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def __call__(self, plane: np.ndarray, size: Size, filter_name: str) -> np.ndarray:
        flags = Interpolation[filter_name.upper()] | Interpolation.ACCURATE_RND
        frame = VideoFrame.from_numpy_buffer(plane, "gray")
        return self._reformatter.reformat(frame, size[1], size[0], interpolation=flags, threads=1).to_ndarray()


def render_views(picture: Image.Image, plan: Plan, box: tuple[float, float, float, float] | None = None) -> np.ndarray:
    """Return uint8 [tiles, H, W, 3]. `box` is the part of `picture` to use."""
    resized: dict[tuple[Size, ...], Image.Image] = {(): picture}
    pieces = []
    for view in plan.views:
        for depth, (height, width) in enumerate(view.sizes):
            steps = view.sizes[: depth + 1]
            if steps not in resized:
                resized[steps] = resized[steps[:-1]].resize(
                    (width, height), Image.Resampling[plan.filter.upper()], None if depth else box
                )
        pixels = np.asarray(resized[view.sizes])
        if view.canvas is not None:
            pixels = _centre(pixels, view.canvas)
        pieces.append(pixels[None] if view.tile is None else _tiles(pixels, view.tile))
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _centre(pixels: np.ndarray, canvas: Size) -> np.ndarray:
    result = np.zeros((*canvas, 3), np.uint8)
    source, target = [], []
    for have, want in zip(pixels.shape[:2], canvas, strict=True):
        length = min(have, want)
        source.append(slice((have - length) // 2, (have - length) // 2 + length))
        target.append(slice((want - length) // 2, (want - length) // 2 + length))
    result[tuple(target)] = pixels[tuple(source)]
    return result


def _tiles(pixels: np.ndarray, side: int) -> np.ndarray:
    rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
    return pixels.reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
