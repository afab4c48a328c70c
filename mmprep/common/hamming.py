"""Hashes that differ in few bits are found by the sorted neighbourhood method, in n log n time.

The hashes are sorted several times, each time by other bytes first. Two that differ little are then likely to lie side
by side in one of those orders. Only neighbours are compared, so even a crowd of like hashes costs no more.
"""

from typing import NamedTuple

import numpy as np

from mmprep.common.arrays import occurrences, windows

_ORDERS = 16
_NEIGHBOURS = 3  # on each side
_WINDOW = 1 << 16


class Pairs(NamedTuple):
    asked: np.ndarray
    known: np.ndarray
    distances: np.ndarray  # in bits


def nearest(asked: np.ndarray, known: np.ndarray | None, *, most_bits: int, count: int) -> Pairs:
    """Return up to `count` of the `known` hashes for each of those `asked`; with none known, of the others asked.

    Both are uint8 [hashes, bytes], where the bytes are a multiple of 8.
    """
    is_within, known = known is None, asked if known is None else known
    best = Pairs(*np.empty((3, 0), np.int64))
    for first_byte in range(0, known.shape[1], max(known.shape[1] // _ORDERS, 1)) if len(known) else ():
        known_keys, asked_keys = _keys(known, first_byte), _keys(asked, first_byte)
        known_order = np.argsort(known_keys, kind="stable")
        asked_order = known_order if is_within else np.argsort(asked_keys)
        places = np.arange(len(known)) if is_within else known_keys[known_order].searchsorted(asked_keys[asked_order])
        words, found = known.view(np.uint64)[known_order], [best]
        for window in windows(len(asked), _WINDOW):
            own = asked.view(np.uint64)[asked_order[window]]
            for step in range(-_NEIGHBOURS, _NEIGHBOURS + is_within):
                neighbours = (places[window] + step).clip(0, len(known) - 1)
                distances = np.bitwise_count(own ^ words[neighbours]).sum(axis=1, dtype=np.int64)
                is_near = (distances <= most_bits) & ~(is_within & (neighbours == places[window]))
                found.append(Pairs(asked_order[window][is_near], known_order[neighbours[is_near]], distances[is_near]))
        best = _nearest_of(Pairs(*map(np.concatenate, zip(*found, strict=True))), count)
    return best


def _keys(hashes: np.ndarray, first_byte: int) -> np.ndarray:
    """Return eight bytes of each hash as a number."""
    chosen = hashes.take(range(first_byte, first_byte + 8), axis=1, mode="wrap")
    return np.ascontiguousarray(chosen).view(">u8")[:, 0].astype(np.uint64)


def _nearest_of(pairs: Pairs, count: int) -> Pairs:
    """Return the `count` nearest distinct pairs of each asked hash."""
    _, distinct = np.unique(pairs.asked << 32 | pairs.known, return_index=True)
    order = distinct[np.argsort(pairs.distances[distinct], kind="stable")]
    kept = order[occurrences(pairs.asked[order]) < count]
    return Pairs(*(values[kept] for values in pairs))
