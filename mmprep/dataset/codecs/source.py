"""The source codec stores an image as its file, without its metadata, and with the plan that the loader follows.

Another version of a library may decode or resize otherwise than the build's did. So the item also holds a hash of the
build's pixels, which every load checks, and a few of their values, which tell how large a difference is.
"""

import io
import warnings
from functools import cache
from importlib.metadata import version

import msgspec
import numpy as np
from msgspec import Struct

from mmprep.common.hashing import checksum
from mmprep.dataset.codecs.base import MIN_PSNR, Codec, StoredItem, mean_squared_error, psnr
from mmprep.errors import DatasetError
from mmprep.media.types import Plan

_REVISION = 2
_SAMPLED_VALUES = 256
_GOLDEN_RATIO = 1.618033988749895  # Its multiples spread evenly, and fall in step with no row, tile or channel.
_OVERHEAD_BYTES = _SAMPLED_VALUES + 210


class _SourceItem(Struct, frozen=True, array_like=True):
    plan: Plan
    pixels_checksum: str
    sampled_pixels: bytes
    libraries: str  # those of the build
    file: memoryview
    revision: int = 1  # of the way in which its pixels are made


_decode_item = msgspec.msgpack.Decoder(_SourceItem).decode


class Source(Codec):
    kinds = ()  # The compact store chooses it.
    size_share = 0.1
    keeps_files = True
    has_stable_bytes = False

    def encode(self, data: np.ndarray) -> StoredItem:
        """Without its file, an image stays as it is."""
        return StoredItem(np.ascontiguousarray(data), encoding="raw")

    def encode_item(self, data: np.ndarray, plan: Plan, file: bytes | None) -> StoredItem:
        return self._encode_file(data, plan, file, _REVISION) if file else self.encode(data)

    def _encode_file(self, data: np.ndarray, plan: Plan, file: bytes, revision: int) -> StoredItem:
        from mmprep.media.metadata import without_metadata

        if not (stripped := without_metadata(file)):
            return self.encode(data)
        data = np.ascontiguousarray(data)
        sampled = _sampled_pixels(data).tobytes()
        item = _SourceItem(plan, checksum(data), sampled, _libraries(), memoryview(stripped), revision)
        if stripped != file and not _gives(item, data):
            return self.encode(data)
        return StoredItem(np.frombuffer(msgspec.msgpack.encode(item), np.uint8))

    def decode(self, stored: StoredItem, shape: tuple[int, ...]) -> np.ndarray:
        from mmprep.media.image import IMAGE_FAULTS

        item = _decoded_item(stored)
        try:
            data = _rendered(item)
        except IMAGE_FAULTS as error:
            raise _refusal(f"cannot be decoded ({error})", item) from error
        if data.shape != shape or checksum(data) != item.pixels_checksum:
            sampled_error = mean_squared_error(_sampled_pixels(data), np.frombuffer(item.sampled_pixels, np.uint8))
            if data.shape != shape or psnr(sampled_error) < MIN_PSNR:
                raise _refusal("gives other pixels than it did in the build", item)
            _warn_of_slight_difference(item.libraries)
        return data

    def without_metadata(self, stored: StoredItem, shape: tuple[int, ...]) -> StoredItem | None:
        from mmprep.media.metadata import without_metadata

        item = _decoded_item(stored)
        if without_metadata(file := bytes(item.file)) == file:
            return None
        return self._encode_file(self.decode(stored, shape), item.plan, file, item.revision)

    def expected_bytes(self, plan: Plan, file_bytes: int | None) -> int:
        return plan.nbytes if file_bytes is None else file_bytes + _OVERHEAD_BYTES


def _decoded_item(stored: StoredItem) -> _SourceItem:
    try:
        return _decode_item(stored.tensor.data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DatasetError("A stored image is damaged. Run `mmprep verify`.") from error


def _rendered(item: _SourceItem) -> np.ndarray:
    from mmprep.media.image import open_image, render_image

    if item.revision == 1:
        from mmprep.dataset.codecs.source_revision_1 import render_image
    with open_image(io.BytesIO(item.file)) as picture:
        return np.ascontiguousarray(render_image(picture, item.plan))


def _gives(item: _SourceItem, data: np.ndarray) -> bool:
    from mmprep.media.image import IMAGE_FAULTS

    try:
        return np.array_equal(_rendered(item), data)
    except IMAGE_FAULTS:
        return False


def _sampled_pixels(data: np.ndarray) -> np.ndarray:
    shares = np.arange(1, _SAMPLED_VALUES + 1) * _GOLDEN_RATIO % 1
    return data.reshape(-1)[(shares * data.size).astype(np.int64)]


@cache
def _libraries() -> str:
    return " ".join(f"{name}=={version(name)}" for name in ("pillow", "av", "simplejpeg", "cykooz.resizer"))


def _advice(libraries: str) -> str:
    return (
        f"It was stored with {libraries}, and is loaded with {_libraries()}. If `mmprep verify` finds no damage, "
        "install the build's versions, or build with --set decode.store=raw."
    )


def _refusal(fault: str, item: _SourceItem) -> DatasetError:
    return DatasetError(f"An image that is stored as its file {fault}. {_advice(item.libraries)}")


@cache  # once in a process
def _warn_of_slight_difference(libraries: str) -> None:
    message = f"An image that is stored as its file gives slightly other pixels than in the build. {_advice(libraries)}"
    warnings.warn(message, stacklevel=2)


SOURCE = Source()
