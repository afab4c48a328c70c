"""Stored tiles are put together into whole frames again, and changed frames are cut into tiles."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from mmprep.media.types import Plan, View

Item = tuple[Plan, np.ndarray]  # stored media, as the loader has read it
Change = Callable[[np.ndarray], np.ndarray]  # It is given its own uint8 [frames, H, W, 3], and keeps the shape.


class Frames(NamedTuple):
    total: int
    frame: Callable[[int], np.ndarray]  # uint8 [H, W, 3]
    grid: tuple[int, int] = (1, 1)  # rows and columns of tiles


def detailed_frames(item: Item) -> Frames:
    """Return the frames in the view with the most tiles."""
    return _frames(item, lambda views: max(views, key=lambda view: view.shape[0]), with_padding=True)


def full_frames(item: Item) -> Frames:
    """Return the frames in the view with the most tiles, without any padding."""
    return _frames(item, lambda views: max(views, key=lambda view: view.shape[0]), with_padding=False)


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


def with_changed_frames(item: Item, change: Change) -> Item:
    """Return the item with its whole frames changed. Its other views, such as an overview, are made of those again."""
    plan, data = item
    if len(plan.views) == 1 and plan.views[0].tile is None and plan.views[0].canvas is None:
        return plan, change(data if data.flags.writeable and data.flags.owndata else data.copy())
    from mmprep.media.views import render_views  # Most loaders need no resizer.

    frames, detailed = full_frames(item), max(plan.views, key=lambda view: view.shape[0])
    before = [frames.frame(number) for number in range(frames.total)]
    after = change(np.stack(before))
    if all(map(np.array_equal, before, after)):
        return item
    views = (replace(view, sizes=(after.shape[1:3] if view is detailed else view.sizes[-1],)) for view in plan.views)
    from_whole = replace(plan, views=tuple(views))
    return plan, np.concatenate([render_views(frame, from_whole) for frame in after])
