"""Local copies of remote bytes lie in a folder of limited size, which any number of processes may share.

A build keeps small objects, downloads and a remote dataset's tables here. The loader keeps ranges of shards and tables.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from msgspec import Struct

DEFAULT_CACHE_BYTES = 10 << 30
_FILL_AFTER_EVICTION = 0.8


class LocalCopies(Struct, frozen=True, array_like=True):
    """A key must stand for one content for ever. The copies that were used longest ago make room for new ones."""

    folder: bytes
    max_bytes: int
    disk_share: float = 1.0  # of the space that would be free without them

    def read(self, key: bytes, size: int | None = None) -> bytes | None:
        """Return a copy, if there is one, and if it has the size that is given."""
        with suppress(OSError), self._open(key) as file:
            data = file.read()
            if size in (None, len(data)):
                return data
        return None

    def keep(self, copies: Mapping[bytes, bytes | memoryview]) -> None:
        """Keep as many of these as one eviction makes room for. Without them a run is only slower, so none fails."""
        kept, room = {}, self.max_bytes * (1 - _FILL_AFTER_EVICTION)
        for key, data in copies.items():
            if len(data) <= room:
                kept[key] = data
                room -= len(data)
        with suppress(OSError):
            if kept:
                self._make_room(sum(map(len, kept.values())))
            for key, data in kept.items():
                (partial := self._partial_path(key)).write_bytes(data)
                partial.replace(self._path(key))

    def open_or_fetch(self, key: bytes, fetch: Callable[[IO[bytes]], None]) -> IO[bytes]:
        """Open a copy, after `fetch` has written it if there is none. Even one that is over the limit is kept."""
        with suppress(FileNotFoundError):
            return self._open(key)
        partial = self._partial_path(key)
        try:
            with open(partial, "w+b") as target:
                fetch(target)
                target.flush()
                with suppress(OSError):
                    self._make_room(target.tell(), spared=partial)
                    partial.replace(self._path(key))
                target.seek(0)
                return open(os.dup(target.fileno()), "rb")  # It stays readable if it is evicted.
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, key: bytes) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: bytes) -> Path:
        return Path(os.fsdecode(self.folder), key.hex()[:2], key.hex())

    def _partial_path(self, key: bytes) -> Path:
        path = self._path(key).with_name(uuid.uuid4().hex)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _open(self, key: bytes) -> IO[bytes]:
        with suppress(OSError):
            os.utime(self._path(key))
        return open(self._path(key), "rb")

    def _make_room(self, size: int, spared: Path | None = None) -> None:
        """Add `size` to the running total, which lies in a file, and evict copies if that passes the limit."""
        root = Path(os.fsdecode(self.folder))
        root.mkdir(parents=True, exist_ok=True)
        with open(root / "bytes", "a+") as total:
            fcntl.flock(total, fcntl.LOCK_EX)
            total.seek(0)
            used = int(text) if (text := total.read()).isdigit() else self.max_bytes
            limit = min(self.max_bytes, (used + shutil.disk_usage(root).free) * self.disk_share)
            if used + size > limit:
                used = _evict(root, min(limit * _FILL_AFTER_EVICTION, limit - size), spared)
            total.truncate(0)
            total.write(str(used + size))


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mmprep")


def loader_copies(cache_dir: str | os.PathLike[str] | None = None, max_bytes: int = DEFAULT_CACHE_BYTES) -> LocalCopies:
    """Return the copies that outlast a run: in `cache_dir`, or else in the user's cache."""
    return LocalCopies(os.fsencode(Path(cache_dir or user_cache(), "copies").absolute()), max_bytes)


def _evict(root: Path, target_bytes: float, spared: Path | None) -> int:
    """Remove the copies that were used longest ago. Return the bytes that remain."""
    copies = []
    for path in set(root.glob("??/*")) - {spared}:
        with suppress(FileNotFoundError):
            copies.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    used = sum(size for _, size, _ in copies)
    for _, size, path in sorted(copies):
        if used <= target_bytes:
            break
        path.unlink(missing_ok=True)
        used -= size
    return used
