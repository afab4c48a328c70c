"""Stored media is also found outside the work cache: in the published version, another dataset or the raw store."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import chain, product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.common.arrays import KEY_DTYPE, distinct, is_among, one_array, side_by_side, to_numpy
from mmprep.dataset.compaction import ShardUse, TensorCopier
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import FileInfo, write_table
from mmprep.dataset.shards import DTYPES, tensor_name, usable_files
from mmprep.dataset.upgrade import open_catalog
from mmprep.dataset.version import load_version
from mmprep.errors import DatasetError, MmprepError
from mmprep.packing.order import members
from mmprep.pipeline.work.cache import CachedResults, Namespace, WorkCache
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.media_writer import MEDIA_RESULTS, open_media_cache, shards_of


def _published_results(folder: Folder, keys: np.ndarray) -> Iterator[pa.Table]:
    """Yield, shard by shard, results for those of `keys` that the current version holds."""
    with suppress(DatasetError):
        catalog, wanted, pieces = open_catalog(folder, load_version(folder)), np.sort(keys), []
        for name in filter(folder.is_intact, dict.fromkeys(entry.media for entry in catalog.parts)):
            if len(rows := np.flatnonzero(is_among(to_numpy(catalog.whole(name, ["key"])["key"]), wanted))):
                items = catalog.table(name).take(rows, ["key", "backend", "method", "tensors"])
                decoded = pa.Table.from_struct_array(pc.list_element(items["tensors"], 0))
                pieces.append(side_by_side(items.drop_columns("tensors"), decoded))
        if not pieces:
            return
        table = pa.concat_tables(pieces)
        table = table.take(distinct(to_numpy(table["key"]))[0])
        shards = one_array(table["shard"]).dictionary_encode()
        files = {name: catalog.files[name] for name in shards.dictionary.to_pylist()}
        usable = usable_files(folder, files)
        for shard, rows in zip(files, members(to_numpy(shards.indices)), strict=True):
            if shard in usable:
                yield _in_shard(table.take(rows), files[shard])


def _in_shard(results: pa.Table, info: FileInfo) -> pa.Table:
    more = {"shard_bytes": info.bytes, "shard_checksum": info.checksum, "reason": None, "message": None}
    columns = {
        name: pa.repeat(pa.scalar(value, MEDIA_RESULTS.field(name).type), len(results)) for name, value in more.items()
    }
    return side_by_side(results, pa.table(columns)).select(MEDIA_RESULTS.names).cast(MEDIA_RESULTS)


def media_cache_with(work: WorkCache, keys: np.ndarray, other: Folder | None) -> CachedResults:
    """Open the media cache, after taking the `keys` that it lacks from the published version, and then from `other`."""
    cache = open_media_cache(work)
    missing = keys[cache.find(keys) < 0]
    if len(missing) and _adopt_from_versions(work.folder, missing):
        cache = open_media_cache(work)
        missing = keys[cache.find(keys) < 0]
    if len(missing) and other is not None:
        _take_media(work.folder, other, missing)
        cache = open_media_cache(work)
    return cache


def _adopt_from_versions(folder: Folder, keys: np.ndarray) -> bool:
    """Cache the published items again, as after work/ was deleted. Return whether there were any."""
    return bool(
        [write_table(folder, Namespace.MEDIA.prefix(), results) for results in _published_results(folder, keys)]
    )


def _take_media(folder: Folder, other: Folder, keys: np.ndarray) -> None:
    """Take those of `keys` that `other` holds, and nothing else. Nothing in `other` changes.

    A shard is linked if all of it is wanted. What is wanted of a damaged one is decoded again.
    """
    cache = open_media_cache(WorkCache(other, read_only=True))
    found = cache.find(keys)
    rows = np.sort(found[found >= 0])
    cached = (cache.table.take(rows[held]) for _, held in cache.table.by_fragment(rows))
    copier, copied = TensorCopier(folder), []
    for results in chain(cached, _published_results(other, keys[found < 0])):
        for shard, info in shards_of(results).items():
            if (use := ShardUse([results])).is_whole(other, shard, info):
                write_table(folder, Namespace.MEDIA.prefix(), results)
                folder.copy_from(other, shard)
            else:
                with suppress(DatasetError):
                    copier.copy(other, shard, use.offsets(shard))
                    copied.append(results)
    copier.finish()
    if copied:
        moved = copier.relocated_tensors(pa.concat_tables(copied))
        for shard, info in copier.files.items():
            write_table(
                folder, Namespace.MEDIA.prefix(), _in_shard(moved.filter(pc.equal(moved["shard"], shard)), info)
            )


@dataclass(frozen=True)
class RawItem:
    """This says where an item lies raw. Another store can be made of it with no decoding."""

    folder: Folder
    shard: str
    tensor: str
    dtype: str
    offset: int
    nbytes: int
    backend: str
    method: str

    def read(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """Return the item, or None if it is damaged or cannot be read from here. Its source is then decoded."""
        try:
            data = self.folder.read_range(self.shard, self.offset, self.nbytes)
        except (OSError, MmprepError, MemoryError):
            return None
        if tensor_name(self.dtype, shape, data) != self.tensor:
            return None
        return np.frombuffer(data, DTYPES[self.dtype]).reshape(shape)


class RawItems:
    """This finds raw items in some folders, and copies nothing. The caller has a number for each of its `keys`."""

    def __init__(self, folders: list[Folder], numbers: np.ndarray, keys: np.ndarray) -> None:
        self._found: list[_Found] = []
        order = np.argsort(numbers)
        numbers, keys = numbers[order], keys[order]
        for folder, is_published in product(folders, (False, True)):
            if not len(keys):
                break
            results, rows = (_find_published if is_published else _find_cached)(folder, keys)
            if (is_found := rows >= 0).any():
                self._found.append(_Found(folder, results, numbers[is_found], rows[is_found]))
            numbers, keys = numbers[~is_found], keys[~is_found]

    @classmethod
    def none(cls) -> "RawItems":
        return cls([], np.empty(0, np.int64), np.empty(0, KEY_DTYPE))

    def has(self, numbers: np.ndarray) -> np.ndarray:
        """Say for each of these numbers whether its item was found."""
        return np.isin(numbers, np.concatenate([numbers[:0], *(found.numbers for found in self._found)]))

    def of(self, numbers: np.ndarray) -> list[RawItem | None]:
        items: list[RawItem | None] = [None] * len(numbers)
        for found in self._found:
            rows = _look_up(found.numbers, found.rows, numbers)
            places = np.flatnonzero(rows >= 0)
            results = found.results.take(rows[places]).select([each.name for each in fields(RawItem)[1:]])
            for place, result in zip(places.tolist(), results.to_pylist(), strict=True):
                items[place] = RawItem(found.folder, **result)
        return items


class _Found(NamedTuple):
    folder: Folder
    results: FragmentedTable | pa.Table
    numbers: np.ndarray  # sorted
    rows: np.ndarray  # for each number, its row of `results`


def _find_cached(folder: Folder, keys: np.ndarray) -> tuple[FragmentedTable, np.ndarray]:
    """Return the folder's results, and each key's row in them, or -1."""
    cache = open_media_cache(WorkCache(folder, read_only=True))
    cache.keep_only(cache.table.is_set("shard"))
    return cache.table, cache.find(keys)


def _find_published(folder: Folder, keys: np.ndarray) -> tuple[pa.Table, np.ndarray]:
    """Return results from the current version, and each key's row in them, or -1."""
    results = pa.concat_tables(list(_published_results(folder, keys)) or [MEDIA_RESULTS.empty_table()])
    order = np.argsort(held := to_numpy(results["key"]))
    return results, _look_up(held[order], order, keys)


def _look_up(sorted_keys: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the value of each wanted key, or -1."""
    if not len(sorted_keys):
        return np.full(len(wanted), -1)
    at = np.searchsorted(sorted_keys, wanted, "right") - 1
    return np.where(sorted_keys[at] == wanted, values[at], -1)
