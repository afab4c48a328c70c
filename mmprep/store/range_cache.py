"""A size-capped folder of byte ranges of remote shards, which any number of processes may share."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mmprep.hashing import key_of

DEFAULT_BYTES = 10 << 30
_AFTER_EVICTION = 0.8


def _default_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mmprep")


@dataclass(frozen=True)
class RangeCache:
    """Items are always read whole, so it keeps exactly the ranges that were asked for, and nothing around them."""

    folder: str = field(default_factory=_default_folder)
    max_bytes: int = DEFAULT_BYTES

    def get(self, name: str, start: int, size: int, fetch: Callable[[], bytes]) -> bytes:
        """`name` is a hash of the shard's content, so what is kept never goes stale."""
        key = key_of(name, start, size).hex()
        path = Path(self.folder, "ranges", key[:2], key)
        with suppress(FileNotFoundError):
            if len(data := path.read_bytes()) == size:
                os.utime(path)
                return data
        data = fetch()
        if len(data) == size <= self.max_bytes * (1 - _AFTER_EVICTION):
            # A cache that is full, read-only or without file locks slows training down, and must not stop it.
            with suppress(OSError, NotImplementedError):
                self._put(path, data)
        return data

    def _put(self, path: Path, data: bytes) -> None:
        from filelock import FileLock

        root = path.parent.parent
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(root / "lock"):
            try:
                used = int((root / "bytes").read_text())
            except (FileNotFoundError, ValueError):
                used = self.max_bytes
            if used + len(data) > self.max_bytes:
                used = self._evict(root)
            (root / "bytes").write_text(str(used + len(data)))
            (partial := path.with_name(uuid.uuid4().hex)).write_bytes(data)
            partial.replace(path)

    def _evict(self, root: Path) -> int:
        """Remove the ranges that were used longest ago. Return the bytes that remain."""
        files = sorted(
            (about.st_mtime_ns, about.st_size, path) for path in root.glob("??/*") for about in [path.stat()]
        )
        used = sum(size for _, size, _ in files)
        for _, size, path in files:
            if used <= self.max_bytes * _AFTER_EVICTION:
                break
            path.unlink()
            used -= size
        return used
