"""Batches for the padded layout."""

import numpy as np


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
    return (lengths + (multiple - 1)) // multiple * multiple
