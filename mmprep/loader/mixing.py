"""Several datasets as one, and the items that an epoch takes from each."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute
import torch
from torch.utils.data import ConcatDataset

from mmprep.common.arrays import to_numpy
from mmprep.errors import DatasetError
from mmprep.loader.batch import Batch
from mmprep.loader.compatibility import same_tokenizer
from mmprep.loader.dataset import PackedDataset
from mmprep.loader.drawn import Drawn, renumbered
from mmprep.loader.schedule import Items
from mmprep.loader.stored_split import StoredSplit
from mmprep.models.base import TOKEN_TYPES
from mmprep.packing.order import permutation

_IMAGE_BIT, _VIDEO_BIT = (np.uint8(1 << (TOKEN_TYPES[kind] - 1)) for kind in ("image", "video"))


class MixedDataset(ConcatDataset[Batch]):
    """The packs of several datasets, one after another. A `PackSampler` draws from them by `weights`.

    A weight is a dataset's share of an epoch's packs, by default its share of all packs. An epoch has
    `packs_per_epoch` packs, by default as many as all datasets together. Each dataset goes on, in the next epoch,
    where it stopped, so none of its packs comes twice before all have come once.
    """

    def __init__(
        self,
        datasets: Sequence[PackedDataset],
        weights: Sequence[float] | None = None,
        *,
        packs_per_epoch: int | None = None,
    ) -> None:
        if not all(isinstance(dataset, PackedDataset) for dataset in datasets):
            raise TypeError("datasets must be PackedDatasets: open each folder with mmprep.PackedDataset(path)")
        super().__init__(datasets)
        self._parts = list(datasets)
        self.splits = [dataset.stored for dataset in datasets]
        first = self.splits[0]
        for stored in self.splits[1:]:
            same_model = type(stored.family) is type(first.family)
            if not same_model or not same_tokenizer(first.reader, stored.reader):
                raise DatasetError(
                    f"{first.reader.location} and {stored.reader.location} were built for different "
                    f"{'' if same_model else 'model families and '}tokenizers. Build both with the same --model."
                )
            if stored.holds_pairs != first.holds_pairs:
                raise DatasetError(
                    f'{first.reader.location} has the task "{first.layout.task}", and '
                    f'{stored.reader.location} "{stored.layout.task}". Pairs need a loss of their own, so mix '
                    "them only with pairs."
                )
        shares = np.array([len(dataset) for dataset in datasets] if weights is None else weights, float)
        if len(shares) != len(datasets) or not (shares.min() >= 0 and 0 < shares.sum() < math.inf):
            raise ValueError(
                f"weights is {weights}; it must be {len(datasets)} numbers of at least 0, not all of them 0"
            )
        if any(share and not len(dataset) for share, dataset in zip(shares, datasets, strict=True)):
            raise ValueError("a dataset with no packs has a weight; give it 0")
        ends = np.rint(np.cumsum(shares) / shares.sum() * (packs_per_epoch or len(self)))
        self._counts = np.diff(ends, prepend=0).astype(int).tolist()
        self._is_weighted = self._counts != list(map(len, datasets))

    def __getitem__(self, pack: int) -> Batch:
        if not isinstance(pack, Drawn):
            return super().__getitem__(pack)
        dataset, own_number = self.locate(pack)
        return dataset[own_number]

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on each dataset."""
        for dataset in self._parts:
            dataset.set_epoch(epoch)

    def locate(self, pack: int) -> tuple[PackedDataset, int]:
        """Return the dataset that holds a pack, and the pack's number there."""
        bounds, part = [0, *self.cumulative_sizes], bisect_right(self.cumulative_sizes, pack)
        return self._parts[part], renumbered(pack, bounds[part], bounds[part + 1])

    def to_device(
        self,
        batch: Mapping[str, Any],
        device: torch.device | str | int,
        dtype: torch.dtype = torch.float32,
        *,
        non_blocking: bool = True,
    ) -> Batch:
        """Move a batch to `device`, and there turn its pixels into normalised `dtype`."""
        if any(stored.family.normalization != self.splits[0].family.normalization for stored in self.splits):
            raise DatasetError("These datasets normalise pixels differently. Build them with the same --model.")
        return self.splits[0].to_device(batch, device, dtype, non_blocking=non_blocking)


def splits_of(dataset: PackedDataset | MixedDataset) -> list[StoredSplit]:
    return dataset.splits if isinstance(dataset, MixedDataset) else [dataset.stored]


@dataclass(frozen=True)
class Mixture:
    everything: Items
    sizes: list[int]  # of each dataset
    counts: list[int]  # what an epoch takes from each
    are_ordered: list[bool]  # whether each is a curriculum
    identity: dict[str, Any]  # what a sampler's state must agree on
    # Set where the first two releases planned otherwise, so that an epoch which one of them began can be finished.
    as_first_planned: "Mixture | None" = None

    @classmethod
    def of_packs(cls, dataset: PackedDataset | MixedDataset) -> "Mixture":
        splits = splits_of(dataset)
        sizes = [len(stored.pack_list) for stored in splits]
        counts = dataset._counts if isinstance(dataset, MixedDataset) else sizes
        encoders, weights = map(np.concatenate, zip(*map(_loads, splits), strict=True))
        groups = _group_numbers([stored.pack_list["group"] for stored in splits])
        identity = _identity(splits, "packs", counts) | {
            "dummy_media": [stored.options.dummy_media for stored in splits]
        }
        items = Items(np.arange(sum(sizes)), groups, encoders, weights)
        mixture = cls(items, sizes, counts, [stored.is_ordered for stored in splits], identity)
        family = splits[0].family
        # Those releases took the images and the video of a checkpoint's own processor for one encoder's.
        if family.needs_trial and "image" in family.kinds:
            encoders = encoders & ~_VIDEO_BIT | (encoders & _VIDEO_BIT > 0) * _IMAGE_BIT
        return mixture._with_first_plan(encoders)

    def _with_first_plan(self, encoders: np.ndarray) -> "Mixture":
        if not any(self.are_ordered) and np.array_equal(encoders, self.everything.encoders):
            return self
        items = replace(self.everything, encoders=encoders)
        return replace(self, as_first_planned=replace(self, everything=items, are_ordered=[False] * len(self.sizes)))

    @classmethod
    def of_samples(cls, stored: StoredSplit) -> "Mixture":
        if stored.task.has_varied_shapes:
            raise DatasetError(
                "Samples of different shapes cannot share a batch. Use PackSampler, with bucket.max_samples."
            )
        samples = stored.epoch_samples()
        count, nothing = len(samples), np.zeros(len(samples), np.uint8)
        has_groups = len(stored.pack_list["group"].unique()) > 1  # Without them, no part of the index is read.
        groups = _group_numbers([stored.samples.column("group")])[samples] if has_groups else nothing
        items = Items(samples, groups, nothing, nothing)
        mixture = cls(items, [count], [count], [stored.is_ordered], _identity([stored], "samples", [count]))
        return mixture._with_first_plan(nothing)

    def items(self, seed: int, epoch: int) -> Items:
        """Return an epoch's items. If any dataset is a curriculum, they are in order, each dataset's spread evenly."""
        if self.counts == self.sizes and (len(self.sizes) == 1 or not any(self.are_ordered)):
            return self.everything
        chosen, start = [np.empty(0, np.int64)], 0
        for number, (size, count) in enumerate(zip(self.sizes, self.counts, strict=True)):
            if count:
                first, skipped = divmod(epoch * count, size)
                passes = range(first, first + -(-(skipped + count) // size))
                stream = np.concatenate([self._one_pass(number, seed, each) for each in passes])
                chosen.append(start + stream[skipped : skipped + count])
            start += size
        numbers = np.concatenate(chosen)
        if any(self.are_ordered):
            due = np.concatenate([(np.arange(len(own)) + 0.5) / max(len(own), 1) for own in chosen])
            numbers = numbers[np.argsort(due, kind="stable")]
        return self.everything.take(numbers)

    def _one_pass(self, dataset: int, seed: int, number: int) -> np.ndarray:
        size = self.sizes[dataset]
        return np.arange(size) if self.are_ordered[dataset] else permutation(size, seed, "mix", dataset, number)


def _identity(splits: list[StoredSplit], unit: str, counts: list[int]) -> dict[str, Any]:
    versions = [stored.reader.version.fingerprint for stored in splits]
    return {
        "versions": versions,
        "splits": [stored.options.split for stored in splits],
        "unit": unit,
        "counts": counts,
    }


def _loads(stored: StoredSplit) -> tuple[np.ndarray, np.ndarray]:
    """Return each pack's encoders, as bits, and its visual tokens."""
    tokens = {kind: stored.pack_column(f"{kind}_tokens") for kind in TOKEN_TYPES}
    encoders = np.zeros(len(stored.pack_list), np.uint8)
    for kind, counts in {} if stored.options.dummy_media else tokens.items():
        encoders |= (counts > 0).view(np.uint8) << (TOKEN_TYPES[stored.family.encoder_of(kind)] - 1)
    return encoders, tokens["image"] + tokens["video"]


def _group_numbers(columns: list[pa.ChunkedArray]) -> np.ndarray:
    """Number the groups in the order of their names."""
    names = pa.chunked_array([chunk for column in columns for chunk in column.chunks], columns[0].type)
    return to_numpy(compute.index_in(names, compute.unique(names).sort()))
