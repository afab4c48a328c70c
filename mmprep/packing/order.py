"""Seeded order that is the same on every machine and with every version of NumPy."""

import numpy as np

from mmprep.common.hashing import key_of

_BLOCK = 1 << 15  # small enough to stay in the processor's cache
_LEAST_RANDOM_BITS = 24


def permutation(count: int, *seed: object) -> np.ndarray:
    """Return 0 to `count` - 1 in an order that depends on `seed` alone."""
    return shuffled_within(np.zeros(count, np.uint8), *seed)


def shuffled_within(classes: np.ndarray, *seed: object) -> np.ndarray:
    """Return the order that sorts small whole numbers, with ties in seeded random order.

    Each place's class, a SplitMix64 hash and the place itself go into one 64-bit key. Sorting those is ten times as
    fast as `argsort`.
    """
    place_bits, class_bits = len(classes).bit_length(), int(classes.max(initial=0)).bit_length()
    if class_bits and 64 - place_bits - class_bits < _LEAST_RANDOM_BITS:
        return by_length(classes, *seed)
    start, keys = np.uint64(int.from_bytes(key_of(*seed)[:8])), np.arange(len(classes), dtype=np.uint64)
    for at in range(0, len(keys), _BLOCK):
        block = keys[at : at + _BLOCK]
        hashes = block * np.uint64(0x9E3779B97F4A7C15) + start
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            hashes ^= hashes >> shift
            hashes *= np.uint64(factor)
        block |= hashes >> (class_bits + place_bits) << place_bits
        if class_bits:
            block |= classes[at : at + _BLOCK].astype(np.uint64) << (64 - class_bits)
    keys.sort()
    keys &= np.uint64((1 << place_bits) - 1)
    return keys.view(np.int64)


def by_length(lengths: np.ndarray, *seed: object) -> np.ndarray:
    """Return the order that sorts `lengths`, with ties in seeded random order."""
    shuffled = permutation(len(lengths), *seed)
    return shuffled[np.argsort(lengths[shuffled], kind="stable")]


def inverse(order: np.ndarray) -> np.ndarray:
    """Return the place that each number has in `order`: for the order 2 0 1, that is 1 2 0."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


def grouped(labels: np.ndarray) -> np.ndarray:
    """Return the stable order that sorts whole numbers from 0 to 2**31, by sorting keys of a label and its place."""
    keys = labels.astype(np.int64)
    keys <<= 32
    for at in range(0, len(keys), _BLOCK):
        keys[at : at + _BLOCK] |= np.arange(at, min(at + _BLOCK, len(keys)))
    keys.sort()
    keys &= (1 << 32) - 1
    return keys


def members(labels: np.ndarray) -> list[np.ndarray]:
    """Return the places of each distinct label, in the labels' order."""
    order = grouped(labels)
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(labels) else []
