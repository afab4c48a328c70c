"""A decoded frame becomes upright, resized RGB."""

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from mmprep.media.colours import BT709, BT2020, UNSPECIFIED, Colours
from mmprep.media.image import on_white
from mmprep.media.types import Plan, Size
from mmprep.media.views import PlaneScaler, render_views


def _display_matrix(frame: av.VideoFrame) -> list[int]:
    """Return a, b, c, d: the pixel (x, y) is shown at (a·x + c·y, b·x + d·y)."""
    found = frame.side_data.get("DISPLAYMATRIX")
    return [1, 0, 0, 1] if found is None else np.frombuffer(bytes(found), np.int32)[[0, 1, 3, 4]].tolist()


def is_transposed(frame: av.VideoFrame) -> bool:
    a, b, _, _ = _display_matrix(frame)
    return abs(b) > abs(a)


def _plane(plane: av.video.plane.VideoPlane) -> np.ndarray:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]  # type: ignore[call-overload]


class FrameRenderer:
    """Serves the frames of one stream.

    Like the reference decoders it converts to RGB first and resizes after. One step from YUV would save a
    millisecond a frame, but it places chroma differently, and falls to 30 dB where colours meet sharply.
    """

    def __init__(self) -> None:
        # Each step has a reformatter of its own, since one that is given another task sets itself up anew.
        self._to_full_pixels, self._to_planes, self._to_pixels, self._to_deep = (VideoReformatter() for _ in range(4))
        self._scale = PlaneScaler()
        self._matrix: list[int] | None = None

    def __call__(self, frame: av.VideoFrame, plan: Plan) -> np.ndarray:
        """Return uint8 [tiles, H, W, 3]."""
        self._matrix = a, b, c, d = self._matrix or _display_matrix(frame)
        view, turned = plan.views[0], abs(b) > abs(a)
        has_alpha = any(component.is_alpha for component in frame.format.components)
        if plan.to_srgb:
            frame = self._in_srgb(frame, has_alpha)
        elif plan.assume_bt709 and frame.colorspace == UNSPECIFIED:
            frame.colorspace = BT709
        plain = len(plan.views) == 1 and not has_alpha
        size = (view.sizes[0][1], view.sizes[0][0]) if turned else view.sizes[0]
        if plain and size != (frame.height, frame.width):
            frame = self._resized(frame, size, plan.filter)
        pixels = self._to_pixels.reformat(frame, format="rgba" if has_alpha else "rgb24", threads=1).to_ndarray()
        if turned:
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
        if plain and len(view.sizes) == 1 and view.canvas is None and view.tile is None:
            return pixels[None]
        picture = Image.fromarray(np.ascontiguousarray(pixels))
        return render_views(on_white(picture) if has_alpha else picture, plan)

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

    def _resized(self, frame: av.VideoFrame, size: Size, filter_name: str) -> av.VideoFrame:
        # Straight to planes, swscale leaves the last columns of other widths unset, and treats other formats apart.
        if frame.width % 16 or frame.height % 2 or frame.format.name not in ("yuv420p", "yuvj420p"):
            frame = self._to_full_pixels.reformat(frame, format="rgb24", threads=1)
        full, resized = (
            self._to_planes.reformat(frame, format="gbrp", threads=1),
            av.VideoFrame(size[1], size[0], "gbrp"),
        )
        for source, target in zip(full.planes, resized.planes, strict=True):
            _plane(target)[...] = self._scale(_plane(source), size, filter_name)
        return resized
