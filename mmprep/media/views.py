"""One upright RGB picture becomes the resized tiles that a plan asks for."""

from collections.abc import Callable

import numpy as np

from mmprep.media.resize import resized
from mmprep.media.types import Plan, Size

Resize = Callable[[np.ndarray, Size, str], np.ndarray]  # given the pixels, the new size and the filter's name


def render_views(picture: np.ndarray, plan: Plan, resize: Resize = resized) -> np.ndarray:
    """Return uint8 [tiles, H, W, 3] for uint8 [H, W, 3]."""
    after_steps: dict[tuple[Size, ...], np.ndarray] = {(): picture}
    pieces = []
    for view in plan.views:
        for depth, size in enumerate(view.sizes):
            steps = view.sizes[: depth + 1]
            if steps not in after_steps:
                after_steps[steps] = resize(after_steps[steps[:-1]], size, plan.filter)
        pixels = after_steps[view.sizes]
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
