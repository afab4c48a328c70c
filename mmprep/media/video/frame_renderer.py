"""A decoded frame becomes upright, resized RGB."""

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from mmprep.media.colours import BT709, BT2020, UNSPECIFIED, Colours
from mmprep.media.image import on_white
from mmprep.media.resize import resized
from mmprep.media.types import Plan
from mmprep.media.views import render_views


def _display_matrix(frame: av.VideoFrame) -> list[int]:
    """Return a, b, c, d: the pixel (x, y) is shown at (a·x + c·y, b·x + d·y)."""
    found = frame.side_data.get("DISPLAYMATRIX")
    return [1, 0, 0, 1] if found is None else np.frombuffer(bytes(found), np.int32)[[0, 1, 3, 4]].tolist()


def is_transposed(frame: av.VideoFrame) -> bool:
    a, b, _, _ = _display_matrix(frame)
    return abs(b) > abs(a)


class FrameRenderer:
    """Serves the frames of one stream.

    Like the reference decoders it converts to RGB first and resizes after. One step from YUV would save a
    millisecond a frame, but it places chroma differently, and falls to 30 dB where colours meet sharply.
    """

    def __init__(self) -> None:
        # Each step has a reformatter of its own, since one that is given another task sets itself up anew.
        self._to_pixels, self._to_deep = VideoReformatter(), VideoReformatter()
        self._matrix: list[int] | None = None

    def __call__(self, frame: av.VideoFrame, plan: Plan) -> np.ndarray:
        """Return uint8 [tiles, H, W, 3]."""
        self._matrix = a, b, c, d = self._matrix or _display_matrix(frame)
        turned = abs(b) > abs(a)
        has_alpha = any(component.is_alpha for component in frame.format.components)
        if plan.to_srgb:
            frame = self._in_srgb(frame, has_alpha)
        elif plan.assume_bt709 and frame.colorspace == UNSPECIFIED:
            frame.colorspace = BT709
        pixels = self._to_pixels.reformat(frame, format="rgba" if has_alpha else "rgb24", threads=1).to_ndarray()
        if has_alpha:
            pixels = np.asarray(on_white(Image.fromarray(np.ascontiguousarray(pixels))))
        if len(plan.views) == 1 and (turned or a < 0 or d < 0):
            pixels = _resized_before_turning(pixels, plan, turned=turned)
        if turned:
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return render_views(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1], plan)

    def _in_srgb(self, frame: av.VideoFrame, has_alpha: bool) -> av.VideoFrame:
        colours = Colours(frame.color_primaries, frame.color_trc)
        if not colours.need_conversion:  # A stream may change its colours.
            return frame
        if frame.colorspace == UNSPECIFIED:
            frame.colorspace = BT2020 if colours.is_hdr or colours.primaries == BT2020 else BT709
        deep = self._to_deep.reformat(frame, format="rgba64le" if has_alpha else "rgb48le", threads=1).to_ndarray()
        pixels = colours.to_srgb(deep[..., :3])
        if has_alpha:
            return av.VideoFrame.from_ndarray(np.dstack([pixels, (deep[..., 3] // 256).astype(np.uint8)]), "rgba")
        return av.VideoFrame.from_ndarray(pixels, "rgb24")


def _resized_before_turning(pixels: np.ndarray, plan: Plan, *, turned: bool) -> np.ndarray:
    """Turning costs more than resizing, so it is done on the smaller picture. The upright width still goes first."""
    height, width = plan.views[0].sizes[0]
    if turned:
        return resized(resized(pixels, (width, pixels.shape[1]), plan.filter), (width, height), plan.filter)
    return resized(pixels, (height, width), plan.filter)
