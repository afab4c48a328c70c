"""Finding stored media outside a folder's own records: in its published versions, or in another dataset."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from mmprep.errors import DatasetError
from mmprep.store.cache import Cache
from mmprep.store.folder import Folder
from mmprep.store.media_writer import RECORDS, open_media_cache, shards_of
from mmprep.store.shards import rows_by_shard, usable_files
from mmprep.store.tables import is_intact, read_table, to_numpy, write_table
from mmprep.store.version import load_version


def _published_records(folder: Folder, keys: np.ndarray) -> Iterator[pa.Table]:
    """Yield, shard by shard, records for those of `keys` that the current version holds."""
    with suppress(DatasetError):
        version = load_version(folder)
        if is_intact(folder, name := version.tables["media"]):
            table = read_table(folder, name).drop_columns(["kind", "path", "plan"])
            table = table.filter(np.isin(to_numpy(table["key"]), keys))
            for shard, numbers in rows_by_shard(table):
                rows, info = table.take(numbers), version.files[shard]
                if usable_files(folder, {shard: info}):
                    more = {"shard_bytes": info.bytes, "shard_checksum": info.checksum, "reason": None, "message": None}
                    for column, value in more.items():
                        rows = rows.append_column(
                            column, pa.repeat(pa.scalar(value, RECORDS.field(column).type), len(rows))
                        )
                    yield rows.select(RECORDS.names)


def media_cache_with(folder: Folder, keys: np.ndarray, other: Folder | None) -> Cache:
    """Open the media cache, after taking the `keys` that it lacks from the published version, and then from `other`."""
    cache = open_media_cache(folder)
    missing = keys[cache.find(keys) < 0]
    if len(missing) and _adopt_from_versions(folder, missing):
        cache = open_media_cache(folder)
        missing = keys[cache.find(keys) < 0]
    if len(missing) and other is not None:
        _take_media(folder, other, missing)
        cache = open_media_cache(folder)
    return cache


def _adopt_from_versions(folder: Folder, keys: np.ndarray) -> bool:
    """Record published items again, as after work/ was deleted. Return whether there were any."""
    return bool([write_table(folder, "work/media/", records) for records in _published_records(folder, keys)])


def _take_media(folder: Folder, other: Folder, keys: np.ndarray) -> None:
    """Link or copy the shards of `other` that hold any of `keys`. Nothing in `other` changes."""
    cache = open_media_cache(other, tidy=False)
    found = cache.find(keys)
    fragments = np.unique(cache.records.fragments_of(found[found >= 0]))
    for group in (map(cache.records.fragment, fragments.tolist()), _published_records(other, keys[found < 0])):
        for records in group:
            for shard in shards_of(records):
                write_table(folder, "work/media/", records)
                folder.copy_from(other, shard)
