"""The pack stage puts each sample into a pack."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Packs:
    """Packs are numbered in the order that they are stored, and the train split's come first."""

    pack_of_sample: np.ndarray
    members: np.ndarray  # the samples, pack by pack
    offsets: np.ndarray  # Pack n holds members[offsets[n] : offsets[n + 1]].
    slots: int  # tokens and padding together

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def samples_of(self, packs: slice) -> np.ndarray:
        """Return the samples of a run of packs, pack by pack."""
        return self.members[self.offsets[packs.start] : self.offsets[packs.stop]]

    @property
    def first_samples(self) -> np.ndarray:
        """A pack's first sample has the split, the group and the bucket of them all."""
        return self.members[self.offsets[:-1]]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Return the sum within each pack of a value that each sample has."""
        return np.add.reduceat(values[self.members].astype(np.int64), self.offsets[:-1])
