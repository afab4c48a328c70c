"""Frames from PyAV: in order from the start, or sparsely, and their conversion to the planned size."""

from collections.abc import Iterator, Sequence
from itertools import chain

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from mmprep.media.container import damaged
from mmprep.media.damage import check_payload
from mmprep.media.image import on_white
from mmprep.media.types import FrameTable, Plan, unpack_integers
from mmprep.media.views import render_views

# Without these two flags swscale's output falls to 36 dB against the reference pipeline's.
_ACCURATE = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
# Reference decoders convert to RGB first, repeating chroma samples, where swscale's one step interpolates them.
# That shows at sharp colour edges unless the frame shrinks to this share of its area. Small frames are cheap.
_ONE_STEP_BELOW_AREA = 0.6
_ONE_STEP_FROM_PIXELS = 200_000


class OutOfStep(Exception):
    """The stream did not give what its frame table promised."""


def frames_in_order(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Yield every frame. Errors before the first keyframe are let pass: a recording may begin within a GOP."""
    count, start = 0, None
    for packet in container.demux(stream):
        if not packet.size and packet.dts is not None:
            continue  # A dropped frame. An empty packet would end the decoder.
        start = packet if start is None and packet.is_keyframe else start
        check_payload(stream.codec_context, packet)
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if count or (start is not None and (packet.pts or 0) >= (start.pts or 0)):
                raise
            continue
        for frame in frames:
            if frame.is_corrupt:
                raise damaged(f"frame {count:,} is incomplete")
            count += 1
            yield frame


def sequential_frames(
    container: InputContainer, stream: av.VideoStream, wanted: Sequence[int], table: FrameTable | None
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield the `wanted` frames (sorted, distinct), counting from the start."""
    pts = None if table is None or table.from_index else unpack_integers(table.pts)
    left = set(wanted)
    for index, frame in enumerate(frames_in_order(container, stream)):
        if index in left:
            if pts is not None and frame.pts is not None and frame.pts not in pts[max(index - 16, 0) : index + 17]:
                raise damaged(f"frames are missing before frame {index:,}")
            yield index, frame
            left.remove(index)
            if not left:
                return
    raise damaged(f"it ends before frame {min(left):,}")


def sparse_frames(
    container: InputContainer, stream: av.VideoStream, wanted: Sequence[int], table: FrameTable
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield the `wanted` frames (sorted, distinct), decoding from the keyframe before each. Raises `OutOfStep`."""
    pts, keyframes = unpack_integers(table.pts), unpack_integers(table.keyframe_pts)
    # Going by presentation time, a frame that an open GOP shows before its keyframe falls to the GOP before.
    gops = np.searchsorted(keyframes, pts[list(wanted)], "right") - 1
    for gop in np.unique(gops).tolist():
        targets = {int(pts[index]): index for index in np.asarray(wanted)[gops == gop].tolist()}
        packets = _packets_from(container, stream, keyframes, gop)
        # A keyframe that has the time inferred for it has its number too, whatever the rest of its GOP holds.
        if table.from_index and targets.keys() != {keyframes[gop]}:
            packets = _checked_gop(packets, pts, keyframes, gop)
        try:
            yield from _decode_run(stream, packets, targets, keyframe_pts=int(keyframes[gop]), is_start=gop == 0)
        except av.InvalidDataError as error:
            raise OutOfStep from error


def _packets_from(
    container: InputContainer, stream: av.VideoStream, keyframes: np.ndarray, gop: int
) -> Iterator[av.Packet]:
    """Return the packets from a keyframe on. Some demuxers land late, so earlier places are tried too."""
    goal = int(keyframes[gop])
    for place in [None] if gop == 0 else [goal, int(keyframes[gop - 1]), int(keyframes[0])]:
        if place is not None:
            try:
                container.seek(place, stream=stream)
            except (av.InvalidDataError, av.ArgumentError, av.error.PermissionError) as error:
                raise OutOfStep from error
        packets = (packet for packet in container.demux(stream) if packet.size)
        for packet in packets:
            if packet.pts == goal and packet.is_keyframe:
                return chain([packet], packets)
            if packet.pts is None or packet.pts >= goal:
                break
    raise OutOfStep


def _checked_gop(packets: Iterator[av.Packet], pts: np.ndarray, keyframes: np.ndarray, gop: int) -> Iterator[av.Packet]:
    """Read a GOP's packets, and confirm that their times are those inferred from the index."""
    start = np.searchsorted(pts, keyframes[gop])
    stop = np.searchsorted(pts, keyframes[gop + 1]) if gop + 1 < len(keyframes) else len(pts)
    read = [packet for _, packet in zip(range(stop - start), packets, strict=False)]
    if sorted(packet.pts for packet in read if packet.pts is not None) != pts[start:stop].tolist():
        raise OutOfStep
    return iter(read)


def _may_skip_frames(decoder: av.VideoCodecContext) -> bool:
    if decoder.name == "hevc":
        # With several temporal layers, a "non-reference" frame may be a reference for a higher layer.
        header = decoder.extradata or b""
        return len(header) > 21 and header[0] == 1 and (header[21] >> 3) & 7 == 1
    return decoder.name in ("h264", "mpeg4", "mpeg2video", "mpeg1video")


def _decode_run(
    stream: av.VideoStream, packets: Iterator[av.Packet], targets: dict[int, int], *, keyframe_pts: int, is_start: bool
) -> Iterator[tuple[int, av.VideoFrame]]:
    decoder = stream.codec_context
    may_skip = _may_skip_frames(decoder)

    def decoded() -> Iterator[av.VideoFrame]:
        unfed = set(targets)
        for packet in packets:
            if packet.pts is None or packet.pts < keyframe_pts:
                continue  # It leads an open GOP: it needs the GOP before, and no later frame needs it.
            if may_skip:
                decoder.skip_frame = "DEFAULT" if packet.pts in targets or packet.pts == keyframe_pts else "NONREF"
            check_payload(decoder, packet)
            yield from decoder.decode(packet)
            unfed.discard(packet.pts)
            if not unfed:
                break
        yield from decoder.decode(None)
        decoder.flush_buffers()

    previous, left = None, len(targets)
    for frame in decoded():
        if frame.pts is None or frame.is_corrupt or (previous is not None and frame.pts <= previous):
            raise OutOfStep
        # A container may call a frame a keyframe that the decoder cannot start from.
        if previous is None and not is_start and not (frame.key_frame and frame.pts == keyframe_pts):
            raise OutOfStep
        previous = frame.pts
        if frame.pts in targets:
            left -= 1
            yield targets[frame.pts], frame
    if left:
        raise OutOfStep


def _display_matrix(frame: av.VideoFrame) -> list[int]:
    """Return a, b, c, d: the pixel (x, y) is shown at (a·x + c·y, b·x + d·y)."""
    found = frame.side_data.get("DISPLAYMATRIX")
    return [1, 0, 0, 1] if found is None else np.frombuffer(bytes(found), np.int32)[[0, 1, 3, 4]].tolist()


def is_transposed(frame: av.VideoFrame) -> bool:
    a, b, _, _ = _display_matrix(frame)
    return abs(b) > abs(a)


class FrameRenderer:
    """Turns the frames of one stream into upright, resized RGB."""

    def __init__(self) -> None:
        self._scaler, self._converter = VideoReformatter(), VideoReformatter()
        self._matrix: list[int] | None = None

    def __call__(self, frame: av.VideoFrame, plan: Plan) -> np.ndarray:
        """Return uint8 [tiles, H, W, 3]."""
        self._matrix = self._matrix or _display_matrix(frame)
        view = plan.views[0]
        height, width = view.sizes[0]
        area = frame.height * frame.width
        has_alpha = any(component.is_alpha for component in frame.format.components)
        plain = len(plan.views) == 1 and not has_alpha
        shrinks = area >= _ONE_STEP_FROM_PIXELS and height * width <= area * _ONE_STEP_BELOW_AREA
        if plain and shrinks and not frame.interlaced_frame:  # swscale would scale each field apart.
            if abs(self._matrix[1]) > abs(self._matrix[0]):
                height, width = width, height
            flags = Interpolation[plan.filter.upper()] | _ACCURATE
            # Scaling to planar RGB and interleaving after gives the same pixels in half the time: it has SIMD code.
            frame = self._scaler.reformat(frame, width, height, "gbrp", interpolation=flags, threads=1)
        rgb = self._converter.reformat(frame, format="rgba" if has_alpha else "rgb24", threads=1)
        pixels = self._upright(rgb.to_ndarray(), self._matrix)
        if plain and view.sizes == (pixels.shape[:2],) and view.canvas is None and view.tile is None:
            return pixels[None]
        picture = Image.fromarray(np.ascontiguousarray(pixels))
        return render_views(on_white(picture) if has_alpha else picture, plan)

    @staticmethod
    def _upright(pixels: np.ndarray, matrix: list[int]) -> np.ndarray:
        a, b, c, d = matrix
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
