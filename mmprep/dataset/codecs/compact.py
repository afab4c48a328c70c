"""The compact store chooses a codec for each item, and keeps the item raw where none makes it smaller."""

from dataclasses import replace

import numpy as np

from mmprep.dataset.codecs.base import StoredItem
from mmprep.dataset.codecs.flac import FLAC
from mmprep.dataset.codecs.h264 import H264
from mmprep.dataset.codecs.raw import Raw
from mmprep.dataset.codecs.source import SOURCE
from mmprep.media.types import Plan

# Pillow's guard against decompression bombs stays on in a loader, and this is within its default.
_MAX_SOURCE_PIXELS = 1 << 26


class Compact(Raw):
    """No item has this codec's name for its encoding: each has that of the codec which was chosen."""

    lossy_kinds = ("video",)
    keeps_files = True
    has_stable_bytes = False

    def encode_item(self, data: np.ndarray, plan: Plan, file: bytes | None) -> StoredItem:
        if file is not None:
            encoding, stored = "source", SOURCE.encode_item(data, plan, file)
        elif plan.kind == "video":
            encoding, stored = "h264", H264.encode(data)
        elif plan.kind == "audio":
            encoding, stored = "flac", FLAC.encode_item(data, plan, None)
        else:
            encoding, stored = "raw", self.encode(data)
        if stored.encoding == "raw" or stored.tensor.nbytes >= data.nbytes:
            encoding, stored = "raw", self.encode(data)
        return replace(stored, encoding=encoding)

    def wants_file(self, plan: Plan, file_bytes: int) -> bool:
        height, width = plan.source_size
        return file_bytes < plan.nbytes and height * width <= _MAX_SOURCE_PIXELS

    def expected_bytes(self, plan: Plan, file_bytes: int | None) -> int:
        if plan.kind != "image":
            return (H264 if plan.kind == "video" else FLAC).expected_bytes(plan, None)
        if file_bytes is not None and self.wants_file(plan, file_bytes):
            return min(SOURCE.expected_bytes(plan, file_bytes), plan.nbytes)
        return plan.nbytes


COMPACT = Compact()
