"""Seeded order that is the same on every machine and with every version of NumPy."""

import numpy as np

from mmprep.hashing import key_of


def permutation(count: int, *seed: object) -> np.ndarray:
    """Return 0 to `count` - 1 in an order that depends on `seed` alone (SplitMix64, sorted)."""
    start = np.uint64(int.from_bytes(key_of(*seed)[:8]))
    values = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + start
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return np.argsort(values ^ (values >> np.uint64(31)))  # The mix is one to one, so there are no ties.


def by_length(lengths: np.ndarray, *seed: object) -> np.ndarray:
    """Return the order that sorts `lengths`, with ties in seeded random order."""
    shuffled = permutation(len(lengths), *seed)
    return shuffled[np.argsort(lengths[shuffled], kind="stable")]


def members(labels: np.ndarray) -> list[np.ndarray]:
    """Return the places of each distinct label, in the labels' order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(labels) else []
