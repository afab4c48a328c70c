"""Opening a file with FFmpeg so that it can read that file and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer
from av.stream import Disposition

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.content import open_media
from mmprep.io.limits import MAX_VIDEO_PIXELS, check_frame_size
from mmprep.io.retry import describe, is_transient
from mmprep.io.types import MediaFile
from mmprep.media.pyav_version import ANY_TAGS

# Self-contained formats only. Playlists (hls, dash, concat, sdp) name other files and hosts.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,nut,ivf,rm,dv,yuv4mpegpipe,h264,hevc,m4v,obu,av1,h263,"
    "vc1,mjpeg,wtv,swf,wav,w64,flac,mp3,aac,ac3,eac3,aiff,au,caf,amr,wv,ape,nistsphere"
)
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}


class _Nameless:
    """A stream without its file name, so that its bytes alone decide the format."""

    name = "media"

    def __init__(self, stream: object) -> None:
        self.read, self.seek, self.tell = (getattr(stream, method) for method in ("read", "seek", "tell"))


@contextmanager
def open_container(file: MediaFile, *, quick: bool = False) -> Iterator[InputContainer]:
    """Open `file`. A permanent FFmpeg error, here or in the block, becomes a `RowError`.

    FFmpeg decodes some frames to learn about the streams. `quick` spares that, for a file that is probed already.
    """
    options = _OPTIONS | ({"codec_whitelist": "none"} if quick else {})
    with open_media(file) as stream:
        try:
            container = av.open(_Nameless(stream), "r", container_options=options, **ANY_TAGS)
        except (av.FFmpegError, OSError) as error:
            # What the stream raised passes as it is. FFmpeg's own EIO here only means that the file ended.
            if not isinstance(error, av.FFmpegError) or isinstance(error, BlockingIOError | MemoryError):
                raise
            raise RowError(
                Reason.MEDIA_UNREADABLE,
                f"it is cut off, or not {file.kind} in a known format ({describe(error)}). Replace the file.",
            ) from error
        with container:
            try:
                yield container
            except av.FFmpegError as error:
                if is_transient(error):
                    raise
                raise damaged(describe(error)) from error


def damaged(cause: str) -> RowError:
    return RowError(Reason.MEDIA_DAMAGED, f"the file is damaged or cut off ({cause}). Replace it, or encode it again.")


def video_stream(container: InputContainer, *, threads: int = 1) -> av.VideoStream:
    """Return the best stream that is not cover art, with a decoder that reports damage and does not conceal it."""
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise RowError(Reason.MEDIA_UNREADABLE, "it has no video stream (cover art is not one). Name a video file.")
    best = container.streams.best("video")
    stream = next((stream for stream in streams if best is not None and stream.index == best.index), streams[0])
    decoder = stream.codec_context
    if decoder is None:
        raise RowError(Reason.MEDIA_UNREADABLE, "there is no decoder for its codec. Encode it again, as H.264.")
    check_frame_size((decoder.height, decoder.width), MAX_VIDEO_PIXELS)
    decoder.options = {"err_detect": "crccheck+explode", "max_pixels": str(2 * MAX_VIDEO_PIXELS)}
    decoder.thread_count = threads
    # FFV1 only logs a wrong checksum, which is heard only from the calling thread.
    decoder.thread_type = "NONE" if threads == 1 else "SLICE" if decoder.name == "ffv1" else "AUTO"
    return stream
