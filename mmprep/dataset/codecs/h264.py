"""The H.264 codec stores an item's frames as one stream of bare packets: 4:4:4, in full range.

Each call has an encoder or a decoder of its own, and starts no thread, so a process may fork at any time. PyAV is
imported only by a call.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING

import numpy as np

from mmprep.dataset.codecs.base import MIN_PSNR, Codec, StoredItem, mean_squared_error, psnr
from mmprep.errors import DatasetError, UsageError
from mmprep.media.types import Plan

if TYPE_CHECKING:
    from av import Packet

_FORMAT = "yuvj444p"  # Halved chroma would cost 7 dB.
# Sampled frames lie far apart in time, so a finer search for motion, or a look ahead, would make them no smaller.
_OPTIONS = {"preset": "superfast", "tune": "psnr,fastdecode", "x264-params": "subme=0:b-adapt=0:scenecut=0"}
_FIRST_QP = 15
_PSNR_PER_QP = 0.7  # Lowering the QP by one gains about this many dB.
_MIN_FRAME_PSNR = 37  # One poor frame must not hide in the mean of many good ones.
_MAX_SIDE = 16_384  # x264's limit
_KEY_FRAME_SHARE = 0.15  # The first frame has no other to draw on.


class H264Codec(Codec):
    kinds = ()  # The compact store chooses it.
    lossy_kinds = ("video",)
    size_share = 0.05
    has_stable_bytes = False

    def encode(self, data: np.ndarray) -> StoredItem:
        """Return a stream that was decoded and found near enough to `data`, or else `data` as it is."""
        qp = _FIRST_QP if max(data.shape[1:3]) <= _MAX_SIDE else 0
        while qp > 0:
            stored = _encode(data, qp)
            shortfall = _psnr_shortfall(stored, data)
            if shortfall <= 0:
                return stored
            qp -= math.ceil(shortfall / _PSNR_PER_QP + 0.5)
        return StoredItem(np.ascontiguousarray(data), encoding="raw")

    def decode(self, stored: StoredItem, shape: tuple[int, ...]) -> np.ndarray:
        return np.ascontiguousarray(self.decode_for_model(stored, shape))

    def decode_for_model(self, stored: StoredItem, shape: tuple[int, ...]) -> np.ndarray:
        """Return [T, H, W, 3] as a view of [T, 3, H, W], which saves joining the channels only to part them again."""
        import av

        count, height, width, _ = shape
        planes, converter = np.empty((count, 3, height, width), np.uint8), RgbConverter(height, width)
        try:
            for target, yuv in zip(planes, _frames(stored, height, width), strict=True):
                converter.write(yuv, target)
        except MemoryError:
            raise
        except (av.FFmpegError, ValueError) as error:
            raise DatasetError(f"A stored video cannot be decoded ({error}). Run `mmprep verify`.") from error
        return planes.transpose(0, 2, 3, 1)

    def expected_bytes(self, plan: Plan, file_bytes: int | None) -> int:
        return round(plan.nbytes * (self.size_share + _KEY_FRAME_SHARE / plan.shape[0]))


def _encode(data: np.ndarray, qp: int) -> StoredItem:
    import av
    from av.video.reformatter import VideoReformatter

    from mmprep.media.pyav_version import SCALES_EXACTLY

    try:
        encoder = av.VideoCodecContext.create("libx264", "w")
    except av.codec.codec.UnknownCodecError:
        raise UsageError(
            "The compact store encodes video with libx264, which this PyAV lacks. Install PyAV's own wheel "
            "(`pip install --force-reinstall --only-binary av av`), or --set decode.store=jpeg."
        ) from None
    encoder.height, encoder.width = data.shape[1:3]
    encoder.pix_fmt, encoder.time_base, encoder.thread_count = _FORMAT, Fraction(1, 25), 1
    encoder.options = _OPTIONS | {"qp": str(qp)}
    convert = partial(VideoReformatter().reformat, format=_FORMAT)
    convert = partial(convert, threads=1) if SCALES_EXACTLY else convert  # An older PyAV starts no thread.
    packets: list[bytes] = []
    for number, pixels in enumerate(data):
        frame = convert(av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24"))
        frame.pts = number
        packets += map(bytes, encoder.encode(frame))
    packets += map(bytes, encoder.encode(None))
    return StoredItem(np.frombuffer(b"".join(packets), np.uint8), list(accumulate(map(len, packets))))


def _frames(stored: StoredItem, height: int, width: int) -> Iterator[list[np.ndarray]]:
    """Yield the Y, U and V planes of each frame of the stream."""
    import av

    decoder = av.VideoCodecContext.create("h264", "r")
    decoder.thread_count = 1
    decoder.options = {"err_detect": "explode"}  # By default it would paint over damage.
    packets = (_packet(stored.tensor[start:end]) for start, end in pairwise([0, *stored.frame_ends]))
    for packet in chain(packets, [None]):
        for frame in decoder.decode(packet):
            if (frame.height, frame.width, frame.format.name) != (height, width, _FORMAT):
                raise ValueError("a frame has the wrong size or format")
            yield [np.frombuffer(plane, np.uint8).reshape(height, -1)[:, :width] for plane in frame.planes]  # type: ignore[call-overload]


def _packet(data: np.ndarray) -> "Packet":
    import av

    packet = av.Packet(len(data))  # FFmpeg reads past a packet's end, so it needs a padded buffer of its own.
    packet.update(data.tobytes())
    return packet


def _psnr_shortfall(stored: StoredItem, data: np.ndarray) -> float:
    """Return how far the stream, decoded as the loader does it, is below what is asked of it."""
    height, width = data.shape[1:3]
    planes, converter, errors = np.empty((3, height, width), np.uint8), RgbConverter(height, width), []
    for yuv, pixels in zip(_frames(stored, height, width), data, strict=True):
        converter.write(yuv, planes)
        errors.append(mean_squared_error(planes, np.ascontiguousarray(pixels.transpose(2, 0, 1))))
    return max(MIN_PSNR - psnr(sum(errors) / len(errors)), _MIN_FRAME_PSNR - psnr(max(errors)))


H264 = H264Codec()


_BAND_VALUES = 1 << 16  # So many of a plane are converted at a time, while they are in the processor's cache.
_SHIFT = 7  # The weights are in 128ths, which keeps every sum within int16.
_HALF = 1 << _SHIFT - 1
_V_IN_RED, _U_IN_GREEN, _V_IN_GREEN, _U_IN_BLUE = 179, -44, -91, 227


class RgbConverter:
    """This converts frames of one size. Unlike swscale, it leaves the channels apart, as a model's inputs want them."""

    def __init__(self, height: int, width: int) -> None:
        self._rows = min(max(_BAND_VALUES // width, 1), height)
        self._scratch = np.empty((7, self._rows, width), np.int16)
        self._scratch[5], self._scratch[6] = 0, 255  # NumPy compares with an array much faster than with a number.

    def write(self, yuv: Sequence[np.ndarray], target: np.ndarray) -> None:
        """Fill uint8 [3, H, W] from three planes of uint8 [H, W]."""
        for top in range(0, target.shape[1], self._rows):
            red, green, blue = target[:, top : top + self._rows]
            y, u, v, total, term, black, white = self._scratch[:, : len(red)]
            y[...], u[...], v[...] = (plane[top : top + self._rows] for plane in yuv)
            u -= 128
            v -= 128
            for channel, chroma, weight in ((red, v, _V_IN_RED), (green, u, _U_IN_GREEN), (blue, u, _U_IN_BLUE)):
                np.multiply(chroma, weight, out=total)
                if channel is green:
                    total += np.multiply(v, _V_IN_GREEN, out=term)
                total += _HALF
                total >>= _SHIFT
                total += y
                channel[...] = np.minimum(np.maximum(total, black, out=total), white, out=total)
