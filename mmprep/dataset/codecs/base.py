"""The interface of a codec, and the measure of what a lossy one loses."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from mmprep.io.types import Kind
from mmprep.media.types import Plan


@dataclass(frozen=True)
class StoredItem:
    """A media item as it lies in a shard."""

    tensor: np.ndarray  # of the codec's `stored_type`
    frame_ends: list[int] = field(default_factory=list)  # where each frame's bytes end, if the codec needs that
    encoding: str | None = None  # the name of the codec that decodes it, if that is not the one that made it


class Codec(ABC):
    """A codec takes pixels as uint8 [T, H, W, 3] and audio as int16 [samples], and gives the same back."""

    kinds: ClassVar[tuple[Kind, ...]]  # Media of another kind is stored raw.
    size_share: ClassVar[float]  # the expected size, as a share of the raw one
    lossy_kinds: ClassVar[tuple[Kind, ...]] = ()  # These do not come back exactly.
    keeps_files: ClassVar[bool] = False  # whether it may store an image as its file, where that is smaller
    has_stable_bytes: ClassVar[bool] = True  # If not, a fingerprint takes an item's key in place of its bytes.

    @abstractmethod
    def encode(self, data: np.ndarray) -> StoredItem:
        """Return what to store."""

    @abstractmethod
    def decode(self, stored: StoredItem, shape: tuple[int, ...]) -> np.ndarray:
        """Return the item, whose shape is known from its plan. This runs in the loader."""

    def encode_item(self, data: np.ndarray, plan: Plan, file: bytes | None) -> StoredItem:
        """Return what to store, for a codec that needs more than the data. `file` is given if it `wants_file`."""
        return self.encode(data)

    def min_psnr(self, plan: Plan, source_kind: Kind) -> float:
        """Return how near `verify --reference` expects an item's pixels to be to the reference's."""
        if plan.kind in self.lossy_kinds:
            return MIN_PSNR - 5  # The raw frames, from which it keeps `MIN_PSNR`, themselves differ a little.
        return MIN_IMAGE_PSNR if source_kind == "image" else MIN_PSNR

    def without_metadata(self, stored: StoredItem, shape: tuple[int, ...]) -> StoredItem | None:
        """Return what to store in the place of a file that an earlier release kept whole, or None if it is clean."""
        return None

    def wants_file(self, plan: Plan, file_bytes: int) -> bool:
        """Say whether `encode_item` should be given the content of an image's file, which has this size."""
        return False

    def expected_bytes(self, plan: Plan, file_bytes: int | None) -> int:
        """Estimate an item's stored size. `file_bytes` is given for an image, if the codec `keeps_files`."""
        return round(plan.stored_nbytes * self.size_share)

    def decode_for_model(self, stored: StoredItem, shape: tuple[int, ...]) -> np.ndarray:
        """Return what the family makes a model's inputs of: by default, the item itself."""
        return self.decode(stored, shape)

    def stored_type(self, dtype: str, shape: tuple[int, ...], nbytes: int) -> tuple[str, tuple[int, ...]]:
        """Return the type and the shape that a shard's header states for a tensor: by default, a flat run of bytes."""
        return "U8", (nbytes,)


MIN_PSNR = 40
MIN_IMAGE_PSNR = 45  # Decoders of video differ in how they make RGB, and those of images hardly do.


def mean_squared_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Compare two uint8 arrays of one shape."""
    distances = np.maximum(ours, theirs)
    distances -= np.minimum(ours, theirs)
    values = distances.reshape(-1).astype(np.float32)
    return float(np.einsum("i,i->", values, values)) / len(values)  # `dot` would start BLAS's threads.


def psnr(squared_error: float) -> float:
    """Return the peak signal-to-noise ratio of a mean squared error."""
    return 10 * math.log10(255**2 / squared_error) if squared_error else math.inf
