"""The H.264 codec stores an item's frames as one stream of bare packets: 4:4:4, in full range.

Each call has an encoder or a decoder of its own, and starts no thread, so a process may fork at any time. PyAV is
imported only by a call.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from mmprep.errors import DatasetError, UsageError
from mmprep.media.types import Plan
from mmprep.store.codecs.base import Codec, StoredItem
from mmprep.store.codecs.fidelity import MIN_DECIBELS, decibels, mean_squared_error

if TYPE_CHECKING:
    from av import VideoFrame

_FORMAT = "yuvj444p"  # Halved chroma would cost 7 dB.
_OPTIONS = {"preset": "superfast", "tune": "psnr,fastdecode"}
_FIRST_QUANTISER = 15
_DECIBELS_PER_STEP = 0.7  # A step of the quantiser gains about this much.
_MIN_FRAME_DECIBELS = 37  # One poor frame must not hide in the mean of many good ones.
_MAX_SIDE = 16_384  # x264's limit
_KEY_FRAME_SHARE = 0.15  # The first frame has no other to draw on.


class H264Codec(Codec):
    kinds = ()  # The compact store chooses it.
    lossy_kinds = ("video",)
    size_share = 0.05
    has_stable_bytes = False

    def encode(self, data: np.ndarray) -> StoredItem:
        """Return a stream that was decoded and found near enough to `data`, or else `data` as it is."""
        quantiser = _FIRST_QUANTISER if max(data.shape[1:3]) <= _MAX_SIDE else 0
        while quantiser > 0:
            stored = _encode(data, quantiser)
            shortfall = _shortfall_decibels(stored, data)
            if shortfall <= 0:
                return stored
            quantiser -= math.ceil(shortfall / _DECIBELS_PER_STEP + 0.5)
        return StoredItem(np.ascontiguousarray(data), encoding="raw")

    def decode(self, stored: StoredItem, shape: tuple[int, ...]) -> np.ndarray:
        import av

        data = np.empty(shape, np.uint8)
        try:
            for target, frame in zip(data, _frames(stored), strict=True):
                if frame.shape != target.shape:
                    raise ValueError("a frame has the wrong size")
                target[...] = frame
        except MemoryError:
            raise
        except (av.FFmpegError, ValueError) as error:
            raise DatasetError(f"A stored video cannot be decoded ({error}). Run `mmprep verify`.") from error
        return data

    def expected_bytes(self, plan: Plan, file_bytes: int | None) -> int:
        return round(plan.nbytes * (self.size_share + _KEY_FRAME_SHARE / plan.shape[0]))


def _encode(data: np.ndarray, quantiser: int) -> StoredItem:
    import av

    try:
        encoder = av.VideoCodecContext.create("libx264", "w")
    except av.codec.codec.UnknownCodecError:
        raise UsageError(
            "The compact store encodes video with libx264, which this PyAV lacks. Install PyAV's own wheel "
            "(`pip install --force-reinstall --only-binary av av`), or --set decode.store=jpeg."
        ) from None
    encoder.height, encoder.width = data.shape[1:3]
    encoder.pix_fmt, encoder.time_base, encoder.thread_count = _FORMAT, Fraction(1, 25), 1
    encoder.options = _OPTIONS | {"qp": str(quantiser)}
    convert = _converter(_FORMAT)
    packets: list[bytes] = []
    for number, pixels in enumerate(data):
        frame = convert(av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24"))
        frame.pts = number
        packets += map(bytes, encoder.encode(frame))
    packets += map(bytes, encoder.encode(None))
    return StoredItem(np.frombuffer(b"".join(packets), np.uint8), list(accumulate(map(len, packets))))


def _frames(stored: StoredItem) -> Iterator[np.ndarray]:
    """Yield the stream's frames as RGB."""
    import av

    decoder = av.VideoCodecContext.create("h264", "r")
    decoder.thread_count = 1
    decoder.options = {"err_detect": "explode"}  # By default it would paint over damage.
    convert = _converter("rgb24")
    for start, end in pairwise([0, *stored.frame_ends]):
        packet = av.Packet(end - start)  # FFmpeg reads past a packet's end, so it needs a padded buffer of its own.
        packet.update(stored.tensor[start:end].tobytes())
        yield from (convert(frame).to_ndarray() for frame in decoder.decode(packet))
    yield from (convert(frame).to_ndarray() for frame in decoder.decode(None))


def _converter(pixel_format: str) -> Callable[["VideoFrame"], "VideoFrame"]:
    from av.video.reformatter import VideoReformatter

    from mmprep.media.pyav_version import SCALES_EXACTLY

    convert = partial(VideoReformatter().reformat, format=pixel_format)
    return partial(convert, threads=1) if SCALES_EXACTLY else convert  # An older PyAV starts no thread.


def _shortfall_decibels(stored: StoredItem, data: np.ndarray) -> float:
    """Return how far the stream, decoded as the loader does it, is below what is asked of it."""
    errors = [mean_squared_error(*pair) for pair in zip(_frames(stored), data, strict=True)]
    return max(MIN_DECIBELS - decibels(sum(errors) / len(errors)), _MIN_FRAME_DECIBELS - decibels(max(errors)))


H264 = H264Codec()
