"""The pack stage puts each sample into a pack."""

from dataclasses import dataclass

import numpy as np

from mmprep.common.arrays import ranges


@dataclass(frozen=True)
class Packs:
    """Packs are numbered in the order that they are stored, and the train split's come first."""

    pack_of_sample: np.ndarray
    members: np.ndarray  # the samples, pack by pack
    offsets: np.ndarray  # Pack n holds members[offsets[n] : offsets[n + 1]].
    blocks: list[np.ndarray]  # the packs of each block, in the order that they lie in its shards
    slots: int  # tokens and padding together

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def samples_of(self, packs: np.ndarray) -> np.ndarray:
        """Return the samples of some packs, pack by pack."""
        return self.members[ranges(self.offsets[packs], self.offsets[packs + 1] - self.offsets[packs])]

    @property
    def first_samples(self) -> np.ndarray:
        """A pack's first sample has the split, the group and the bucket of them all."""
        return self.members[self.offsets[:-1]]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Return the sum within each pack of a value that each sample has."""
        return np.bincount(self.pack_of_sample, values).astype(np.int64)
