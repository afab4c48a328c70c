"""The rows of two tables are paired, step by step, by ever weaker signs that they are the same."""

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import one_array, to_numpy


def mixed(*columns: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of some columns of whole numbers."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for values in columns:
        hashes = (hashes + values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def shared_numbers(old: pa.ChunkedArray, new: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Number the values of two columns, so that equal values have equal numbers in both."""
    coded = one_array(pa.chunked_array([*old.chunks, *new.chunks], old.type)).dictionary_encode(null_encoding="encode")
    numbers = to_numpy(coded.indices)
    return numbers[: len(old)], numbers[len(old) :]


class Matching:
    def __init__(self, old_count: int, new_count: int) -> None:
        self.new_of_old, self.old_of_new = np.full(old_count, -1), np.full(new_count, -1)

    def unpaired(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the old rows and the new rows that have no partner so far."""
        return np.flatnonzero(self.new_of_old < 0), np.flatnonzero(self.old_of_new < 0)

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the paired rows, in the order of the new ones."""
        new = np.flatnonzero(self.old_of_new >= 0)
        return self.old_of_new[new], new

    def pair(self, old: np.ndarray, old_keys: np.ndarray, new: np.ndarray, new_keys: np.ndarray) -> None:
        """Pair those of these rows whose keys are equal. Rows with one key are paired in order."""
        _, in_old, in_new = np.intersect1d(_numbered(old_keys), _numbered(new_keys), True, return_indices=True)
        self.new_of_old[old[in_old]], self.old_of_new[new[in_new]] = new[in_new], old[in_old]

    def pair_rest(self, old_keys: np.ndarray, new_keys: np.ndarray) -> None:
        """Pair the rows that are left, given a key for every row."""
        old, new = self.unpaired()
        self.pair(old, old_keys[old], new, new_keys[new])

    def gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """Return for each unpaired row a key of its gap: of the pair before the gap, and of the gap's length."""
        old, new = self.unpaired()
        old_before = _last_paired(self.new_of_old)[old]
        new_before = np.append(self.old_of_new, -1)[_last_paired(self.old_of_new)[new]]  # as an old row, too
        return _with_counts(old_before), _with_counts(new_before)


def _numbered(keys: np.ndarray) -> np.ndarray:
    """Make keys distinct, by mixing in how often each has stood before."""
    order = np.argsort(keys, kind="stable")
    repeats = np.empty(len(keys), np.int64)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return mixed(keys, repeats)


def _last_paired(partners: np.ndarray) -> np.ndarray:
    """Return for each row the last one up to it that has a partner, or -1."""
    return np.maximum.accumulate(np.where(partners >= 0, np.arange(len(partners)), -1))


def _with_counts(values: np.ndarray) -> np.ndarray:
    _, numbers, counts = np.unique(values, return_inverse=True, return_counts=True)
    return mixed(values, counts[numbers])
