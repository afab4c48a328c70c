"""The bucket stage makes the samples: the entries that are left, and which of them may share a pack."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Deal:
    """This says which samples share a pack. Packs are numbered block by block."""

    pack_of_sample: np.ndarray  # -1 for one that is dropped
    block_offsets: np.ndarray  # Block n has the packs from [n] to [n + 1].

    def __len__(self) -> int:
        return int(self.block_offsets[-1])


@dataclass(frozen=True)
class Samples:
    """Each array has a value for each sample, in manifest order."""

    entries: np.ndarray
    lengths: np.ndarray
    visual_tokens: np.ndarray
    splits: np.ndarray  # 0 for train, 1 for validation
    groups: np.ndarray  # a place in `group_names`
    group_names: list[str]
    buckets: np.ndarray  # Samples of different buckets never share a pack.
    batches: Deal | None  # set for the padded layout
    histogram: list[dict[str, Any]]
    padding: float | None  # its share of the batches, in the unit of `bucket.by`
    room: np.ndarray | None = None  # the tokens of each one's padded rows, if a sample has several

    def __len__(self) -> int:
        return len(self.entries)
