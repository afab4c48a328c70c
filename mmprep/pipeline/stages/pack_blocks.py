"""Workers assign the samples of each block to packs, unless the last build has packed the same block."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import first_words, offsets_of, to_numpy
from mmprep.common.hashing import checksum, key_of
from mmprep.config.recipe import Recipe
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import read_table, write_table
from mmprep.packing.blocks import cut_points
from mmprep.packing.order import grouped, permutation
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, CachedJob, Context, run_cached
from mmprep.pipeline.work.plans import Plans
from mmprep.pipeline.work.samples import Assignment

# This takes the recipe and one block's `Loads`. It returns each sample's pack, or -1 for one that it drops.
Packer = Callable[[Recipe, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Loads(NamedTuple):
    """All that packing knows of the samples. Each array has a value for each of them."""

    sizes: np.ndarray
    visual_tokens: np.ndarray
    buckets: np.ndarray


def cut_blocks(
    plans: Plans, candidates: np.ndarray, loads: Loads, pack_size: float, *, shuffle_seed: int | None = None
) -> list[np.ndarray]:
    """Return the samples of each block. They are taken bucket by bucket, in manifest order or else shuffled."""
    if shuffle_seed is None:
        order = grouped(loads.buckets)
    else:
        shuffled = permutation(len(candidates), shuffle_seed, "blocks")
        order = shuffled[grouped(loads.buckets[shuffled])]
    hashes = np.concatenate([first_words(to_numpy(fragment["content_key"])) for fragment in plans.candidates])
    cuts = cut_points(loads.sizes[order], hashes[candidates][order], pack_size)
    return [np.sort(order[start:stop]) for start, stop in pairwise(cuts)]


def assign_blocks(context: Context, packer: Packer, blocks: list[np.ndarray], loads: Loads) -> Assignment:
    recipe = Recipe(seed=context.recipe.seed, bucket=context.recipe.bucket, pack=context.recipe.pack)

    def job(samples: np.ndarray) -> CachedJob:
        # A bucket elsewhere may come or go, so these are counted from the block's first.
        buckets = loads.buckets[samples]
        own = Loads(loads.sizes[samples], loads.visual_tokens[samples], buckets - buckets.min())
        key = key_of(ALGORITHMS["bucket"], ALGORITHMS["pack"], recipe, [checksum(values.data) for values in own])
        return CachedJob(key, _assign_block, lambda: (packer, recipe, own))

    names = run_cached(context, Namespace.BUCKETS, map(job, blocks))
    pack_of_sample, counts = np.empty(len(loads.sizes), np.int64), [0] * len(blocks)
    first_pack = 0
    for number, samples in enumerate(blocks):
        packs = to_numpy(read_table(context.folder, names[number])["pack"])
        pack_of_sample[samples] = np.where(packs < 0, -1, packs + np.int64(first_pack))
        counts[number] = int(packs.max()) + 1
        first_pack += counts[number]
    return Assignment(pack_of_sample, offsets_of(counts))


# What follows runs in a worker.


def _assign_block(folder: Folder, prefix: str, packer: Packer, recipe: Recipe, loads: Loads) -> str:
    packs = packer(recipe, *loads)
    is_kept = packs >= 0
    packs[is_kept] = np.unique(packs[is_kept], return_inverse=True)[1]  # A dropped batch leaves no gap.
    return write_table(folder, prefix, pa.table({"pack": packs.astype(np.int32)}))
