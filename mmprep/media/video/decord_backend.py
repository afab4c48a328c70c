"""The second video backend. It reads in order only: decord's seeking returns wrong frames without an error."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.content import open_media
from mmprep.io.limits import MAX_VIDEO_PIXELS, check_frame_size, check_source_frames
from mmprep.io.retry import describe, is_transient
from mmprep.io.types import MediaFile
from mmprep.media.types import VideoProbe
from mmprep.media.video.probing import rate_and_times

_MAX_FILE_BYTES = 2**31 - 1  # decord takes a file as one buffer.


def is_available() -> bool:
    return find_spec("decord") is not None


@contextmanager
def _reader(file: MediaFile) -> Iterator[Any]:
    import decord

    if file.size > _MAX_FILE_BYTES:
        raise RowError(Reason.MEDIA_UNREADABLE, "it is over 2 GiB, too large for decord. Use the pyav backend.")
    decord.logging.set_level(decord.logging.QUIET)
    with open_media(file) as stream:
        # decord cannot be told which formats to accept. Playlists are text, perhaps behind an ID3 tag.
        head = stream.read(256)
        if b"\0" not in head or head.startswith(b"ID3") or b"c=IN IP" in head:
            raise RowError(Reason.MEDIA_UNREADABLE, "it is not a video container. Replace the file.")
        stream.seek(0)
        try:
            yield decord.VideoReader(stream, num_threads=1, fault_tol=0)
        except (
            decord.DECORDError,
            decord.DECORDLimitReachedError,
            RuntimeError,
            AssertionError,
            StopIteration,
        ) as error:
            if is_transient(error):
                raise
            raise RowError(
                Reason.MEDIA_UNREADABLE, f"decord cannot read it ({describe(error)}). Encode it again."
            ) from error


def probe_video(file: MediaFile) -> VideoProbe:
    with _reader(file) as reader:
        check_source_frames(frames := len(reader))
        size = reader.next().shape[:2]
        check_frame_size(size, MAX_VIDEO_PIXELS)
        times = np.sort(reader.get_frame_timestamp(range(frames))[:, 0].astype(np.float64))
        fps, microseconds, notes = rate_and_times(times if times[0] > -1e9 else None, reader.get_avg_fps())
    return VideoProbe(tuple(size), frames, fps, "decord", microseconds=microseconds, warnings=notes)


def frames(file: MediaFile, wanted: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the `wanted` frames (sorted, distinct)."""
    left = set(wanted)
    with _reader(file) as reader:
        for index in range(wanted[-1] + 1):
            frame = reader.next()
            if index in left:
                yield index, frame.asnumpy()
