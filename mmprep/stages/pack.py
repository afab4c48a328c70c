"""Pack: buckets → packs, in the order that they are stored."""

from dataclasses import dataclass

import numpy as np

from mmprep.packing.batches import round_up
from mmprep.packing.bins import next_fit, subset_sum, within_caps
from mmprep.packing.order import members, permutation
from mmprep.recipe.schema import Recipe
from mmprep.stages.bucket import Buckets
from mmprep.store.tables import offsets_of


@dataclass(frozen=True)
class Packs:
    """The train split's packs come first."""

    numbers: np.ndarray  # each sample's pack
    order: np.ndarray  # the samples, pack by pack
    offsets: np.ndarray  # pack n is order[offsets[n] : offsets[n + 1]]
    slots: int  # tokens and padding together

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[self.order].astype(np.int64), self.offsets[:-1])

    @property
    def leaders(self) -> np.ndarray:
        return self.order[self.offsets[:-1]]


def plan_packs(recipe: Recipe, buckets: Buckets) -> Packs:
    settings = recipe.pack
    sizes = round_up(buckets.lengths, settings.multiple)
    numbers, count = np.empty(len(sizes), np.int64), 0
    for chosen in members(buckets.buckets):
        if buckets.batches is not None:
            within = np.unique(buckets.batches[chosen], return_inverse=True)[1]
        else:
            within = _fill(recipe, sizes[chosen], buckets.visual_tokens[chosen])
        numbers[chosen] = count + within
        count += int(within.max()) + 1

    firsts = np.unique(numbers, return_index=True)[1]
    ranks = firsts if settings.order == "manifest" else permutation(count, recipe.seed, "packs")
    numbers = np.argsort(np.lexsort((ranks, buckets.splits[firsts])))[numbers]
    order, counts = np.argsort(numbers, kind="stable"), np.bincount(numbers)
    offsets = offsets_of(counts)
    if settings.layout == "padded":
        slots = int((np.maximum.reduceat(sizes[order], offsets[:-1]) * counts).sum())
    else:
        slots = count * settings.seq_len
    return Packs(numbers, order, offsets, slots)


def _fill(recipe: Recipe, sizes: np.ndarray, visual: np.ndarray) -> np.ndarray:
    settings, in_order = recipe.pack, recipe.pack.order == "manifest"
    units, capacity = sizes // settings.multiple, settings.seq_len // settings.multiple
    packs = next_fit(units, capacity) if in_order else subset_sum(units, capacity, seed=recipe.seed)
    caps = [settings.max_visual_tokens or settings.seq_len, recipe.max_samples or settings.seq_len]
    if np.bincount(packs, visual).max() <= caps[0] and np.bincount(packs).max() <= caps[1]:
        return packs
    loads = np.stack([units, visual, np.ones_like(units)], axis=1)
    return within_caps(loads, np.array([capacity, *caps]), seed=recipe.seed, in_order=in_order)
