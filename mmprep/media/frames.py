"""Stored tiles are put together into whole frames again, and changed frames are cut into tiles."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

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


def _tiles(item: Item, view: View) -> np.ndarray:
    """Return one view of an item as [frames, rows, tile height, columns, tile width, 3], with no copy."""
    plan, data = item
    counts, (count, tile_height, tile_width) = [each.shape[0] for each in plan.views], view.shape
    first, rows = sum(counts[: plan.views.index(view)]), (view.canvas or view.sizes[-1])[0] // tile_height
    own = data.reshape(-1, sum(counts), tile_height, tile_width, 3)[:, first : first + count]
    return own.reshape(len(own), rows, -1, tile_height, tile_width, 3).swapaxes(2, 3)


def _without_padding(canvases: np.ndarray, view: View) -> np.ndarray:
    (height, width), (own_height, own_width) = canvases.shape[-3:-1], view.sizes[-1]
    top, left = max(height - own_height, 0) // 2, max(width - own_width, 0) // 2
    return canvases[..., top : top + own_height, left : left + own_width, :]


def _frames(item: Item, choose: Callable[[tuple[View, ...]], View], *, with_padding: bool) -> Frames:
    plan, data = item
    if plan.processed is not None:  # Its preview is whole frames already.
        return Frames(len(data), data.__getitem__)
    tiles = _tiles(item, view := choose(plan.views))

    def frame(number: int) -> np.ndarray:
        canvas = tiles[number].reshape(*(view.canvas or view.sizes[-1]), 3)
        return canvas if with_padding else _without_padding(canvas, view)

    return Frames(len(tiles), frame, (tiles.shape[1], tiles.shape[3]))


def with_changed_frames(item: Item, change: Change) -> Item:
    """Return the item with its whole frames changed. Its other views, such as an overview, are made of those again."""
    plan, data = item
    if len(plan.views) == 1 and plan.views[0].tile is None and plan.views[0].canvas is None:
        return plan, change(data if data.flags.writeable and data.flags.owndata else data.copy())
    from mmprep.media.resize import resized  # Most loaders need no resizer.

    detailed = max(plan.views, key=lambda view: view.shape[0])
    tiles = (stored := _tiles(item, detailed)).copy()
    frames = _without_padding(tiles.reshape(len(tiles), *(detailed.canvas or detailed.sizes[-1]), 3), detailed)
    if (changed := change(frames)) is not frames:
        frames[...] = interleaved(changed)
    if are_equal(tiles, stored):
        return item

    result = plan, np.empty_like(data)
    _tiles(result, detailed)[...] = tiles
    for view in (view for view in plan.views if view is not detailed):
        for target, frame in zip(_tiles(result, view), frames, strict=True):
            target[0, :, 0] = resized(frame, view.sizes[-1], plan.filter)
    return result


def interleaved(frames: np.ndarray) -> np.ndarray:
    """Return RGB pixels in C order. NumPy copies a flipped or planar picture far faster a channel at a time."""
    if frames.strides[-2:] == (3, 1):
        return frames
    result = np.empty(frames.shape, np.uint8)
    for channel in range(3):
        result[..., channel] = frames[..., channel]
    return result


def are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    """Compare uint8 arrays of one shape whose last two axes are contiguous, by the widest words that fit."""
    length = one.shape[-2] * one.shape[-1]
    word = np.dtype(f"u{math.gcd(length, 8)}")
    one, other = (each.reshape(*each.shape[:-2], length).view(word) for each in (one, other))
    return np.array_equal(one, other)
