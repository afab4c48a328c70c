"""Frames from PyAV: in order from the start, or sparsely."""

from collections.abc import Container, Iterator, Sequence
from itertools import chain, pairwise

import av
import av.filter
import numpy as np
from av.container import InputContainer

from mmprep.media.container import damaged
from mmprep.media.types import FrameTable, unpack_integers
from mmprep.media.video.damage import checked_frames


class OutOfStep(Exception):
    """The stream did not give what its frame table promised."""


def frames_in_order(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Yield every frame. Errors before the first keyframe are let pass: a recording may begin within a GOP."""
    count, start = 0, None
    for packet in container.demux(stream):
        if not packet.size and packet.dts is not None:
            continue  # A dropped frame. An empty packet would end the decoder.
        start = packet if start is None and packet.is_keyframe else start
        try:
            frames = checked_frames(stream.codec_context, packet)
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
    container: InputContainer,
    stream: av.VideoStream,
    wanted: Sequence[int],
    table: FrameTable | None,
    *,
    deinterlace: bool = False,
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield the `wanted` frames (sorted, distinct), counting from the start."""
    pts = None if table is None or table.from_index else unpack_integers(table.pts)
    left, frames = set(wanted), frames_in_order(container, stream)
    for index, frame in enumerate(deinterlaced(frames, left) if deinterlace else frames):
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
            yield from checked_frames(decoder, packet)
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


def deinterlaced(frames: Iterator[av.VideoFrame], wanted: Container[int]) -> Iterator[av.VideoFrame]:
    """Yield every frame of a stream, with those that are `wanted` deinterlaced.

    An interlaced frame holds two moments, in alternate lines. FFmpeg's bwdif makes a whole picture of the first.
    """
    previous = None
    for index, (frame, following) in enumerate(pairwise(chain(frames, [None]))):
        assert frame is not None
        yield _filtered(previous, frame, following) if index in wanted and frame.interlaced_frame else frame
        previous = frame


def _filtered(previous: av.VideoFrame | None, frame: av.VideoFrame, following: av.VideoFrame | None) -> av.VideoFrame:
    """The filter looks at both neighbours. Each frame gets a new one, since a broadcast may change its size."""
    layout = _layout(frame)
    before, after = ([each] if each is not None and _layout(each) == layout else [] for each in (previous, following))
    graph = av.filter.Graph()
    graph.threads = 1
    source, bwdif = graph.add("buffer", f"{layout}:time_base=1/1"), graph.add("bwdif", "mode=send_frame")
    graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
    for each in (*before, frame, *after, None):
        graph.vpush(each)
    for _ in before:
        graph.vpull()
    return graph.vpull()


def _layout(frame: av.VideoFrame) -> str:
    size, colours = f"{frame.width}x{frame.height}", f"colorspace={frame.colorspace}:range={frame.color_range}"
    return f"video_size={size}:pix_fmt={frame.format.name}:{colours}"
