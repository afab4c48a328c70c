"""Bin packing for the packed layout."""

import heapq
import operator
from bisect import bisect_right
from collections import Counter

import numpy as np

from mmprep.packing.order import by_length

# The subset sum costs room × lengths tried. A larger room is first filled greedily down to this.
_EXACT_ROOM = 16_384
_PACKS_TRIED = 8


def next_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Fill packs in the order given."""
    ends = np.cumsum(lengths, dtype=np.int64)
    packs = np.empty(len(lengths), np.int64)
    start = number = 0
    while start < len(lengths):
        stop = int(np.searchsorted(ends, ends[start] - lengths[start] + capacity, "right"))
        packs[start:stop] = number
        start, number = stop, number + 1
    return packs


def subset_sum(lengths: np.ndarray, capacity: int, *, seed: object) -> np.ndarray:
    """Fill packs as exactly as possible.

    This works on the histogram of lengths, so its cost hardly grows with the number of samples: take the longest
    length left, fill the rest of a pack, and repeat that pattern as often as the histogram allows. Samples of one
    length are assigned to the patterns in seeded random order.
    """
    order = by_length(lengths, seed)
    distinct, firsts, counts = (values.tolist() for values in np.unique(lengths[order], True, return_counts=True))
    left, place = dict(zip(distinct, counts, strict=True)), dict(zip(distinct, firsts, strict=True))
    sorted_packs = np.empty(len(lengths), np.int64)
    made = 0
    while distinct:
        pattern = _pattern(distinct, left, capacity)
        repeats = min(left[length] // copies for length, copies in pattern.items())
        numbers = np.arange(made, made + repeats)
        for length, copies in pattern.items():
            taken = repeats * copies
            sorted_packs[place[length] : place[length] + taken] = numbers if copies == 1 else numbers.repeat(copies)
            place[length] += taken
            left[length] -= taken
            if not left[length]:
                del distinct[bisect_right(distinct, length) - 1]
        made += repeats
    packs = np.empty_like(sorted_packs)
    packs[order] = sorted_packs
    return packs


def _pattern(distinct: list[int], left: dict[int, int], room: int) -> Counter[int]:
    """Return how many samples of each length go into one pack: the longest, then long ones before short ones."""
    pattern: Counter[int] = Counter()
    top = len(distinct) - 1
    while top >= 0 and (not pattern or room > _EXACT_ROOM):
        length = distinct[top]
        if length <= room and pattern[length] < left[length]:
            pattern[length] += 1
            room -= length
        else:
            top = min(top, bisect_right(distinct, room)) - 1

    # Bit n of `sums` says that some of the lengths tried so far add up to n.
    sums, everything, full = 1, (2 << room) - 1, 1 << room
    history = []
    for at in range(min(top + 1, bisect_right(distinct, room)) - 1, -1, -1):
        length = distinct[at]
        for _ in range(min(left[length] - pattern[length], room // length)):
            grown = sums | (sums << length) & everything
            if grown == sums:
                break
            history.append((length, sums))
            sums = grown
        if sums >= full:
            break
    total = sums.bit_length() - 1
    for length, before in reversed(history):
        if not before >> total & 1:
            pattern[length] += 1
            total -= length
    return pattern


def within_caps(loads: np.ndarray, limits: np.ndarray, *, seed: object, in_order: bool) -> np.ndarray:
    """Fill packs under several limits at once. `loads` is [samples, limits]: tokens, visual tokens, a count of 1.

    The heaviest samples go first, each to the emptiest pack that takes it, starting from the fewest packs that could
    do. That mixes samples that are heavy in different ways. `in_order` fills one pack after another instead.
    """
    shares, most = loads / limits, limits.tolist()
    order = np.arange(len(loads)) if in_order else by_length(-shares.max(axis=1), seed)
    count = 1 if in_order else int(np.ceil(shares.sum(axis=0).max() - 1e-9))
    heap = [(0.0, number, [0] * len(most)) for number in range(count)]
    packs = np.empty(len(loads), np.int64)
    for sample in order:
        load = loads[sample].tolist()
        passed: list[tuple[float, int, list[int]]] = []
        while heap and len(passed) < _PACKS_TRIED:
            entry = heapq.heappop(heap)
            number, total = entry[1], list(map(operator.add, entry[2], load))
            if all(map(operator.le, total, most)):
                break
            passed.append(entry)
        else:
            number, total, count = count, load, count + 1
        packs[sample] = number
        for entry in [*([] if in_order else passed), (max(map(operator.truediv, total, most)), number, total)]:
            heapq.heappush(heap, entry)
    return packs
