"""Removing what no kept version needs, and compacting shards that are mostly dead."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from mmprep.common.arrays import KEY_DTYPE, to_numpy
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import MEDIA, FileInfo, read_table, write_index
from mmprep.dataset.shards import read_header, usable_files
from mmprep.dataset.version import Version, all_versions, fingerprint_in, load_version
from mmprep.errors import DatasetError
from mmprep.pipeline.work.cache import Namespace, WorkCache
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.media_writer import (
    MEDIA_RESULTS,
    MediaWriter,
    open_media_cache,
    recover_open_shards,
    shards_of,
    tensor_name,
)

KEEP_VERSIONS = 3
_LIVE_SHARE = 0.5  # A shard with less of its bytes in use is compacted.
# An item that was encoded twice may have two different sets of bytes, so more than its address follows it.
_PLACE = ["shard", "offset", "tensor", "nbytes", "encoding", "frame_ends"]
_HASH = "[0-9a-f]{32}"
_OURS = re.compile(
    rf"(media|packs)/{_HASH}\.safetensors|index/(media|rejects|(samples|packs)-(train|validation))-{_HASH}\.arrow"
    rf"|(tokenizer|versions)/{_HASH}\.json|work/[a-z]+/({_HASH}-)?{_HASH}\.(arrow|json|bin)"
)


@dataclass
class Collected:
    dry_run: bool
    versions_kept: list[str] = field(default_factory=list)
    versions_removed: list[str] = field(default_factory=list)
    files_removed: int = 0
    shards_compacted: int = 0
    bytes_freed: int = 0


def collect(folder: Folder, *, keep_days: float, dry_run: bool) -> Collected:
    """The caller holds the folder's lock."""
    current = load_version(folder)
    work = WorkCache(folder, read_only=dry_run)
    if not dry_run:
        recover_open_shards(folder)
        folder.clear_scratch()
    kept, removed = _versions(folder, current, keep_days)
    result = Collected(dry_run, [version.fingerprint for version in kept], list(map(fingerprint_in, removed)))
    before = _our_files(folder)
    results = FragmentedTable(folder, work.files(Namespace.MEDIA), MEDIA_RESULTS)
    holders = {name: shards_of(table).keys() for name, table in zip(results.names, results, strict=True)}

    # Media decoded since the last publication belongs to a build that is still to be finished.
    pending = {
        shard
        for name, about in folder.files_in(Namespace.MEDIA).items()
        if about.modified > current.published_at
        for shard in holders.get(name, ())
    }
    live = _mostly_dead(folder, kept)
    result.shards_compacted = len(live)
    if live and not dry_run:
        kept = _compact(folder, kept, current, live)
    needed = {name for version in kept for name in (version.name, *version.files)}
    needed = (needed | pending) - live.keys()
    doomed = [name for name in before if not name.startswith("work/") and name not in needed]
    doomed += [name for name, shards in holders.items() if shards and not shards <= needed]
    # Versions go first, so that a crash leaves none that names a missing file.
    for name in [] if dry_run else sorted(doomed, key=lambda name: not name.startswith("versions/")):
        folder.delete(name)
    result.files_removed = len(doomed)
    moved = sum(int(to_numpy(rows["nbytes"]).sum()) for rows in live.values())
    result.bytes_freed = (
        sum(before[name] for name in doomed) - moved
        if dry_run
        else sum(before.values()) - sum(_our_files(folder).values())
    )
    return result


def _our_files(folder: Folder) -> dict[str, int]:
    subfolders = ("media", "packs", "index", "tokenizer", "versions", Namespace.MEDIA)
    return {
        name: about.size for sub in subfolders for name, about in folder.files_in(sub).items() if _OURS.fullmatch(name)
    }


def _versions(folder: Folder, current: Version, keep_days: float) -> tuple[list[Version], list[str]]:
    """Return the versions to keep, newest first, and the files of the others."""
    versions, removed = all_versions(folder, current)
    oldest = time.time() - keep_days * 86_400
    replaced_at = _replacement_times(versions)
    kept = versions[:KEEP_VERSIONS] + [old for old in versions[KEEP_VERSIONS:] if replaced_at[old.fingerprint] > oldest]
    return kept, removed + [version.name for version in versions if version not in kept]


def _replacement_times(newest_first: list[Version]) -> dict[str, float]:
    """Return when each earlier version was last current, by fingerprint. A job may have opened it until then.

    That is when the next one was published. A version that becomes current again gets a new time, which can only make
    the one before it seem younger. But a build that died before its commit leaves a version that never was current,
    so a later one that names the version it replaced counts too.
    """
    times = {older.fingerprint: max(newer.published_at, older.published_at) for newer, older in pairwise(newest_first)}
    for version in newest_first:
        if isinstance(version.replaces, str) and version.replaces in times:
            times[version.replaces] = max(times[version.replaces], version.published_at)
    return times


def _mostly_dead(folder: Folder, kept: list[Version]) -> dict[str, pa.Table]:
    """Return the media shards that are worth compacting, with their rows that are in use."""
    names = dict.fromkeys(version.media_file for version in kept)
    media = FragmentedTable(folder, list(names), MEDIA)
    shards = {name: info for version in kept for name, info in version.files.items() if name.startswith("media/")}
    numbers = {name: number for number, name in enumerate(shards)}
    owners = np.concatenate(
        [np.array([numbers[name] for name in table["shard"].to_pylist()], np.int64) for table in media]
    )
    places = np.rec.fromarrays([owners, media.column("key")])
    rows = np.unique(places, return_index=True)[1]
    used = np.bincount(owners[rows], media.column("nbytes")[rows], len(shards))
    sparse = {}
    for name, info in shards.items():
        used_bytes = used[numbers[name]]
        if used_bytes < _LIVE_SHARE * info.bytes and used_bytes < _LIVE_SHARE * _tensor_bytes(folder, name, info):
            sparse[name] = media.take(rows[owners[rows] == numbers[name]])
    return sparse


def _tensor_bytes(folder: Folder, shard: str, info: FileInfo) -> int:
    """Return the size of a shard without its header, or 0 for a damaged one, which must not be compacted."""
    if not usable_files(folder, {shard: info}):
        return 0
    try:
        return sum(tensor.nbytes for tensor in read_header(folder, shard).values())
    except ValueError:
        return 0


def _compact(folder: Folder, kept: list[Version], current: Version, live: dict[str, pa.Table]) -> list[Version]:
    """Copy the live items to new shards, and point each kept version at them. Fingerprints stay as they are."""
    writer = MediaWriter(folder, tensors=sum(map(len, live.values())))
    for shard, rows in live.items():
        for row, tensor in zip(rows.to_pylist(), _tensors(folder, shard, rows), strict=True):
            writer.add(
                row["key"], tensor, **{name: row[name] for name in ("encoding", "frame_ends", "backend", "method")}
            )
    writer.seal()
    cache = open_media_cache(WorkCache(folder))
    cache.keep_only(
        np.repeat([not shards_of(t).keys() & live.keys() for t in cache.table], np.diff(cache.table.offsets))
    )

    rewritten = []
    for version in kept:
        if version.files.keys() & live.keys():
            files = {name: info for name, info in version.files.items() if name not in (*live, version.media_file)}

            def pieces(version: Version = version, files: dict = files) -> Iterator[pa.Table]:
                for batch in read_table(folder, version.media_file).to_batches():
                    rows = batch.to_pylist()
                    moving = [row for row in rows if row["shard"] in live]
                    found = cache.table.take(cache.find(np.array([row["key"] for row in moving], KEY_DTYPE)))
                    files.update(shards_of(found))
                    for row, place in zip(moving, found.select(_PLACE).to_pylist(), strict=True):
                        row.update(place)
                    yield pa.Table.from_pylist(rows, MEDIA)

            name, files[name] = write_index(folder, "index/media-", MEDIA, pieces())
            version = replace(version, tables=version.tables | {"media": name}, files=dict(sorted(files.items())))
            folder.write(version.name, version.encode())
            if version.fingerprint == current.fingerprint:
                folder.commit(version.encode())
        rewritten.append(version)
    return rewritten


def _tensors(folder: Folder, shard: str, rows: pa.Table) -> Iterator[np.ndarray]:
    header = read_header(folder, shard)
    with folder.open(shard) as file:
        for row in rows.select(["tensor", "offset", "nbytes"]).to_pylist():
            about = header[row["tensor"]]
            file.seek(row["offset"])
            data = file.read(row["nbytes"])
            if tensor_name(about.dtype, about.shape, data) != row["tensor"]:
                raise DatasetError(f"{folder.path(shard)} is damaged. Run `mmprep verify`, then build again.")
            yield np.frombuffer(data, about.numpy_dtype).reshape(about.shape)
