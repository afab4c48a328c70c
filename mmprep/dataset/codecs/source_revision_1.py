"""Up to its revision 1, the compact store's images were resized in this way. They must give the pixels that they gave.

libjpeg shrank a large JPEG while decoding it. swscale resized such a draft, and Pillow everything else.
"""

from collections.abc import Sequence

import numpy as np
from av import VideoFrame
from av.video.reformatter import Interpolation
from PIL import Image

from mmprep.media.image import orientation_of, upright_rgb
from mmprep.media.pyav_version import SCALES_EXACTLY
from mmprep.media.types import Plan, Size
from mmprep.media.views import render_views

_DRAFT_MARGIN = 1.35  # A draft has at least this many times the wanted size.

_Box = tuple[float, float, float, float]


def render_image(picture: Image.Image, plan: Plan) -> np.ndarray:
    """Return uint8 [tiles, H, W, 3] of a picture that was just opened."""
    orientation, full_size = orientation_of(picture), picture.size
    height, width = (int(max(view.sizes[0][axis] for view in plan.views) * _DRAFT_MARGIN) for axis in (0, 1))
    draft = picture.draft(None, (height, width) if orientation >= 5 else (width, height))
    rgb = upright_rgb(picture, to_srgb=plan.to_srgb)
    # A side that does not divide by the draft's scale ends in a part of a pixel, which `box` leaves out.
    whole: _Box = (0, 0, *rgb.size)
    box = _upright_box(draft[1], picture.size, orientation) if draft else whole
    takes_swscale = SCALES_EXACTLY and picture.size != full_size and box == whole and len(plan.views) == 1
    decoded = np.asarray(rgb)

    def resize(pixels: np.ndarray, size: Size, filter_name: str) -> np.ndarray:
        is_first_step = pixels is decoded
        if is_first_step and takes_swscale:
            return np.dstack([_with_swscale(np.asarray(plane), size, filter_name) for plane in rgb.split()])
        source, part = (rgb, box) if is_first_step else (Image.fromarray(pixels), None)
        return np.asarray(source.resize(size[::-1], Image.Resampling[filter_name.upper()], part))

    return render_views(decoded, plan, resize)


def _with_swscale(plane: np.ndarray, size: Size, filter_name: str) -> np.ndarray:
    flags = Interpolation[filter_name.upper()] | Interpolation.ACCURATE_RND
    frame = VideoFrame.from_numpy_buffer(plane, "gray")
    return frame.reformat(size[1], size[0], interpolation=flags, threads=1).to_ndarray()


def _upright_box(box: Sequence[float], size: tuple[int, int], orientation: int) -> _Box:
    (width, height), (used_width, used_height) = size, box[2:]
    left, right = (width - used_width, width) if orientation in (2, 3, 7, 8) else (0, used_width)
    top, bottom = (height - used_height, height) if orientation in (3, 4, 6, 7) else (0, used_height)
    return (top, left, bottom, right) if orientation >= 5 else (left, top, right, bottom)
