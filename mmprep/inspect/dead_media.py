"""Media that gives a model nothing to learn from: blank pictures, frozen videos and silence."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow.compute as pc
from PIL import Image

from mmprep.common.arrays import to_numpy
from mmprep.dataset.reader import Reader
from mmprep.media.frames import plain_frames
from mmprep.models.base import Item
from mmprep.packing.order import permutation

Fault = Literal["blank", "frozen", "silent"]

_MOST_ITEMS = 200_000
_MOST_DECODED_BYTES = 1 << 33  # of the items that must be fetched or decoded whole; raw ones are only glanced at
_BLOCK = 8  # Frames are compared by the means of blocks with this side, which evens out a codec's noise.
_TOLERANCE = 6  # of 255
_SILENCE = 1e-3  # of full scale: -60 dB


@dataclass(frozen=True)
class DeadMedia:
    items: dict[Fault, list[int]]  # each by its first row in the media table
    checked: int
    total: int


def find_dead_media(reader: Reader, on_item: Callable[[int, Item], None] = lambda *_: None) -> DeadMedia:
    """Look at every item, or in a very large dataset at a seeded choice of them. `on_item` is shown each too."""
    rows, chosen, room = reader.items.distinct[0], [], _MOST_DECODED_BYTES
    if reader.family.encoders:  # Codes and latents show nothing by themselves.
        rows = rows[~to_numpy(pc.match_substring(reader.distinct_items(["plan"])["plan"], '"encoded":{'))]
    for number in rows[permutation(len(rows), "dead media")[:_MOST_ITEMS]].tolist():
        for tensor in reader.stored_tensors([number]):
            if tensor.encoding != "raw" or reader.is_remote:
                room -= max(tensor.nbytes, math.prod(tensor.shape))
        if room < 0:
            break
        chosen.append(number)
    items: dict[Fault, list[int]] = {}
    for number in sorted(chosen):
        on_item(number, item := reader.media(number))
        if fault := fault_of(item):
            items.setdefault(fault, []).append(number)
    return DeadMedia(items, len(chosen), len(rows))


def fault_of(item: Item) -> Fault | None:
    """Most items are cleared by their first frame and their last."""
    plan, data = item
    if plan.kind == "audio":
        return "silent" if np.abs(data).max(initial=0) < _SILENCE else None
    frames = plain_frames(item)

    def blocks(number: int) -> np.ndarray:
        picture = Image.fromarray(frames.frame(number))
        enlargement = max(picture.size[0] / plan.source_size[1], picture.size[1] / plan.source_size[0], 1)
        return np.asarray(picture.reduce(round(_BLOCK * enlargement)), np.int16)

    def is_flat(means: np.ndarray) -> bool:
        return bool(np.abs(means - means[0, 0]).max() <= _TOLERANCE)

    first, others = blocks(0), range(frames.total - 1, 0, -1)
    is_video = plan.kind == "video" and len(set(plan.frame_indices)) > 1 and frames.total > 1
    is_still = all(np.abs(blocks(number) - first).max() <= _TOLERANCE for number in others)
    if is_flat(first) and (is_still or all(is_flat(blocks(number)) for number in others)):
        return "blank"
    return "frozen" if is_video and is_still else None
