"""Length buckets, and what padding costs in them."""

from typing import Literal

import numpy as np

from mmprep.packing.order import members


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
    return np.searchsorted(edges[1:-1], sizes, "right")


def padded_sizes(sizes: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """Return for each sample the largest size in its batch."""
    largest = np.zeros(batches.max() + 1, sizes.dtype)
    np.maximum.at(largest, batches, sizes)
    return largest[batches]


def in_incomplete_batch(
    sizes: np.ndarray, batches: np.ndarray, *, budget: float, max_samples: int | None
) -> np.ndarray:
    """Mark the samples of one bucket's last batch, if another as large as its largest would still fit."""
    last = batches == batches.max()
    has_room = (last.sum() + 1) * sizes[last].max() <= budget and last.sum() < (max_samples or np.inf)
    return last & has_room


def histogram(sizes: np.ndarray, edges: np.ndarray, padded: np.ndarray | None) -> list[dict[str, float | None]]:
    """Return each bucket's range, its samples, and the share of padding in its batches."""
    numbers = bucket_numbers(sizes, edges)
    rows: list[dict[str, float | None]] = [
        {"low": float(edges[at]), "high": float(edges[at + 1]), "samples": 0, "padding": None}
        for at in range(len(edges) - 1)
    ]
    for chosen in members(numbers):
        share = None if padded is None else float(1 - sizes[chosen].sum() / padded[chosen].sum())
        rows[numbers[chosen[0]]] |= {"samples": len(chosen), "padding": share}
    return rows
