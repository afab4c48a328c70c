"""Fill at 8,192 tokens, and the time to plan 100,000 samples."""

from bisect import bisect_right
from itertools import pairwise, starmap

import numpy as np

from benchmarks.common import show, timed
from mmprep.packing.bins import next_fit, subset_sum
from mmprep.packing.blocks import LEAST_PACKS, LEAST_PACKS_WITH_POOL, cut_points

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


def in_blocks(sizes, pack_size, least_packs=LEAST_PACKS):
    """Return each block as a slice. Random numbers stand for the hashes of the samples' content."""
    hashes = np.random.default_rng(1).random(len(sizes))
    cuts = cut_points(
        len(sizes), sizes=sizes.__getitem__, hashes=hashes.__getitem__, least_size=least_packs * pack_size
    )
    return list(starmap(slice, pairwise(cuts)))


def packs_in_blocks(lengths):
    """As in a build, each block's emptiest pack goes to a pool, which is packed last."""
    count, pool = 0, []
    for block in in_blocks(lengths, CAPACITY, LEAST_PACKS_WITH_POOL):
        packs = subset_sum(lengths[block], CAPACITY, seed=0)
        pool.append(lengths[block][packs == np.bincount(packs, lengths[block]).argmin()])
        count += packs.max()
    return count + subset_sum(np.concatenate(pool), CAPACITY, seed=0).max() + 1


def run(bench):
    rows = []
    for name, (distribution, *shape) in LENGTHS.items():
        many = getattr(np.random.default_rng(0), distribution)(*shape, 100_000).clip(16, CAPACITY).astype(np.int64)
        few = many[:20_000]
        packs = (
            next_fit(few, CAPACITY).max() + 1,
            sum(map(greedy_knapsack, np.split(few, 20))),
            greedy_knapsack(few),
            packs_in_blocks(few),
        )
        seconds = timed(lambda many=many: packs_in_blocks(many)).cpu
        rows.append((name, *(f"{few.sum() / count / CAPACITY:.2%}" for count in packs), seconds))
    columns = ("Lengths", "Next fit", "Greedy, 1,000 at a time", "Greedy, all", "mmprep", "100,000: CPU s")
    show("Fill of 20,000 samples", columns, rows)
