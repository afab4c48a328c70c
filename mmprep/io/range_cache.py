"""A size-capped folder of byte ranges of remote shards, which any number of processes may share."""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mmprep.common.hashing import key_of
from mmprep.io.spans import Span

DEFAULT_BYTES = 10 << 30
_AFTER_EVICTION = 0.8


def _default_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mmprep")


@dataclass(frozen=True)
class RangeCache:
    """Items are always read whole, so it keeps exactly the ranges that were asked for, and nothing around them."""

    folder: str = field(default_factory=_default_folder)
    max_bytes: int = DEFAULT_BYTES

    def _path(self, span: Span) -> Path:
        """A shard's name is a hash of its content, so what is kept never goes stale."""
        key = key_of(*span).hex()
        return Path(self.folder, "ranges", key[:2], key)

    def get(self, span: Span) -> bytes | None:
        path = self._path(span)
        with suppress(OSError):
            if len(data := path.read_bytes()) == span.size:
                with suppress(OSError):
                    os.utime(path)
                return data
        return None

    def put(self, ranges: Mapping[Span, bytes | memoryview]) -> None:
        """Keep as many of these as one eviction makes room for."""
        kept, room = {}, self.max_bytes * (1 - _AFTER_EVICTION)
        for span, data in ranges.items():
            if len(data) == span.size <= room:
                kept[self._path(span)] = data
                room -= span.size
        # A cache that is full, read-only or without file locks slows training down, and must not stop it.
        with suppress(OSError, NotImplementedError):
            if kept:
                self._write(kept)

    def _write(self, files: Mapping[Path, bytes | memoryview]) -> None:
        from filelock import FileLock

        root, size = Path(self.folder, "ranges"), sum(map(len, files.values()))
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / "lock"):
            try:
                used = int((root / "bytes").read_text())
            except (FileNotFoundError, ValueError):
                used = self.max_bytes
            if used + size > self.max_bytes:
                used = self._evict(root)
            (root / "bytes").write_text(str(used + size))
            for path, data in files.items():
                path.parent.mkdir(exist_ok=True)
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
