"""A media item ↔ the tensor that stores it."""

import io
from itertools import accumulate, pairwise

import numpy as np

_JPEG_QUALITY = 97  # At 95 the most detailed footage falls under 40 dB.


def encode(data: np.ndarray, encoding: str) -> tuple[np.ndarray, list[int]]:
    """Return the tensor, and for JPEG where each frame ends in it."""
    if encoding == "raw":
        return np.ascontiguousarray(data), []
    from PIL import Image

    frames = []
    for frame in data:
        Image.fromarray(frame).save(buffer := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        frames.append(buffer.getvalue())
    return np.frombuffer(b"".join(frames), np.uint8), list(accumulate(map(len, frames)))


def decode(stored: np.ndarray, *, encoding: str, shape: tuple[int, ...], frame_ends: list[int]) -> np.ndarray:
    """`stored` is the tensor's bytes. Sound comes back as float32, from -1 to 1."""
    if len(shape) == 1:
        return stored.view(np.int16) / np.float32(32768)
    if encoding == "raw":
        return stored.reshape(shape)
    from PIL import Image

    data = np.empty(shape, np.uint8)
    for number, (start, end) in enumerate(pairwise([0, *frame_ends])):
        data[number] = np.asarray(Image.open(io.BytesIO(stored[start:end].data), formats=["JPEG"]))
    return data
