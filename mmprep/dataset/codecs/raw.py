"""These codecs store an item as it is, so that the loader can map it with no copy."""

from typing import ClassVar

import numpy as np

from mmprep.dataset.codecs.base import Codec, StoredItem
from mmprep.io.types import Kind
from mmprep.media.processed import ProcessedItem


class Raw(Codec):
    kinds: ClassVar[tuple[Kind, ...]] = ("image", "video", "audio")
    size_share = 1.0

    def encode(self, data: np.ndarray) -> StoredItem:
        return StoredItem(np.ascontiguousarray(data))

    def decode(self, stored: StoredItem, shape: tuple[int, ...]) -> np.ndarray:
        return stored.tensor

    def stored_type(self, dtype: str, shape: tuple[int, ...], nbytes: int) -> tuple[str, tuple[int, ...]]:
        return dtype, shape


RAW = Raw()


class Encoded(Raw):
    """This holds what a neural encoder has made. No recipe chooses it: the plan does."""

    kinds = ()
    has_stable_bytes = False  # The last bits depend on the device.


ENCODED = Encoded()


class ProcessedCodec(Codec):
    """The family has made the bytes already. No recipe chooses this codec: the plan does."""

    kinds = ()
    size_share = 1.0

    def encode(self, data: np.ndarray) -> StoredItem:
        return StoredItem(data)

    def decode(self, stored: StoredItem, shape: tuple[int, ...]) -> np.ndarray:
        return ProcessedItem.from_array(stored.tensor).preview.array()

    def decode_for_model(self, stored: StoredItem, shape: tuple[int, ...]) -> np.ndarray:
        return stored.tensor


PROCESSED = ProcessedCodec()
