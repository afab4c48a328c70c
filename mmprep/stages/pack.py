"""The pack stage takes `Samples`, and makes `Packs`: which samples share each micro-batch, and the order of those."""

import numpy as np

from mmprep.packing.batches import round_up
from mmprep.packing.bins import next_fit, subset_sum, within_caps
from mmprep.packing.order import inverse, members, permutation
from mmprep.recipe.schema import Recipe
from mmprep.store.tables import offsets_of
from mmprep.work.packs import Packs
from mmprep.work.samples import Samples


def pack(recipe: Recipe, samples: Samples) -> Packs:
    """Fill the packs of each bucket. In the padded layout, each of the bucket stage's batches is a pack."""
    sizes = round_up(samples.lengths, recipe.pack.multiple)
    pack_of_sample, count = np.empty(len(samples), np.int64), 0
    for chosen in members(samples.buckets):
        if samples.batches is not None:
            _, within_bucket = np.unique(samples.batches[chosen], return_inverse=True)
        else:
            within_bucket = _fill(recipe, sizes[chosen], samples.visual_tokens[chosen])
        pack_of_sample[chosen] = count + within_bucket
        count += int(within_bucket.max()) + 1

    # The packs are numbered again in the order that they are stored: by split, and then shuffled or as in the manifest.
    _, first_samples = np.unique(pack_of_sample, return_index=True)
    ranks = first_samples if recipe.pack.order == "manifest" else permutation(count, recipe.seed, "packs")
    stored_order = np.lexsort((ranks, samples.splits[first_samples]))
    pack_of_sample = inverse(stored_order)[pack_of_sample]

    by_pack, sample_counts = np.argsort(pack_of_sample, kind="stable"), np.bincount(pack_of_sample)
    offsets = offsets_of(sample_counts)
    if samples.batches is not None:
        room = sizes if samples.room is None else samples.room
        longest = np.maximum.reduceat(room[by_pack], offsets[:-1])
        slots = int((longest * sample_counts).sum())
    else:
        slots = count * recipe.pack.seq_len
    return Packs(pack_of_sample, by_pack, offsets, slots)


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
