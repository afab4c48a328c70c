"""Stored uint8 pixels become a model's input, which is written once into one array."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from msgspec import Struct

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class Normalization(Struct, frozen=True):
    """A model's input is pixel × scale + shift, by channel."""

    scale: tuple[float, ...]
    shift: tuple[float, ...]

    @classmethod
    def from_settings(cls, settings: dict[str, Any], *, mean: Sequence[float], std: Sequence[float]) -> Self:
        rescale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0
        means = np.broadcast_to(settings.get("image_mean", mean) if settings.get("do_normalize", True) else 0.0, 3)
        stds = np.broadcast_to(settings.get("image_std", std) if settings.get("do_normalize", True) else 1.0, 3)
        return cls(tuple((rescale / stds).tolist()), tuple((-means / stds).tolist()))


@dataclass(frozen=True)
class PixelOutput:
    """Whether pixels are normalised or stay uint8, and where their array comes from."""

    normalize: bool = True
    allocate: Callable[[tuple[int, ...], Any], np.ndarray] = np.empty


class PixelWriter:
    """Fills `output`, whose rows each hold three channels one after another.

    Callers hand over small pieces, so that each is converted and normalised while it is in the processor's cache.
    """

    def __init__(self, shape: tuple[int, ...], normalization: Normalization | None, output: PixelOutput) -> None:
        self.output = output.allocate(shape, np.float32 if output.normalize else np.uint8)
        self._rows = self.output.reshape(shape[0], 3, math.prod(shape[1:]) // 3)
        self._next = 0
        self._terms = None
        if output.normalize and normalization is not None:
            self._terms = [_operand(normalization.scale), _operand(normalization.shift)]

    def write(self, piece: np.ndarray) -> None:
        """Append uint8 [rows, 3, values]."""
        target = self._rows[self._next : self._next + len(piece)]
        self._next += len(piece)
        target[...] = piece
        if self._terms is not None:
            target *= self._terms[0]
            target += self._terms[1]


def _operand(by_channel: tuple[float, ...]) -> np.ndarray:
    """Return a term as [3, 1], or as one number if the channels share it, which NumPy applies much faster."""
    values = np.array(by_channel, np.float32)
    return values[0] if len(set(by_channel)) == 1 else values[:, None]


def channels_first(
    stacks: Sequence[np.ndarray], normalization: Normalization | None, output: PixelOutput
) -> np.ndarray:
    """Join arrays [n, H, W, 3] of one size into [N, 3, H, W]."""
    writer = PixelWriter((sum(map(len, stacks)), 3, *stacks[0].shape[1:3]), normalization, output)
    for stack in stacks:
        for tile in stack:
            writer.write(tile.reshape(1, -1, 3).swapaxes(1, 2))
    return writer.output
