"""Several datasets as one, and the items that an epoch takes from each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute
import torch
from torch.utils.data import ConcatDataset

from mmprep.errors import DatasetError
from mmprep.families.base import TOKEN_TYPES
from mmprep.packing.order import permutation
from mmprep.runtime.batch import Batch
from mmprep.runtime.compatibility import same_tokenizer
from mmprep.runtime.dataset import PackedDataset
from mmprep.runtime.schedule import Items
from mmprep.runtime.source import Source
from mmprep.store.tables import to_numpy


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
        self._sources = [dataset._source for dataset in datasets]
        first = self._sources[0]
        for source in self._sources[1:]:
            same_model = type(source.family) is type(first.family)
            if not same_model or not same_tokenizer(first.reader, source.reader):
                raise DatasetError(
                    f"{first.reader.folder.location} and {source.reader.folder.location} were built for different "
                    f"{'' if same_model else 'model families and '}tokenizers. Build both with the same --model."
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

    def to_device(
        self,
        batch: Mapping[str, Any],
        device: torch.device | str | int,
        dtype: torch.dtype = torch.float32,
        *,
        non_blocking: bool = True,
    ) -> Batch:
        """Move a batch to `device`, and there turn its pixels into normalised `dtype`."""
        if any(source.family.normalization != self._sources[0].family.normalization for source in self._sources):
            raise DatasetError("These datasets normalise pixels differently. Build them with the same --model.")
        return self._sources[0].to_device(batch, device, dtype, non_blocking=non_blocking)


@dataclass(frozen=True)
class Mixture:
    everything: Items
    sizes: list[int]  # of each dataset
    counts: list[int]  # what an epoch takes from each
    identity: dict[str, Any]  # what a sampler's state must agree on

    @classmethod
    def of_packs(cls, dataset: PackedDataset | MixedDataset) -> "Mixture":
        sources = dataset._sources if isinstance(dataset, MixedDataset) else [dataset._source]
        sizes = [source.table("pack").rows for source in sources]
        counts = dataset._counts if isinstance(dataset, MixedDataset) else sizes
        encoders, weights = map(np.concatenate, zip(*map(_loads, sources), strict=True))
        groups = _group_numbers([source.table("pack").table["group"] for source in sources])
        identity = _identity(sources, "packs", counts) | {
            "dummy_media": [source.options.dummy_media for source in sources]
        }
        return cls(Items(np.arange(sum(sizes)), groups, encoders, weights), sizes, counts, identity)

    @classmethod
    def of_samples(cls, source: Source) -> "Mixture":
        table, count = source.table("sample").table, source.table("sample").rows
        if source.layout.task == "clips":
            raise DatasetError(
                "Clips of different shapes cannot share a batch. Use PackSampler, with bucket.max_samples."
            )
        nothing = np.zeros(count, np.uint8)
        items = Items(np.arange(count), _group_numbers([table["group"]]), nothing, nothing)
        return cls(items, [count], [count], _identity([source], "samples", [count]))

    def items(self, seed: int, epoch: int) -> Items:
        if self.counts == self.sizes:
            return self.everything
        chosen, start = [np.empty(0, np.int64)], 0
        for number, (size, count) in enumerate(zip(self.sizes, self.counts, strict=True)):
            if count:
                first, skipped = divmod(epoch * count, size)
                passes = range(first, first + -(-(skipped + count) // size))
                stream = np.concatenate([permutation(size, seed, "mix", number, each) for each in passes])
                chosen.append(start + stream[skipped : skipped + count])
            start += size
        return self.everything.take(np.concatenate(chosen))


def _identity(sources: list[Source], unit: str, counts: list[int]) -> dict[str, Any]:
    versions = [source.reader.version.fingerprint for source in sources]
    return {
        "versions": versions,
        "splits": [source.options.split for source in sources],
        "unit": unit,
        "counts": counts,
    }


def _loads(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return each pack's encoders, as bits, and its visual tokens."""
    tokens = {kind: source.pack_column(f"{kind}_tokens") for kind in TOKEN_TYPES}
    encoders = np.zeros(source.table("pack").rows, np.uint8)
    for kind, counts in {} if source.options.dummy_media else tokens.items():
        encoders |= (counts > 0).view(np.uint8) << (TOKEN_TYPES[source.encoder(kind)] - 1)
    return encoders, tokens["image"] + tokens["video"]


def _group_numbers(columns: list[pa.ChunkedArray]) -> np.ndarray:
    """Number the groups in the order of their names."""
    names = pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.large_string())
    return to_numpy(compute.index_in(names, compute.unique(names).sort()))
