"""Frame counts and sizes for the Qwen-VL models. They equal those of qwen-vl-utils."""

import math

from mmprep.codes import Reason
from mmprep.config.recipe import VideoSettings
from mmprep.errors import RowError
from mmprep.media.types import Size

MAX_ASPECT_RATIO = 200
MAX_FRAME_TOKENS = 768


def fit_to_grid(size: Size, *, unit: int, min_pixels: float, max_pixels: float) -> Size:
    """Return the nearest size whose sides are multiples of `unit` and whose area is within the limits."""
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise RowError(
            Reason.MEDIA_SHAPE,
            f"{size[1]}×{size[0]} is thinner than 1 to {MAX_ASPECT_RATIO}, which the model refuses. Crop or pad it.",
        )
    area = size[0] * size[1]
    cells = [max(1, round(side / unit)) for side in size]
    if cells[0] * cells[1] * unit**2 > max_pixels:
        shrink = math.sqrt(area / max_pixels)
        cells = [math.floor(side / shrink / unit) for side in size]
        if min(cells) == 0:  # The reference fails here. One side takes one cell, and the other what is left.
            cells = [max(1, min(count, int(max_pixels // unit**2))) for count in cells]
    elif cells[0] * cells[1] * unit**2 < min_pixels:
        grow = math.sqrt(min_pixels / area)
        cells = [math.ceil(side * grow / unit) for side in size]
    return cells[0] * unit, cells[1] * unit


def frame_count(*, frames: int, fps: float, settings: VideoSettings, step: int) -> tuple[int, float]:
    """Return how many frames to take, a multiple of `step`, and how many the settings ask for."""
    most = (settings.max_frames or frames) // step * step
    if settings.num_frames is not None:
        asked: float = round(settings.num_frames / step) * step
    else:
        asked = max(frames / fps * (settings.fps or 0), math.ceil((settings.min_frames or 1) / step) * step)
    return max(step, math.floor(min(asked, most, frames) / step) * step), asked


def frame_pixel_limits(*, count: int, settings: VideoSettings, step: int, cell: int) -> tuple[float, float]:
    """Return the least and the most pixels for each of `count` frames. `cell` is the pixels of one token."""
    least = settings.min_pixels or cell
    share = (settings.total_pixels or math.inf) / count * step
    most = min(max(min(MAX_FRAME_TOKENS * cell, share), int(least * 1.05)), settings.max_pixels or math.inf)
    return least, most
