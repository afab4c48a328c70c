"""Fill at 8,192 tokens, and the time to plan ten million samples."""

from bisect import bisect_right

import numpy as np

from benchmarks.common import show, timed
from mmprep.packing.bins import next_fit, subset_sum

CAPACITY = 8192
LENGTHS = {"log-normal (6.8, 0.8)": ("lognormal", 6.8, 0.8), "normal (2600, 500): video": ("normal", 2600, 500)}


def greedy_knapsack(lengths):
    """Return the number of packs when each takes the longest sample that still fits."""
    left, packs = sorted(lengths.tolist()), 0
    while left:
        room, packs = CAPACITY, packs + 1
        while at := bisect_right(left, room):
            room -= left.pop(at - 1)
    return packs


def run(bench):
    rows = []
    for name, (distribution, *shape) in LENGTHS.items():
        many = getattr(np.random.default_rng(0), distribution)(*shape, 10_000_000).clip(16, CAPACITY).astype(np.int64)
        few = many[:20_000]
        packs = (
            next_fit(few, CAPACITY).max() + 1,
            sum(map(greedy_knapsack, np.split(few, 20))),
            greedy_knapsack(few),
            subset_sum(few, CAPACITY, seed=0).max() + 1,
        )
        seconds = timed(lambda many=many: subset_sum(many, CAPACITY, seed=0)).wall
        rows.append((name, *(f"{few.sum() / count / CAPACITY:.2%}" for count in packs), seconds))
    columns = ("Lengths", "Next fit", "Greedy, 1,000 at a time", "Greedy, all", "mmprep", "Ten million: s")
    show("Fill of 20,000 samples", columns, rows)
