"""Finished work lies under work/, and is found again by a hash of everything that it depends on.

Every file there ends in its own checksum, and belongs to a `Namespace`. That list alone says what a build checks and
prunes, and what `verify` reads. Nothing in it is needed to open a dataset.
"""

import time
from collections.abc import Iterable, Sequence
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from mmprep.common.arrays import first_words, key_order, table_of, windows
from mmprep.common.hashing import checksum
from mmprep.dataset.folder import Folder, stated_checksum
from mmprep.dataset.index import write_table
from mmprep.executors.base import Executor, Job
from mmprep.executors.supervision import run_or_stop
from mmprep.pipeline.work.fragments import FragmentedTable

T = TypeVar("T")
# Raise this when the columns or the fields of a work file change. A build empties a cache that has another.
_LAYOUT = b"3\n"
LAYOUT_FILE = "work/layout"
_CHECKED_BY_ONE_JOB_BYTES = 1 << 28  # The driver reads less than this sooner than a worker starts.
_FLUSH_SECONDS = 30
_FLUSH_ROWS = 50_000
_SEARCH_ROWS = 1 << 18


class Pruning(Enum):
    WHEN_UNUSED = auto()  # once a build has published without it
    WHEN_REPLACED = auto()  # The namespace holds one value.
    WITH_ITS_SHARD = auto()  # by `gc`


class Namespace(StrEnum):
    """Each is a folder under work/."""

    pruning: Pruning

    def __new__(cls, name: str, pruning: Pruning = Pruning.WHEN_UNUSED) -> "Namespace":
        member = str.__new__(cls, f"work/{name}")
        member._value_, member.pruning = f"work/{name}", pruning
        return member

    SLICES = "slices", Pruning.WHEN_REPLACED  # how each manifest was cut
    ROWS = "rows"  # parsed rows
    INLINE = "inline"  # media that rows hold themselves
    EXCLUDED = "excluded", Pruning.WHEN_REPLACED  # the row that each FILE:LINE of `rows.exclude` named
    ARCHIVES = "archives"  # the index of each zip or tar
    FILES = "files"  # each media file's hash
    PROBES = "probes"
    IDENTITIES = "identities"  # the hash that a file would have as a video
    PLANS = "plans"
    MEDIA = "media", Pruning.WITH_ITS_SHARD  # where each item is stored, or why it cannot be decoded
    HASHES = "hashes"  # the perceptual hash of each item
    VERDICTS = "verdicts"  # whether two items are near copies
    TOKENIZER = "tokenizer"
    TOKENS = "tokens"
    BUCKETS = "buckets"  # each block's packs
    SHARDS = "shards"  # the token shard and the parts that hold each run of packs
    SETTLED = "settled", Pruning.WHEN_REPLACED  # the files of `MEDIA` that there were when a build last finished
    LAST = "last", Pruning.WHEN_REPLACED  # what the last build was made from

    def prefix(self, key: bytes | None = None) -> str:
        """Return the start of a new file's name. `WorkCache.files_by_key` finds only a file that has a key."""
        return f"{self}/" if key is None else f"{self}/{key.hex()}-"


class WorkCache:
    """Whoever writes to it holds the folder's lock. With `executor`, workers check large amounts of files."""

    def __init__(self, folder: Folder, executor: Executor[Any] | None = None, *, read_only: bool = False) -> None:
        self.folder, self._executor, self._read_only = folder, executor, read_only
        self._intact: set[str] = set()
        self._used: set[str] = set()
        if not read_only and not self._has_our_layout:
            self.forget(filter(stated_checksum, folder.all_files("work")))  # Its namespaces may have been others.
            folder.write(LAYOUT_FILE, _LAYOUT)
            self._has_our_layout = True

    @cached_property
    def _has_our_layout(self) -> bool:
        return self.folder.exists(LAYOUT_FILE) and self.folder.read(LAYOUT_FILE) == _LAYOUT

    def all_files(self) -> list[str]:
        return [name for namespace in Namespace for name in self._sizes(namespace)]

    def _sizes(self, namespace: Namespace) -> dict[str, int]:
        return {name: about.size for name, about in self.folder.files_in(namespace).items() if stated_checksum(name)}

    def files(self, namespace: Namespace) -> list[str]:
        """Return the intact files, oldest first. A damaged one is deleted, and so gets made again."""
        sizes = self._sizes(namespace) if self._has_our_layout else {}
        intact = self.intact_among(sizes)
        for name in () if self._read_only else sizes.keys() - intact:
            self.folder.delete(name)
        return [name for name in sizes if name in intact]

    def files_by_key(self, namespace: Namespace) -> dict[bytes, str]:
        names = {name: name.rpartition("/")[2].rpartition("-")[0] for name in self.files(namespace)}
        return {bytes.fromhex(key): name for name, key in names.items() if len(key) == 32}

    def intact_among(self, sizes: dict[str, int]) -> set[str]:
        """Return those of some files, given with their sizes, that match the checksum in their name."""
        unchecked = {name: size for name, size in sizes.items() if name not in self._intact}
        if self._executor is None or sum(unchecked.values()) < _CHECKED_BY_ONE_JOB_BYTES:
            self._intact |= _intact(self.folder, list(unchecked))
        else:
            jobs = (Job(_intact, (self.folder, names)) for names in _batches(unchecked))
            self._intact.update(name for _, names in run_or_stop(self._executor, jobs) for name in names)
        return self._intact & sizes.keys()

    def keep(self, names: Iterable[str]) -> None:
        """Note that this build rests on these files, which it has checked or has just written."""
        self._used.update(names := list(names))
        self._intact.update(names)

    def note_intact(self, names: Iterable[str]) -> None:
        """Note that this build has just written these files, so that they need no check."""
        self._intact.update(names)

    def forget(self, names: Iterable[str]) -> None:
        """Delete these files now."""
        for name in names:
            self.folder.delete(name)
            self._used.discard(name)

    def release(self, names: Iterable[str]) -> None:
        """Undo `keep`."""
        self._used.difference_update(names)

    def prune(self) -> None:
        """Delete the files that the published build does not rest on."""
        for namespace in Namespace:
            if namespace.pruning is Pruning.WHEN_UNUSED:
                for name in self._sizes(namespace).keys() - self._used:
                    self.folder.delete(name)

    def load(self, namespace: Namespace, kind: type[T]) -> T | None:
        """Return the one value of a namespace."""
        names = self.files(namespace)
        return msgspec.json.decode(self.folder.read(names[-1]), type=kind) if names else None

    def save(self, namespace: Namespace, value: object) -> None:
        data, earlier = msgspec.json.encode(value), self.files(namespace)
        if (name := f"{namespace.prefix()}{checksum(data)}.json") not in earlier:
            self.folder.write(name, data)
        for other in set(earlier) - {name}:
            self.folder.delete(other)


class CachedResults:
    """Small results share files, as the rows of a table with a `key` column. Of two with one key, the newer counts."""

    def __init__(self, cache: WorkCache, namespace: Namespace, schema: pa.Schema, *, kept: Sequence[str] = ()) -> None:
        self._cache, self._namespace = cache, namespace
        self.table = FragmentedTable(cache.folder, cache.files(namespace), schema, kept=kept)
        keys = self.table.column("key")
        self._order = key_order(keys)
        self._sorted = keys[self._order]
        self._waiting: list[dict[str, Any]] = []
        self._flushed = time.monotonic()

    def keep_only(self, usable: np.ndarray) -> None:
        kept = usable[self._order]
        self._order, self._sorted = self._order[kept], self._sorted[kept]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's row in `table`, or -1. Results that were added since it was opened are not found."""
        rows = np.full(len(keys), -1)
        if not len(self._sorted):
            return rows
        order = np.argsort(first_words(keys))  # A search for keys in order stays within the processor's caches.
        for window in windows(len(keys), _SEARCH_ROWS):
            wanted = keys[order[window]]
            at = np.searchsorted(self._sorted, wanted, "right") - 1
            rows[order[window]] = np.where(self._sorted[at] == wanted, self._order[at], -1)
        del order
        self._cache.keep(self.table.names_holding(rows[rows >= 0]))
        return rows

    def add(self, result: dict[str, Any]) -> None:
        self._waiting.append(result)
        if len(self._waiting) >= _FLUSH_ROWS or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            table = table_of(self._waiting, self.table.schema)
            self._cache.keep([write_table(self._cache.folder, self._namespace.prefix(), table)])
        self._waiting, self._flushed = [], time.monotonic()


def _batches(sizes: dict[str, int]) -> list[list[str]]:
    batches: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if room <= 0:
            batches.append([])
            room = _CHECKED_BY_ONE_JOB_BYTES
        batches[-1].append(name)
        room -= size
    return batches


def _intact(folder: Folder, names: list[str]) -> set[str]:
    return {name for name in names if folder.is_intact(name)}
