"""The user's own function changes the pixels of training samples as they are read."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow.compute as pc

from mmprep.common.hashing import key_of
from mmprep.config.checkpoint import find_checkpoint
from mmprep.dataset.reader import Reader
from mmprep.errors import DatasetError
from mmprep.media.frames import Item

AugmentPixels = Callable[[np.ndarray, np.random.Generator], np.ndarray]
Seed = tuple[int, ...]

_HAS_BOXES = r'"(boxes|has_written_boxes)":'  # in a sample's details


class PixelAugmenter:
    def __init__(self, reader: Reader, function: AugmentPixels) -> None:
        family, model = reader.family, reader.version.model
        if family.needs_trial:  # Only its processor knows where the pixels lie in its tensors.
            family = family.in_folder(str(find_checkpoint(str(model.name), pinned=model.commits).folder))
        self._edit, self._function = family.frame_editor(), function

    def __call__(self, items: Sequence[Item], seed: Seed) -> list[Item]:
        """Return one sample's media. Each item gets the same random numbers, so that they still go together."""
        change = partial(self._changed, int.from_bytes(key_of(seed)))
        return [item if item[0].kind in ("audio", "text") else self._edit(item, change) for item in items]

    def _changed(self, seed: int, frames: np.ndarray) -> np.ndarray:
        changed = np.asarray(self._function(frames, np.random.default_rng(seed)))
        if (changed.dtype, changed.shape) != (frames.dtype, frames.shape):
            raise ValueError(
                f"augment_pixels turned {frames.dtype} {list(frames.shape)} into {changed.dtype} "
                f"{list(changed.shape)}; it must keep the type and the shape"
            )
        return changed


def refuse_boxes(reader: Reader) -> None:
    """Raise `DatasetError` if a training sample has boxes or points, which a flip or a crop would make wrong."""
    for part in (part for part in reader.catalog.parts if part.split == "train"):
        samples = reader.catalog.whole(part.samples, ["source", "line", "details"])
        for sample in samples.filter(pc.match_substring_regex(samples["details"], _HAS_BOXES)).to_pylist()[:1]:
            raise DatasetError(
                f"{sample['source']}:{sample['line']} has boxes or points, which augment_pixels may make wrong. If it "
                "only changes colours, set augment_moves_nothing=True. Otherwise build such rows as a dataset of "
                "their own, and mix that in without it."
            )
