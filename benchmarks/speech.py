"""Padding in batches of speech."""

import numpy as np

from benchmarks.common import show
from benchmarks.packing import in_blocks
from mmprep.config.recipe import BucketSettings, Recipe
from mmprep.packing.buckets import bucket_edges, bucket_numbers
from mmprep.pipeline.stages.bucket import make_batches

BUDGET, BUCKETS = 200, 20


def streaming(seconds, buckets):
    """Each bucket gathers clips as they arrive, and gives a batch when the next would pass the budget."""
    state, batches, count = {}, [], 0
    for length, bucket in zip(seconds.tolist(), buckets.tolist(), strict=True):
        number, size, longest = state.get(bucket, (None, 0, 0))
        if number is None or max(longest, length) * (size + 1) > BUDGET:
            number, size, longest, count = count, 0, 0, count + 1
        state[bucket] = number, size + 1, max(longest, length)
        batches.append(number)
    return np.array(batches)


def batches_in_blocks(seconds, buckets):
    recipe, order = Recipe(bucket=BucketSettings(budget=BUDGET)), np.argsort(buckets, kind="stable")
    batches = np.full(len(seconds), -1)
    for block in in_blocks(seconds[order], BUDGET):
        chosen = order[block]
        own = make_batches(recipe, seconds[chosen], np.zeros_like(chosen), buckets[chosen])
        batches[chosen] = batches.max() + 1 + own
    return batches


def padded_sizes(seconds, batches):
    longest = np.zeros(batches.max() + 1)
    np.maximum.at(longest, batches, seconds)
    return longest[batches]


def run(bench):
    seconds = np.random.default_rng(0).lognormal(1.8, 0.7, 130_000)
    seconds = seconds[(seconds >= 0.5) & (seconds <= 30)][:100_000]
    buckets = bucket_numbers(seconds, bucket_edges(seconds, count=BUCKETS, low=0.5, high=30, spacing="even"))
    none = np.zeros(len(seconds), np.int64)
    batchings = {
        "mmprep": batches_in_blocks(seconds, buckets),
        "Streaming, equal-width buckets": streaming(seconds, buckets),
        "Random batches": streaming(seconds, none),
    }
    rows = [
        (name, f"{1 - seconds.sum() / padded_sizes(seconds, each).sum():.2%}", each.max() + 1)
        for name, each in batchings.items()
    ]
    show(f"100,000 log-normal durations, {BUCKETS} buckets, {BUDGET} s a batch", ("", "Padding", "Batches"), rows)
