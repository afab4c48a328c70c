"""The pack stage takes `Samples`, and makes `Packs`: which samples share each micro-batch, and the order of those."""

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
from mmprep.packing.bins import next_fit, subset_sum, within_caps
from mmprep.packing.blocks import cut_points
from mmprep.packing.buckets import round_up
from mmprep.packing.order import grouped, inverse, members, permutation
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, CachedJob, Context, run_cached
from mmprep.pipeline.work.plans import Plans
from mmprep.pipeline.work.samples import Assignment, Packs, Samples

_MOST_LOSS = 0.005  # the share of packs that blocks of neighbouring rows may cost


def pack(context: Context, plans: Plans, samples: Samples) -> Packs:
    """Fill the packs of each bucket. In the padded layout, each of the bucket stage's batches is a pack."""
    recipe = context.recipe
    sizes = round_up(samples.lengths, recipe.pack.multiple)
    assignment = _assign(context, plans, samples, sizes) if samples.batches is None else samples.batches

    # The packs are numbered again in the order that they are stored: by split, and then shuffled or as in the manifest.
    first_samples = np.full(len(assignment), len(samples))
    np.minimum.at(first_samples, assignment.pack_of_sample, np.arange(len(samples)))
    ranks = first_samples if recipe.pack.order == "manifest" else permutation(len(assignment), recipe.seed, "packs")
    stored_number = inverse(np.lexsort((ranks, samples.splits[first_samples])))
    pack_of_sample, blocks = (
        stored_number[assignment.pack_of_sample],
        np.split(stored_number, assignment.block_offsets[1:-1]),
    )
    if len(blocks) == 1:  # Any change packs this block again, so its packs may as well lie in their stored order.
        blocks = [np.arange(len(assignment))]
    del assignment

    by_pack, sample_counts = grouped(pack_of_sample), np.bincount(pack_of_sample)
    offsets = offsets_of(sample_counts)
    if samples.batches is not None:
        room = sizes if samples.room is None else samples.room
        longest = np.maximum.reduceat(room[by_pack], offsets[:-1])
        slots = int((longest * sample_counts).sum())
    else:
        slots = len(sample_counts) * recipe.pack.seq_len
    return Packs(pack_of_sample, by_pack, offsets, blocks, slots)


def _assign(context: Context, plans: Plans, samples: Samples, sizes: np.ndarray) -> Assignment:
    """Pack blocks of neighbouring rows, which a change to the manifest mostly leaves alone.

    Where long samples stand apart from the short ones that would fill their packs, blocks of rows from all over the
    manifest fill better, and are taken instead.
    """
    settings, loads = context.recipe.pack, Loads(sizes, samples.visual_tokens, samples.buckets)
    assignment = assign_blocks(
        context, fill_packs, cut_blocks(plans, samples.candidates, loads, settings.seq_len), loads
    )
    fewest_packs = np.ceil(np.bincount(samples.buckets, sizes) / settings.capacity).sum()
    is_one_block = len(assignment.block_offsets) == 2
    if is_one_block or settings.order == "manifest" or len(assignment) <= (1 + _MOST_LOSS) * fewest_packs:
        return assignment
    blocks = cut_blocks(plans, samples.candidates, loads, settings.seq_len, shuffle_seed=context.recipe.seed)
    mixed = assign_blocks(context, fill_packs, blocks, loads)
    return assignment if len(assignment) <= (1 + _MOST_LOSS) * len(mixed) else mixed


# What follows runs in a worker.


def fill_packs(recipe: Recipe, sizes: np.ndarray, visual_tokens: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    """Return the pack of each sample of one block."""
    pack_of_sample, count = np.empty(len(sizes), np.int64), 0
    for chosen in members(buckets):
        within_bucket = _fill(recipe, sizes[chosen], visual_tokens[chosen])
        pack_of_sample[chosen] = count + within_bucket
        count += int(within_bucket.max()) + 1
    return pack_of_sample


def _fill(recipe: Recipe, sizes: np.ndarray, visual_tokens: np.ndarray) -> np.ndarray:
    """Return each sample's pack. The slower search under several limits runs only if the plain one breaks a limit."""
    settings, in_order = recipe.pack, recipe.pack.order == "manifest"
    units, capacity = sizes // settings.multiple, settings.seq_len // settings.multiple
    packs = next_fit(units, capacity) if in_order else subset_sum(units, capacity, seed=recipe.seed)
    max_visual, max_samples = settings.max_visual_tokens or settings.seq_len, recipe.max_samples or settings.seq_len
    if np.bincount(packs, visual_tokens).max() <= max_visual and np.bincount(packs).max() <= max_samples:
        return packs
    loads = np.stack([units, visual_tokens, np.ones_like(units)], axis=1)
    return within_caps(loads, np.array([capacity, max_visual, max_samples]), seed=recipe.seed, in_order=in_order)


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
