"""The pack stage takes `Samples`, and makes `Packs`: which samples share each micro-batch, and the order of those."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import first_words, index_type, is_constant, occurrences, offsets_of, taken, to_numpy, totals
from mmprep.common.hashing import checksum, key_of
from mmprep.config.recipe import Recipe
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import read_table, write_table
from mmprep.packing import blocks as block_limits
from mmprep.packing.bins import next_fit, subset_sum, within_caps
from mmprep.packing.blocks import cut_points
from mmprep.packing.buckets import round_up
from mmprep.packing.order import grouped, members, permutation
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, CachedJob, Context, run_cached
from mmprep.pipeline.work.plans import Plans
from mmprep.pipeline.work.samples import Assignment, Packs, Samples

_MOST_LOSS = 0.005  # the share of packs that blocks of neighbouring rows may cost

# This takes the recipe and one block's `Loads`. It returns each sample's pack, or -1 for one that it drops.
Packer = Callable[[Recipe, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Loads(NamedTuple):
    """All that packing knows of the samples. Each array has a value for each of them."""

    sizes: np.ndarray
    visual_tokens: np.ndarray
    buckets: np.ndarray


class Block(NamedTuple):
    samples: np.ndarray  # sorted
    packs: np.ndarray  # of each sample, counted within the block; -1 for one that has none


def pack(context: Context, plans: Plans, samples: Samples) -> Packs:
    """Fill the packs of each bucket. In the padded layout, each of the bucket stage's batches is a pack."""
    recipe = context.recipe
    sizes = round_up(samples.lengths, recipe.pack.multiple)
    assignment = _assign(context, plans, samples, sizes) if samples.batches is None else samples.batches

    first_samples = assignment.first_samples
    ranks = first_samples if recipe.pack.order == "manifest" else permutation(len(assignment), recipe.seed, "packs")
    order = np.lexsort((ranks, samples.splits[first_samples]))
    blocks = [np.arange(first, stop) for first, stop in pairwise(assignment.block_offsets) if stop > first]
    if len(blocks) == 1:  # Any change packs this block again, so its packs may as well lie in their listed order.
        blocks = [order]

    if samples.batches is not None:
        longest = assignment.reduced(np.maximum, sizes if samples.room is None else samples.room)
        slots = int((longest * np.diff(assignment.offsets)).sum())
    else:
        slots = len(assignment) * recipe.pack.seq_len
    order = _with_repeats(recipe, samples, first_samples, order)
    return Packs(assignment.members, assignment.offsets, assignment.block_offsets, order, blocks, slots)


def _with_repeats(recipe: Recipe, samples: Samples, first_samples: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the order of the packs, with each as often as its samples are to come."""
    if samples.repeats.max() == 1:
        return order
    packs = np.repeat(order, samples.repeats[first_samples[order]])
    firsts = first_samples[packs]
    if recipe.pack.order == "manifest":
        return packs[np.lexsort((firsts, occurrences(packs), samples.sources[firsts], samples.splits[firsts]))]
    return packs[np.lexsort((permutation(len(packs), recipe.seed, "repeats"), samples.splits[firsts]))]


def _assign(context: Context, plans: Plans, samples: Samples, sizes: np.ndarray) -> Assignment:
    """Pack blocks of neighbouring rows, which a change to the manifest mostly leaves alone.

    Where long samples stand apart from the short ones that would fill their packs, blocks of rows from all over the
    manifest fill better, and are taken instead.
    """
    settings, loads = context.recipe.pack, Loads(sizes, samples.visual_tokens, samples.buckets)
    cutter = BlockCutter(plans, samples.candidates, loads, settings.seq_len)
    if settings.order == "manifest":
        return joined(assign_blocks(context, fill_packs, cutter.blocks(), loads), len(samples))
    blocks = cutter.blocks(least_packs=block_limits.LEAST_PACKS_WITH_POOL)
    if len(blocks) == 1:
        return joined(assign_blocks(context, fill_packs, blocks, loads), len(samples))
    assignment = joined(_with_pool(context, cutter, blocks, loads), len(samples))
    del blocks
    tokens_by_bucket = totals(samples.buckets, sizes, count=int(samples.buckets.max()) + 1)
    if len(assignment) <= (1 + _MOST_LOSS) * np.ceil(tokens_by_bucket / settings.capacity).sum():
        return assignment
    blocks = cutter.blocks(permutation(len(samples), context.recipe.seed, "blocks").astype(index_type(len(samples))))
    mixed = joined(assign_blocks(context, fill_packs, blocks, loads), len(samples))
    return assignment if len(assignment) <= (1 + _MOST_LOSS) * len(mixed) else mixed


def _with_pool(context: Context, cutter: "BlockCutter", blocks: list[np.ndarray], loads: Loads) -> Iterator[Block]:
    """Each cut leaves a pack half empty. So those packs' samples are pooled, and packed in blocks of their own."""
    pool = []
    for samples, packs in assign_blocks(context, fill_packs, blocks, loads):
        buckets, fill = loads.buckets[samples], np.bincount(packs, loads.sizes[samples])
        at_cuts = (np.unique(packs[buckets == bucket]) for bucket in (buckets.min(), buckets.max()))
        is_pooled = np.isin(packs, [own[fill[own].argmin()] for own in at_cuts])
        pool.append(samples[is_pooled])
        yield Block(samples, np.where(is_pooled, -1, packs))
    yield from assign_blocks(context, fill_packs, cutter.blocks(np.sort(np.concatenate(pool))), loads)


class BlockCutter:
    def __init__(self, plans: Plans, candidates: np.ndarray, loads: Loads, pack_size: float) -> None:
        self._plans, self._candidates, self._loads, self._pack_size = plans, candidates, loads, pack_size

    def blocks(self, samples: np.ndarray | None = None, *, least_packs: int | None = None) -> list[np.ndarray]:
        """Cut all samples, or these, into blocks. They are taken bucket by bucket, and else in the order given."""
        count, buckets = len(self._candidates), self._loads.buckets
        order = np.arange(count, dtype=index_type(count)) if samples is None else samples
        if not is_constant(buckets):
            order = taken(order, grouped(taken(buckets, order)))
        hashes = self._hashes()
        cuts = cut_points(
            len(order),
            sizes=lambda span: self._loads.sizes[order[span]],
            hashes=lambda span: hashes[self._candidates[order[span]]],
            least_size=(least_packs or block_limits.LEAST_PACKS) * self._pack_size,
        )
        blocks = [order[start:stop] for start, stop in pairwise(cuts)]
        for block in blocks:
            block.sort()
        return blocks

    def _hashes(self) -> np.ndarray:
        """Return a hash of each candidate's content."""
        candidates = self._plans.candidates
        hashes = np.empty(len(candidates), np.uint32)
        for number, fragment in enumerate(candidates):
            hashes[candidates.span(number)] = first_words(to_numpy(fragment["content_key"])) >> np.uint64(32)
        return hashes


def assign_blocks(context: Context, packer: Packer, blocks: list[np.ndarray], loads: Loads) -> Iterator[Block]:
    recipe = Recipe(seed=context.recipe.seed, bucket=context.recipe.bucket, pack=context.recipe.pack)

    def job(samples: np.ndarray) -> CachedJob:
        sizes, visual_tokens, buckets = (values[samples] for values in loads)
        # A bucket elsewhere may come or go, so these are counted from the block's first.
        own = Loads(
            sizes.astype(np.result_type(sizes, np.int64)),
            visual_tokens.astype(np.int64),
            (buckets - buckets.min()).astype(np.int32),
        )
        key = key_of(ALGORITHMS["bucket"], ALGORITHMS["pack"], recipe, [checksum(values.data) for values in own])
        return CachedJob(key, _assign_block, lambda: (packer, recipe, own))

    for samples, name in zip(blocks, run_cached(context, Namespace.BUCKETS, map(job, blocks)), strict=True):
        yield Block(samples, to_numpy(read_table(context.folder, name)["pack"]))


def joined(blocks: Iterable[Block], most_samples: int) -> Assignment:
    """Number the packs of all blocks through, with no gaps."""
    in_packs, sizes, done = np.empty(most_samples, index_type(most_samples)), [], 0
    for samples, packs in blocks:
        samples, packs = samples[packs >= 0], packs[packs >= 0]
        in_packs[done : (done := done + len(samples))] = samples[grouped(packs)]
        sizes.append(np.unique(packs, return_counts=True)[1])
    return Assignment(in_packs[:done], offsets_of(np.concatenate(sizes)), offsets_of(list(map(len, sizes))))


# What follows runs in a worker.


def _assign_block(folder: Folder, prefix: str, packer: Packer, recipe: Recipe, loads: Loads) -> str:
    return write_table(folder, prefix, pa.table({"pack": packer(recipe, *loads).astype(np.int32)}))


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
