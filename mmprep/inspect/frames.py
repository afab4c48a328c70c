"""A sample's stored frames are drawn as pictures, with the boxes that the model is given."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmprep.media.types import View
from mmprep.models.base import Item
from mmprep.rows.parsed import Outline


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


_COLOURS = ("#ff3b30", "#00c853", "#40a9ff", "#ffd600", "#e070ff", "#00e5ff")
_POINT_RADIUS = 5
_NAME_CHARACTERS = 40


def draw_outlines(picture: Image.Image, outlines: Sequence[Outline]) -> None:
    """Draw on the picture itself. Boxes of one name have one colour."""
    if not outlines:
        return
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)
    colours: dict[str, str] = {}
    for outline in outlines:
        colour = colours.setdefault(outline.name, _COLOURS[len(colours) % len(_COLOURS)])
        last_pixels = (picture.width - 1, picture.height - 1) * 2
        corners = [round(share * last) for share, last in zip(outline.shares, last_pixels, strict=False)]
        left, top = corners[:2]
        if len(corners) == 2:
            left, top = left - _POINT_RADIUS, top - _POINT_RADIUS
            draw.ellipse((left, top, left + 2 * _POINT_RADIUS, top + 2 * _POINT_RADIUS), colour, "black")
        else:
            draw.rectangle(corners, outline=colour, width=2)
        if name := " ".join(outline.name.split())[:_NAME_CHARACTERS]:
            _, _, width, height = draw.textbbox((2, 0), name, font)
            x, y = max(min(left, picture.width - width - 2), 0), max(top - height - 1, 0)
            draw.rectangle((x, y, x + width + 2, y + height), colour)
            draw.text((x + 2, y), name, "black", font)
