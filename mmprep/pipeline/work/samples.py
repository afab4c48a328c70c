"""The bucket stage makes the samples, which are the candidates that are left. The pack stage puts each into a pack."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from mmprep.common.arrays import ranges, windows

_PACKS_AT_ONCE = 1024


@dataclass(frozen=True)
class Assignment:
    """This says which samples share a pack. Packs are numbered block by block."""

    members: np.ndarray  # the samples, pack by pack
    offsets: np.ndarray  # Pack n holds members[offsets[n] : offsets[n + 1]].
    block_offsets: np.ndarray  # Block n has the packs from [n] to [n + 1].

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def samples_of(self, packs: np.ndarray) -> np.ndarray:
        """Return the samples of some packs, pack by pack."""
        return self.members[ranges(self.offsets[packs], self.offsets[packs + 1] - self.offsets[packs])]

    @property
    def first_samples(self) -> np.ndarray:
        """A pack's first sample has the split, the group and the bucket of them all."""
        return self.members[self.offsets[:-1]]

    def reduced(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Return the sum, or the largest, within each pack of a value that each sample has."""
        results = np.empty(len(self), np.result_type(values, np.int64))
        for window in windows(len(self), _PACKS_AT_ONCE):
            bounds = self.offsets[window.start : window.stop + 1]
            own = values[self.members[bounds[0] : bounds[-1]]].astype(results.dtype)
            results[window] = operation.reduceat(own, bounds[:-1] - bounds[0])
        return results

    def sums(self, values: np.ndarray) -> np.ndarray:
        return self.reduced(np.add, values)


@dataclass(frozen=True)
class Repeated:
    """One sample stands in the manifests several times. The places are files and lines."""

    copies: int
    first: str
    second: str


@dataclass(frozen=True)
class Duplicates:
    count: int = 0  # of the samples that repeat an earlier one, whether they are kept or not
    most_repeated: tuple[Repeated, ...] = ()
    validation_example: str | None = None  # of a training sample that was left out

    def as_counts(self) -> dict[str, Any]:
        """Return these facts under their keys in dataset.json and in a build's summary."""
        return {
            "duplicates": self.count,
            "most_repeated": list(map(asdict, self.most_repeated)),
            "in_validation_example": self.validation_example,
        }


@dataclass(frozen=True)
class Samples:
    """Each array has a value for each sample, in manifest order."""

    candidates: np.ndarray
    lengths: np.ndarray
    visual_tokens: np.ndarray
    splits: np.ndarray  # 0 for train, 1 for validation
    groups: np.ndarray  # a place in `group_names`
    group_names: list[str]
    sources: np.ndarray  # numbered in the order of the manifests
    repeats: np.ndarray  # how often it comes in an epoch
    source_weights: np.ndarray | None  # the `loss_weight` of each source; None if no token has a loss weight
    buckets: np.ndarray  # Samples of different buckets never share a pack.
    batches: Assignment | None  # set for the padded layout
    histogram: list[dict[str, Any]]
    padding: float | None  # its share of the batches, in the unit of `bucket.by`
    duplicates: Duplicates
    room: np.ndarray | None = None  # the tokens of each one's padded rows, if a sample has several
    is_split: bool = False  # whether anything was to be held out

    def __len__(self) -> int:
        return len(self.candidates)


@dataclass(frozen=True)
class Packs(Assignment):
    order: np.ndarray  # the packs as the dataset numbers them, the train split's first. A repeated one recurs.
    blocks: list[np.ndarray]  # the packs of each block, in the order that they lie in its shards
    slots: int  # tokens and padding together
