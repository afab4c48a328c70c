"""Stored media is also found outside the work cache: in the published version, another dataset or the raw store."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import to_numpy
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import is_intact, read_table, write_table
from mmprep.dataset.shards import DTYPES, rows_by_shard, usable_files
from mmprep.dataset.version import load_version
from mmprep.errors import DatasetError, MmprepError
from mmprep.pipeline.work.cache import CachedResults, Namespace, WorkCache
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.media_writer import MEDIA_RESULTS, open_media_cache, shards_of, tensor_name


def _published_results(folder: Folder, keys: np.ndarray) -> Iterator[pa.Table]:
    """Yield, shard by shard, results for those of `keys` that the current version holds."""
    with suppress(DatasetError):
        version = load_version(folder)
        if is_intact(folder, name := version.media_file):
            table = read_table(folder, name).drop_columns(["kind", "path", "plan"])
            table = table.filter(np.isin(to_numpy(table["key"]), keys))
            for shard, numbers in rows_by_shard(table):
                rows, info = table.take(numbers), version.files[shard]
                if usable_files(folder, {shard: info}):
                    more = {"shard_bytes": info.bytes, "shard_checksum": info.checksum, "reason": None, "message": None}
                    for column, value in more.items():
                        rows = rows.append_column(
                            column, pa.repeat(pa.scalar(value, MEDIA_RESULTS.field(column).type), len(rows))
                        )
                    yield rows.select(MEDIA_RESULTS.names)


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
    """Link or copy the shards of `other` that hold any of `keys`. Nothing in `other` changes."""
    cache = open_media_cache(WorkCache(other, read_only=True))
    found = cache.find(keys)
    fragments = np.unique(cache.table.fragments_of(found[found >= 0]))
    for group in (map(cache.table.fragment, fragments.tolist()), _published_results(other, keys[found < 0])):
        for results in group:
            for shard in shards_of(results):
                write_table(folder, Namespace.MEDIA.prefix(), results)
                folder.copy_from(other, shard)


@dataclass(frozen=True)
class RawItem:
    """This says where an item lies raw. Another store can be made of it with no decoding."""

    folder: Folder
    shard: str
    tensor: str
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
        dtype = "I16" if len(shape) == 1 else "U8"
        if tensor_name(dtype, shape, data) != self.tensor:
            return None
        return np.frombuffer(data, DTYPES[dtype]).reshape(shape)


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
