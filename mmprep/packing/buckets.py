"""For the padded layout, samples are sorted into length buckets, and those are cut into batches."""

from functools import partial
from typing import Literal

import numpy as np

from mmprep.common.arrays import by_windows, constant, totals


def fill_batches(
    sizes: np.ndarray,
    *,
    budget: float,
    max_samples: int | None,
    visual: np.ndarray | None = None,
    max_visual: int | None = None,
) -> np.ndarray:
    """Cut `sizes`, in the order given, into batches whose largest size times their count stays within `budget`."""
    batches = np.empty(len(sizes), np.int64)
    start = number = 0
    while start < len(sizes):
        most = min(int(budget / sizes[start]) + 1, max_samples or len(sizes))
        largest = np.maximum.accumulate(sizes[start : start + most])
        count = max(1, int(np.searchsorted(largest * np.arange(1, len(largest) + 1), budget, "right")))
        if visual is not None and max_visual is not None:
            count = max(1, int(np.searchsorted(np.cumsum(visual[start : start + count]), max_visual, "right")))
        batches[start : start + count] = number
        start, number = start + count, number + 1
    return batches


def round_up(lengths: np.ndarray, multiple: int) -> np.ndarray:
    if multiple == 1:
        return lengths
    return by_windows(lambda some: (some + (multiple - 1)) // multiple * multiple, lengths, dtype=lengths.dtype)


def bucket_edges(
    sizes: np.ndarray, *, count: int, low: float | None, high: float | None, spacing: Literal["even", "quantile"]
) -> np.ndarray:
    """Return `count` + 1 edges from `low` to `high`, which default to the smallest and the largest size."""
    low, high = sizes.min() if low is None else low, sizes.max() if high is None else high
    if spacing == "even":
        return np.linspace(low, high, count + 1)
    return np.array([low, *np.quantile(sizes, np.arange(1, count) / count), high])


def bucket_numbers(sizes: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """A bucket holds its lower edge, and the last one its upper edge too."""
    if len(edges) == 2:
        return constant(0, len(sizes), np.uint8)
    return by_windows(partial(edges[1:-1].searchsorted, side="right"), sizes, dtype=np.min_scalar_type(len(edges)))


def in_incomplete_batch(
    sizes: np.ndarray, batches: np.ndarray, *, budget: float, max_samples: int | None
) -> np.ndarray:
    """Mark the samples of one bucket's last batch, if another as large as its largest would still fit."""
    last = batches == batches.max()
    has_room = (last.sum() + 1) * sizes[last].max() <= budget and last.sum() < (max_samples or np.inf)
    return last & has_room


def histogram(sizes: np.ndarray, edges: np.ndarray, padded: np.ndarray | None) -> list[dict[str, float | None]]:
    """Return each bucket's range, its samples, and the share of padding in its batches."""
    numbers, count = bucket_numbers(sizes, edges), len(edges) - 1
    samples, used = totals(numbers, count=count), totals(numbers, sizes, count=count)
    room = None if padded is None else totals(numbers, padded, count=count)
    return [
        {
            "low": float(edges[at]),
            "high": float(edges[at + 1]),
            "samples": int(samples[at]),
            "padding": float(1 - used[at] / room[at]) if room is not None and samples[at] else None,
        }
        for at in range(count)
    ]
