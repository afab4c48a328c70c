"""A processor's tensor holds pictures in a layout of its own, as tiles or as patches. Here that layout is learned.

The processor runs on a blank item, and each of its resizes is made to give labels in place of pixels. All else that it
does only moves values about. So the labels in its tensor say which pixel of which picture belongs at each place.
Importing this module imports torch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch.overrides import TorchFunctionMode

from mmprep.common.hashing import checksum
from mmprep.errors import DatasetError, RowError
from mmprep.media.frames import Change, Item, are_equal, interleaved
from mmprep.media.processed import ProcessedItem
from mmprep.media.resize import resized
from mmprep.media.types import Plan, Size
from mmprep.models.processor.facts import ProcessorFacts
from mmprep.models.processor.items import on_media

_KEPT_SIZES, _KEPT_LAYOUTS = 65_536, 64

# This is given a picture's number and its size. It returns a byte for the whole picture, or bytes [3, H, W].
Labels = Callable[[int, Size], np.ndarray | int]


class _Labelling(TorchFunctionMode):
    """Within this, a resize gives labels; or with none, the value of each frame's first pixel."""

    def __init__(self, source: Size, labels: Labels | None) -> None:
        super().__init__()
        self.sizes, self._labels = [source], labels
        self.resizes_parts = False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is not torch.nn.functional.interpolate:
            return function(*arguments, **options or {})
        pictures, size = arguments[0], tuple(options["size"])
        self.resizes_parts |= tuple(pictures.shape[-2:]) not in self.sizes
        self.sizes += [] if size in self.sizes else [size]
        labels = pictures[..., :1, :1] if self._labels is None else self._labels(self.sizes.index(size), size)
        return torch.as_tensor(labels).to(pictures.dtype).expand(*pictures.shape[:-2], *size).contiguous()


class _Picture(NamedTuple):
    """This is one size at which a tensor holds an item's frames. Places count runs of neighbouring values."""

    shape: tuple[int, ...]  # frames, channels, height, width
    run: int
    in_tensor: np.ndarray
    in_picture: np.ndarray  # A pixel may stand in the tensor twice, as a still's does in a patch of two frames.
    readable_at: np.ndarray  # for each run of the picture, one of its places in the tensor
    is_cropped: bool

    def read(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.reshape(-1, self.run).take(self.readable_at, 0).reshape(self.shape)

    def write(self, planes: np.ndarray, tensor: np.ndarray) -> None:
        tensor.reshape(-1, self.run)[self.in_tensor] = planes.reshape(-1, self.run).take(self.in_picture, 0)


@dataclass(frozen=True)
class _Sample:
    """This stands for all the items that have its `key`."""

    key: tuple[Any, ...]
    plan: Plan = field(compare=False)


class FrameEditor:
    """This changes the frames of processed items. It remembers the layouts that it has learned."""

    def __init__(self, family: ProcessorFacts) -> None:
        self._family = family
        self._layout_key = lru_cache(_KEPT_SIZES)(self._find_layout_key)
        self._layout = lru_cache(_KEPT_LAYOUTS)(self._learn_layout)

    def __call__(self, item: Item, change: Change) -> Item:
        plan, stored = item[0], ProcessedItem.from_array(item[1])
        names = [name for name in stored.tensors if name in self._family.pixel_scales]
        if len(names) != 1 or stored.tensors[names[0]].quantisation is None:
            raise self._refusal("does not give its pixels as one tensor of 8-bit values")
        tensor = stored.tensors[names[0]]
        key = self._layout_key(_Sample((plan.kind, plan.shape, plan.processed), plan))
        if key[0] != tensor.shape:
            raise self._refusal("gives another shape than it did in the build")
        largest, *others = self._layout(_Sample(key, plan))

        before = largest.read(np.frombuffer(tensor.data, np.uint8))
        frames = change(before.copy().transpose(0, 2, 3, 1))
        if are_equal(before, planes := np.ascontiguousarray(frames.transpose(0, 3, 1, 2))):
            return item
        largest.write(planes, after := np.frombuffer(tensor.data, np.uint8).copy())
        for picture in others:
            size = picture.shape[2], picture.shape[3]
            smaller = np.stack([resized(frame, size, plan.filter) for frame in interleaved(frames)])
            picture.write(smaller.transpose(0, 3, 1, 2), after)
        return plan, replace(stored, tensors=stored.tensors | {names[0]: replace(tensor, data=after.data)}).to_array()

    def _refusal(self, fault: str) -> DatasetError:
        cause = f"the processor of the model type {self._family.model_type} {fault}"
        return DatasetError(f"augment_pixels cannot be given whole pictures: {cause}. Augment the files instead.")

    def _run(self, plan: Plan, source: np.ndarray | int, labels: Labels | None) -> tuple[np.ndarray, list[Size]]:
        """Return the bytes that the processor makes of labelled frames, and the sizes of the pictures that it made."""
        try:
            with _Labelling((plan.shape[1], plan.shape[2]), labels) as labelling:
                output = on_media(self._family, plan, np.full(plan.shape, source, np.uint8), unscaled=True)
        except RowError as error:
            raise self._refusal("fails where it is not to normalise") from error
        if labelling.resizes_parts:
            raise self._refusal("pads or cuts a picture before it resizes it")
        (pixels,) = (each for name, each in output.tensors.items() if name in self._family.pixel_scales)
        return pixels.to(torch.uint8).numpy(), labelling.sizes

    def _find_layout_key(self, sample: _Sample) -> tuple[Any, ...]:
        """Sources of many sizes have one layout. It is known by the pictures that are made, and by where they lie."""
        numbers, sizes = self._run(sample.plan, 1, lambda number, _: number + 1)
        used = [size for number, size in enumerate(sizes) if number or (numbers == 1).any()]
        return numbers.shape, sample.plan.shape[0], *used, checksum(np.ascontiguousarray(numbers))

    def _learn_layout(self, sample: _Sample) -> list[_Picture]:
        """Return the pictures that a tensor holds, the largest first."""
        plan = sample.plan
        numbers, sizes = self._run(plan, 0, lambda number, _: number)
        complements, _ = self._run(plan, 255, lambda number, _: 255 - number)
        # Padding has one value in both runs, and twice a number is never 255.
        places = np.flatnonzero(numbers.astype(np.int16) + complements == 255)
        numbers = numbers.reshape(-1)[places]
        used = np.unique(numbers).tolist()
        if not used or used[-1] >= len(sizes):
            raise self._refusal("changes its pixels in other ways than by resizing")

        def digits(shift: int) -> Labels:
            return lambda _, size: (np.arange(3 * math.prod(size)) >> shift).astype(np.uint8).reshape(3, *size)

        frames, pixels = np.zeros(len(places), np.int64), np.zeros(len(places), np.int64)
        for shift in _shifts(plan.shape[0]):
            source = (np.arange(plan.shape[0]) >> shift).astype(np.uint8)[:, None, None, None]
            frames |= self._run(plan, source, None)[0].reshape(-1)[places].astype(np.int64) << shift
        for shift in _shifts(max(3 * math.prod(sizes[number]) for number in used)):
            of_source = np.moveaxis(np.asarray(digits(shift)(0, sizes[0])), 0, -1) if 0 in used else 0
            pixels |= self._run(plan, of_source, digits(shift))[0].reshape(-1)[places].astype(np.int64) << shift

        pictures = [
            _picture((plan.shape[0], 3, *sizes[number]), frames[own], pixels[own], places[own], complements.size)
            for number, own in ((number, numbers == number) for number in used)
        ]
        whole = [picture for picture in pictures if picture and (len(pictures) == 1 or not picture.is_cropped)]
        if len(whole) < len(pictures):
            raise self._refusal("keeps no whole picture in its tensor")
        return sorted(whole, key=lambda picture: -math.prod(picture.shape))


def _shifts(count: int) -> range:
    """Return the shifts that give each byte of the numbers below `count`."""
    return range(0, (count - 1).bit_length(), 8)


def _picture(
    shape: tuple[int, ...], frames: np.ndarray, pixels: np.ndarray, places: np.ndarray, tensor_size: int
) -> _Picture | None:
    """Return where a picture lies, given each place's frame and pixel. Return None unless they fill a rectangle."""
    if frames.max() >= shape[0] or pixels.max() >= math.prod(shape[1:]):
        return None
    channels, rows, columns = np.unravel_index(pixels, shape[1:])
    rows, columns = rows - rows.min(), columns - columns.min()
    kept = (*shape[:2], int(rows.max()) + 1, int(columns.max()) + 1)
    own = np.ravel_multi_index((frames, channels, rows, columns), kept)

    starts = np.flatnonzero(np.append(True, (np.diff(own) != 1) | (np.diff(places) != 1)))
    run = int(np.gcd.reduce(np.concatenate([starts, own[starts], places[starts], [len(own), tensor_size, kept[3]]])))
    in_tensor, in_picture = ((each[::run] // run).astype(np.int32) for each in (places, own))
    readable_at = np.full(math.prod(kept) // run, -1, np.int32)
    readable_at[in_picture] = in_tensor
    return None if readable_at.min() < 0 else _Picture(kept, run, in_tensor, in_picture, readable_at, kept != shape)
