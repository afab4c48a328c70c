"""The index is compared with itself and with the shards, one part at a time."""

from collections.abc import Iterator
from concurrent.futures import Executor
from functools import cache, partial

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import list_offsets, one_array, to_numpy, totals, windows
from mmprep.common.hashing import key_of
from mmprep.dataset.catalog import Catalog
from mmprep.dataset.index import SPLITS, Tensor, tensors_in
from mmprep.dataset.mixture import stored_packs
from mmprep.dataset.parts import PartEntry
from mmprep.dataset.shard_reader import stored_type
from mmprep.dataset.shards import TensorInfo, read_header
from mmprep.packing.order import members

Fault = tuple[str, str]  # a file, and what is wrong with it
_ITEMS_AT_ONCE = 1 << 14


def index_faults(catalog: Catalog, threads: Executor) -> Iterator[Fault]:
    """Yield each table that disagrees with another, or with a shard. All the files must be intact."""
    for split in SPLITS:
        yield from _list_faults(catalog, split)
    yield from _media_faults(catalog)
    yield from filter(None, threads.map(partial(_part_fault, catalog), catalog.parts))


def _header(catalog: Catalog, shard: str) -> dict[str, TensorInfo]:
    return read_header(catalog.folder, shard) if shard in catalog.files else {}


def _list_faults(catalog: Catalog, split: str) -> Iterator[Fault]:
    counts = np.array([[each.sample_count, each.pack_count] for each in catalog.parts], int).reshape(-1, 2)
    sample_counts, pack_counts = counts.T * [each.split == split for each in catalog.parts]
    parts, runs = map(to_numpy, catalog.sample_order(split).columns)
    if not _are_below(parts, len(counts)) or (totals(parts, runs, count=len(counts)) != sample_counts).any():
        yield catalog.version.name, f"does not list each {split} sample exactly once"
    parts, rows = (to_numpy(catalog.pack_list(split)[name]).astype(np.int64) for name in ("part", "row"))
    is_known = _are_below(parts, len(counts)) and ((rows >= 0) & (rows < pack_counts[parts])).all()
    listings = np.unique(stored_packs(catalog.pack_list(split)), return_counts=True)[1]
    repeats = [source.get("repeat", 1) for source in catalog.version.recipe.get("sources", ()) if split == "train"]
    if not is_known or len(listings) != pack_counts.sum() or not np.isin(listings, [1, *repeats]).all():
        yield catalog.version.name, f"does not list each {split} pack exactly once, or as often as it is repeated"


def _media_faults(catalog: Catalog) -> Iterator[Fault]:
    @cache
    def held(shard: str) -> np.ndarray:
        """Return a digest of each of its tensors, sorted."""
        return np.sort([_digest(name, *about) for name, about in _header(catalog, shard).items()])

    for name in dict.fromkeys(entry.media for entry in catalog.parts):
        table = catalog.table(name)
        for window in windows(table.rows, _ITEMS_AT_ONCE):
            rows = tensors_in(table.take(np.arange(window.start, window.stop), ["tensors"])).to_pylist()
            for tensor in (Tensor(**row) for row in rows):
                claim = _digest(tensor.tensor, *stored_type(tensor), tensor.offset, tensor.nbytes)
                digests = held(tensor.shard)
                if (at := np.searchsorted(digests, claim)) == len(digests) or digests[at] != claim:
                    yield name, f"disagrees with {tensor.shard} about the tensor {tensor.tensor}"
                    return


def _digest(name: str, dtype: str, shape: tuple[int, ...], offset: int, nbytes: int) -> int:
    return int.from_bytes(key_of(name, dtype, shape, offset, nbytes)[:7])


def _part_fault(catalog: Catalog, entry: PartEntry) -> Fault | None:
    samples = catalog.whole(entry.samples, ["pack", "token_start", "length", "media"])
    packs = catalog.whole(entry.packs, ["samples", "shard", "tokens"])
    counts = len(samples), len(packs), catalog.table(entry.media).rows
    if counts != (entry.sample_count, entry.pack_count, entry.media_count):
        return entry.samples, "is in a part that has other counts than the list of parts gives it"
    listed, sizes = to_numpy(one_array(packs["samples"]).flatten()), np.diff(list_offsets(packs["samples"]))
    pack_of_sample = to_numpy(samples["pack"])
    is_each_once = np.array_equal(np.sort(listed), np.arange(len(samples)))
    if not is_each_once or (pack_of_sample[listed] != np.arange(len(packs)).repeat(sizes)).any():
        return entry.packs, "does not hold each sample exactly once"
    if not _are_below(to_numpy(one_array(samples["media"]).flatten()), entry.media_count):
        return entry.samples, "names media that the media table lacks"
    if (totals(pack_of_sample, to_numpy(samples["length"]), count=len(packs)) != to_numpy(packs["tokens"])).any():
        return entry.samples, "disagrees with its packs about where its samples lie"
    if shard := _disagreeing_shard(catalog, samples, one_array(packs["shard"]).dictionary_encode()):
        return entry.samples, f"disagrees with {shard} about where its samples lie"
    return None


def _disagreeing_shard(catalog: Catalog, samples: pa.Table, shards: pa.DictionaryArray) -> str | None:
    starts, lengths = to_numpy(samples["token_start"]), to_numpy(samples["length"])
    shard_of_sample = to_numpy(shards.indices)[to_numpy(samples["pack"])]
    for own in members(shard_of_sample):
        shard: str = shards.dictionary[shard_of_sample[own[0]]].as_py()
        if (tensor := _header(catalog, shard).get("sample_offsets")) is None:
            return shard
        offsets = np.frombuffer(catalog.folder.read_range(shard, tensor.offset, tensor.nbytes), np.int64)
        at = np.searchsorted(offsets, starts[own]).clip(0, len(offsets) - 2)
        if (offsets[at] != starts[own]).any() or (np.diff(offsets)[at] != lengths[own]).any():
            return shard
    return None


def _are_below(numbers: np.ndarray, count: int) -> bool:
    return not len(numbers) or bool(0 <= numbers.min() <= numbers.max() < count)
