"""The FLAC codec stores audio without loss, as a FLAC file. PyAV is imported only by a call."""

import io

import numpy as np

from mmprep.dataset.codecs.base import Codec, StoredItem
from mmprep.errors import DatasetError
from mmprep.media.types import Plan

_MIN_SAMPLES = 256  # Fewer would not pay for the file's header.
_MAX_RATE = 65_535  # FLAC can state any rate up to this one.
_ANY_RATE = 16_000


class Flac(Codec):
    kinds = ()  # The compact store chooses it.
    size_share = 0.55
    has_stable_bytes = False

    def encode(self, data: np.ndarray) -> StoredItem:
        return self._checked(data, _ANY_RATE)

    def encode_item(self, data: np.ndarray, plan: Plan, file: bytes | None) -> StoredItem:
        """The file's rate is for other tools to read. The loader takes the plan's."""
        return self._checked(data, min(plan.sample_rate, _MAX_RATE))

    def _checked(self, data: np.ndarray, rate: int) -> StoredItem:
        """Return a file that was decoded and found equal to `data`, or else `data` as it is."""
        data = np.ascontiguousarray(data)
        if len(data) >= _MIN_SAMPLES:
            stored = StoredItem(np.frombuffer(_encode(data, rate), np.uint8))
            decoded = _samples(stored)
            if decoded is not None and np.array_equal(decoded, data):
                return stored
        return StoredItem(data, encoding="raw")

    def decode(self, stored: StoredItem, shape: tuple[int, ...]) -> np.ndarray:
        samples = _samples(stored)
        if samples is None or samples.shape != shape:
            raise DatasetError("Stored audio cannot be decoded. Run `mmprep verify`.")
        return samples


def _encode(data: np.ndarray, rate: int) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", "flac", container_options={"metadata_header_padding": "0"}) as container:
        stream = container.add_stream("flac", rate, format="s16", layout="mono")
        frame = av.AudioFrame.from_ndarray(data[None], "s16", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def _samples(stored: StoredItem) -> np.ndarray | None:
    """Return the file's samples, or None if it is damaged."""
    import av

    try:
        with av.open(io.BytesIO(stored.tensor.data), "r", "flac") as container:
            decoder = container.streams.audio[0].codec_context
            decoder.thread_count, decoder.options = 1, {"err_detect": "crccheck+explode"}
            return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    except MemoryError:
        raise
    except (av.FFmpegError, ValueError, IndexError):
        return None


FLAC = Flac()
