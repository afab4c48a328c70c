"""These are the tensors that a checkpoint's own processor made of one media item, in the form in which they are stored.

Normalised pixels are turned back into uint8 wherever that loses nothing. Beside the tensors lies a small preview of
the frames, or the waveform, for `show`, the report and `verify`.
"""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

_ROUNDING_TOLERANCE = 2e-3  # of one step of a uint8; float32's rounding stays far below it
_CHUNK = 1 << 17  # So many values are converted at a time, while they are in the processor's cache.
_PREVIEW_SIDES = {"image": 256, "video": 128}


class Quantisation(Struct, frozen=True, array_like=True):
    """A float is its uint8 × scale + shift, with a scale and a shift for each channel.

    In the flattened tensor, the channel changes after every `run` values.
    """

    scale: tuple[float, ...]
    shift: tuple[float, ...]
    run: int


class Tensor(Struct, frozen=True, array_like=True):
    dtype: str  # as the processor gave it
    shape: tuple[int, ...]
    data: memoryview
    quantisation: Quantisation | None = None  # If set, `data` is uint8.
    zeros: memoryview | None = None  # a bit for each value, set where the processor padded with 0 after normalising

    @classmethod
    def of(cls, array: np.ndarray, quantisations: Sequence[Quantisation] = ()) -> "Tensor":
        """Return the array as uint8 by the first of these quantisations that gives it back, or else as it is."""
        flat = np.ascontiguousarray(array).reshape(-1)
        for quantisation in quantisations if array.dtype == np.float32 and array.size else ():
            if found := _quantised(flat, quantisation):
                pixels, is_zero = found
                zeros = None if is_zero is None else np.packbits(is_zero).data
                return cls(array.dtype.name, array.shape, pixels.data, quantisation, zeros)
        return cls(array.dtype.name, array.shape, flat.view(np.uint8).data)

    def equals(self, other: "Tensor") -> bool:
        """Say whether both give the same values, however they are stored."""
        return self.dtype == other.dtype and np.array_equal(self.array(), other.array())

    def array(self) -> np.ndarray:
        if self.quantisation is None:
            return np.frombuffer(self.data, self.dtype).reshape(self.shape)
        self.write_to(target := np.empty(self.shape, np.float32))
        return target

    def write_to(self, target: np.ndarray) -> None:
        """Fill an array of this shape with the processor's values."""
        if self.quantisation is None or not target.flags.c_contiguous:
            target[...] = self.array()
            return
        pixels, flat = np.frombuffer(self.data, np.uint8), target.reshape(-1)
        scale, shift = _terms(self.quantisation)
        for start in range(0, len(flat), len(scale)):
            piece = flat[start : start + len(scale)]
            piece[...] = pixels[start : start + len(scale)]
            piece *= scale[: len(piece)]
            piece += shift[: len(piece)]
        if self.zeros is not None:
            flat[np.unpackbits(np.frombuffer(self.zeros, np.uint8), count=len(flat)).view(bool)] = 0


class ProcessedItem(Struct, frozen=True, array_like=True):
    tensors: dict[str, Tensor]
    preview: Tensor  # uint8 [T, H, W, 3], or int16 [samples]

    def to_array(self) -> np.ndarray:
        return np.frombuffer(msgspec.msgpack.encode(self), np.uint8)

    @staticmethod
    def from_array(stored: np.ndarray) -> "ProcessedItem":
        """Return the item, whose tensors are views of `stored`."""
        return _decode_item(stored.data)


_decode_item = msgspec.msgpack.Decoder(ProcessedItem).decode


def preview_of(data: np.ndarray, kind: str) -> np.ndarray:
    """Return small copies of decoded frames. A waveform stays as it is."""
    if kind not in _PREVIEW_SIDES:
        return data
    from PIL import Image  # A build's driver imports this module, and starts without Pillow.

    factor = math.ceil(max(data.shape[1:3]) / _PREVIEW_SIDES[kind])
    step = max(factor // 2, 1)  # Averaging every pixel of large frames would cost a tenth of a video's time.
    pictures = (Image.fromarray(frame[::step, ::step]).reduce(-(-factor // step)) for frame in data)
    return np.stack([np.asarray(picture) for picture in pictures])


def _terms(quantisation: Quantisation) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the shift for each value of a chunk. A chunk holds all channels equally often."""
    rounds = max(_CHUNK // (quantisation.run * len(quantisation.scale)), 1)
    terms = np.array([quantisation.scale, quantisation.shift], np.float32)
    scale, shift = np.tile(np.repeat(terms, quantisation.run, axis=1), rounds)
    return scale, shift


def _quantised(flat: np.ndarray, quantisation: Quantisation) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Return the values as uint8, and a mask of those that are padding zeros. Return None if that would lose any."""
    scale, shift = _terms(quantisation)
    pixels, is_zero = np.empty(len(flat), np.uint8), None
    for start in range(0, len(flat), len(scale)):
        values = flat[start : start + len(scale)]
        exact = (values - shift[: len(values)]) / scale[: len(values)]
        nearest = np.rint(exact).clip(0, 255)
        is_off = ~(np.abs(exact - nearest) <= _ROUNDING_TOLERANCE)
        if is_off.any():
            if values[is_off].any():
                return None
            is_zero = np.zeros(len(flat), bool) if is_zero is None else is_zero
            is_zero[start : start + len(values)] = is_off
        pixels[start : start + len(values)] = nearest
    return pixels, is_zero
