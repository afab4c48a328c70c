"""A stored item is put together again as the whole frames that its tiles were cut from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmprep.media.types import View
from mmprep.models.base import Item


class Frames(NamedTuple):
    total: int
    frame: Callable[[int], np.ndarray]  # uint8 [H, W, 3]
    grid: tuple[int, int] = (1, 1)  # rows and columns of tiles


def detailed_frames(item: Item) -> Frames:
    """Return the frames in the view with the most tiles."""
    return _frames(item, lambda views: max(views, key=lambda view: view.shape[0]), with_padding=True)


def plain_frames(item: Item) -> Frames:
    """Return the frames in the view with the fewest tiles, without any padding."""
    return _frames(item, lambda views: min(views, key=lambda view: view.shape[0]), with_padding=False)


def _frames(item: Item, choose: Callable[[tuple[View, ...]], View], *, with_padding: bool) -> Frames:
    plan, data = item
    if plan.processed is not None:  # Its preview is whole frames already.
        return Frames(len(data), data.__getitem__)
    view, tiles = choose(plan.views), [each.shape[0] for each in plan.views]
    first, (count, tile_height, tile_width) = sum(tiles[: plan.views.index(view)]), view.shape
    height, width = view.canvas or view.sizes[-1]
    rows, columns = height // tile_height, width // tile_width
    own_height, own_width = (height, width) if with_padding else view.sizes[-1]
    top, left = max(height - own_height, 0) // 2, max(width - own_width, 0) // 2

    def frame(number: int) -> np.ndarray:
        own = data[number * sum(tiles) + first :][:count].reshape(rows, columns, tile_height, tile_width, 3)
        whole = own.swapaxes(1, 2).reshape(rows * tile_height, columns * tile_width, 3)
        return whole[top : top + own_height, left : left + own_width]

    return Frames(len(data) // sum(tiles), frame, (rows, columns))
