"""An interlaced frame holds two moments, in alternate lines. FFmpeg's bwdif makes a whole picture of the first."""

from collections.abc import Container, Iterator
from itertools import chain, pairwise

import av
import av.filter


def deinterlaced(frames: Iterator[av.VideoFrame], wanted: Container[int]) -> Iterator[av.VideoFrame]:
    """Yield every frame of a stream. Only those whose numbers are `wanted` are worth the filter's time."""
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
