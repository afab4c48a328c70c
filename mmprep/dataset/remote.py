"""A dataset's folder in object storage. An object appears whole by itself, so nothing here needs a rename."""

import errno
import mmap
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
import pyarrow as pa

from mmprep.common.hashing import file_checksum, key_of
from mmprep.dataset.folder import CURRENT, MARKER, FileStat, Folder, flock_fault, held_lock, stated_checksum
from mmprep.errors import FolderBusy, UsageError
from mmprep.io import locations, objects
from mmprep.io.copies import LocalCopies
from mmprep.io.objects import ShardRange, joined

T = TypeVar("T")

_LEASE = "work/lease.json"
_LEASE_SECONDS = 120
_ATTEMPTS = 4
_HEAD_BYTES = 1024  # They hold a shard's name, and all of a token shard's header.
_TRANSIENT = (errno.EAGAIN, errno.EBUSY, errno.ECONNRESET, errno.EIO, errno.ETIMEDOUT)


class RemoteShard:
    """Stands in for a mapped file: it has a length, and slices."""

    def __init__(self, folder: "RemoteFolder", name: str, size: int, head: bytes) -> None:
        self._folder, self._name, self._size, self._head = folder, name, size, head

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, wanted: slice) -> bytes:
        start, stop, _ = wanted.indices(self._size)
        if stop <= len(self._head):  # The first bytes say which shard this is, so they never come from the cache.
            return self._head[wanted]
        span, cache = ShardRange(self._name, start, stop - start), self._folder.cache
        if (data := cache.read(key_of(*span), span.size)) is None:
            data = self._folder.read_range(*span)
            cache.keep({key_of(*span): data})
        return data


class Download:
    """This fetches ranges of shards at the same time: from the cache, or else joined with their neighbours."""

    def __init__(self, folder: "RemoteFolder") -> None:
        self._folder, self.pool = folder, objects.request_pool(folder.location)
        self._cached: dict[ShardRange, bytes | memoryview] = {}
        self._requests: list[tuple[ShardRange, list[ShardRange], Future[bytes]]] = []

    def start(self, spans: Iterable[ShardRange]) -> None:
        missing = []
        for span in set(spans):
            if (data := self._folder.cache.read(key_of(*span), span.size)) is None:
                missing.append(span)
            else:
                self._cached[span] = data
        for request, held in joined(missing).items():
            self._requests.append((request, held, self.pool.submit(self._folder.read_range, *request)))

    def finish(self) -> dict[ShardRange, bytes | memoryview]:
        """Return the ranges, and cache them. The caller must have checked by now that the shards are the right ones."""
        fetched: dict[ShardRange, bytes | memoryview] = {}
        while self._requests:
            request, held, answer = self._requests.pop()
            if len(data := memoryview(answer.result())) == request.size:
                has_gaps = sum(span.size for span in held) < request.size  # A view would keep them in memory.
                for span in held:
                    piece = data[span.offset - request.offset : span.end - request.offset]
                    fetched[span] = bytes(piece) if has_gaps else piece
        self._folder.cache.keep({key_of(*span): data for span, data in fetched.items()})
        return self._cached | fetched

    def cancel(self) -> None:
        """Drop the requests that have not begun."""
        for *_, answer in self._requests:
            answer.cancel()


class RemoteFolder(Folder):
    """Tables are copied to this machine when first used. Shards are read by range."""

    open_shard_seconds = 60  # An open shard lies on its worker's machine, and is lost with it.
    has_cheap_sizes = False

    def __init__(self, location: str, cache: LocalCopies) -> None:
        self.location, self.cache = locations.absolute(location), cache
        self._id = key_of(self.location, os.environ.get("AWS_ENDPOINT_URL")).hex()
        self._seen: str | None = None  # dataset.json's ETag when the lock was taken

    def _call(self, name: str, action: Callable[[Any, str], T]) -> T:
        for attempt in range(_ATTEMPTS):
            try:
                with locations.storage_errors(self.path(name)):
                    return action(locations.filesystem(self.location), self.path(name))
            except OSError as error:
                if error.errno not in _TRANSIENT or attempt + 1 == _ATTEMPTS:
                    raise
            time.sleep(2**attempt)
        raise AssertionError

    def _about(self, name: str) -> tuple[int, str] | None:
        try:
            return self._call(name, lambda _, path: locations.describe_object(path))
        except FileNotFoundError:
            return None

    def exists(self, name: str) -> bool:
        return self._about(name) is not None

    def size(self, name: str) -> int | None:
        about = self._about(name)
        return None if about is None else about[0]

    def _listing(self, subfolder: str) -> list[dict[str, Any]]:
        try:
            return self._call(subfolder, lambda storage, path: storage.ls(path, detail=True))
        except FileNotFoundError:
            return []

    def files_in(self, subfolder: str) -> dict[str, FileStat]:
        found = []
        for about in self._listing(subfolder):
            if about["type"] == "file":
                when = next(
                    (about[key] for key in ("LastModified", "mtime", "last_modified", "created") if about.get(key)), 0
                )
                seconds = when.timestamp() if isinstance(when, datetime) else float(when)
                found.append((seconds, f"{subfolder}/{about['name'].rpartition('/')[2]}", about["size"]))
        return {name: FileStat(size, seconds) for seconds, name, size in sorted(found)}

    def _open_copy(self, name: str) -> IO[bytes]:
        """Open the copy of a file whose name states its checksum."""

        def fetch(target: IO[bytes]) -> None:
            self._call(name, lambda storage, remote: storage.get_file(remote, target.name))
            if file_checksum(target) != stated_checksum(name):
                raise OSError(errno.EBADMSG, "Its checksum is wrong", self.path(name))

        return self.cache.open_or_fetch(key_of(self._id, name), fetch)

    def open(self, name: str, *, cached: bool = True) -> IO[bytes]:
        if cached and stated_checksum(name):
            with suppress(OSError):
                return self._open_copy(name)
        return self._call(name, lambda _, path: locations.open_location(path))

    def read(self, name: str, size: int = -1) -> bytes:
        if stated_checksum(name):
            return super().read(name, size)
        return (
            self._call(name, lambda storage, path: storage.cat_file(path))
            if size < 0
            else self.read_range(name, 0, size)
        )

    def read_range(self, name: str, start: int, size: int) -> bytes:
        return self._call(name, lambda _, path: locations.read_range(path, start, size))

    def map(self, name: str) -> Any:
        if not name.endswith(".safetensors"):
            with self._open_copy(name) as file:
                return pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        head = self._call(name, lambda _, path: objects.fetch(path, _HEAD_BYTES))
        return RemoteShard(self, name, head.size, head.data)

    @property
    def scratch(self) -> Path:
        path = Path(tempfile.gettempdir(), f"mmprep-{os.getuid()}-{self._id}")
        path.mkdir(mode=0o700, exist_ok=True)
        if path.is_symlink() or path.stat().st_uid != os.getuid():
            raise UsageError(f"{path} belongs to another user. Set TMPDIR to a folder of your own.")
        return path

    def adopt(self, finished: Path, name: str) -> None:
        self._call(name, lambda storage, path: storage.put_file(str(finished), path))
        finished.unlink()

    def _current_tag(self) -> str | None:
        return about[1] if (about := self._about(CURRENT)) else None

    def commit(self, data: bytes) -> None:
        """Replace dataset.json only if it is still the one that this build began with."""
        conflict = FolderBusy(f"Another build has published to {self.location} meanwhile. Run this one again.")
        if self._current_tag() != self._seen:
            raise conflict
        # S3 itself refuses a late write. Elsewhere the check above and the lease must do.
        is_s3 = locations.is_s3(self.location)
        condition = {"mode": "create"} if self._seen is None else {"IfMatch": self._seen} if is_s3 else {}
        try:
            self._write_if(CURRENT, data, condition, holds=lambda: self._current_tag() == self._seen)
        except FileExistsError:
            if self.read(CURRENT) != data:  # A retry may have met its own first attempt.
                raise conflict from None
        self._seen = self._current_tag()

    def _write_if(self, name: str, data: bytes, condition: dict[str, Any], *, holds: Callable[[], bool]) -> None:
        """Write an object, or raise `FileExistsError` if `condition` fails.

        Where the service has no conditional writes, `holds` checks the same from here, just before a plain write.
        """
        try:
            self._call(name, lambda storage, path: _put_if(storage, path, data, condition))
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP or not condition:
                raise
            if not holds():
                raise FileExistsError(self.path(name)) from None
            self._call(name, lambda storage, path: _put_if(storage, path, data, {}))

    def touch(self, name: str) -> None:
        pass

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call(name, lambda storage, path: storage.rm_file(path))
        self.cache.remove(key_of(self._id, name))

    def top_names(self) -> list[str]:
        return [about["name"].rstrip("/").rpartition("/")[2] for about in self._listing("")]

    def free_bytes(self) -> int | None:
        return None

    def lock_fault(self) -> str | None:
        fault = flock_fault(self.scratch)
        return fault and f"{fault}, which a build needs. Set TMPDIR to a folder on a local disk."

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A file lock holds off this machine's builds, and a lease that is renewed holds off the others'."""
        if fault := self.lock_fault():
            raise UsageError(fault)
        with held_lock(self.scratch / "lock", self.location):
            self.refuse_if_foreign()
            self.write(MARKER, b"")
            holder, stop = f"{socket.gethostname()}:{self.scratch}", threading.Event()
            self._take_lease(holder)
            self._seen = self._current_tag()

            def renew() -> None:
                while not stop.wait(_LEASE_SECONDS / 6):
                    with suppress(OSError):
                        self._write_lease(holder, {})

            threading.Thread(target=renew, daemon=True).start()
            # A build must find damage in the bucket, which an earlier copy would hide. So it makes its own.
            lasting_cache, self.cache = self.cache, self.build_copies
            try:
                yield
            finally:
                stop.set()
                with suppress(OSError):
                    self.delete(_LEASE)
                shutil.rmtree(self.cache.folder, ignore_errors=True)
                self.cache = lasting_cache

    def _write_lease(self, holder: str, condition: dict[str, Any]) -> None:
        data = msgspec.json.encode({"holder": holder, "until": time.time() + _LEASE_SECONDS})
        self._write_if(_LEASE, data, condition, holds=lambda: not self.exists(_LEASE))

    def _take_lease(self, holder: str) -> None:
        busy = FolderBusy(
            f"Another build holds {self.location}. If it has died, its lease ends within {_LEASE_SECONDS} s."
        )
        with suppress(FileNotFoundError):
            lease = msgspec.json.decode(self.read(_LEASE))
            if lease["holder"] != holder and lease["until"] > time.time():
                raise busy
            self.delete(_LEASE)
        try:
            self._write_lease(holder, {"mode": "create"})
        except FileExistsError:
            raise busy from None


def _put_if(storage: Any, path: str, data: bytes, condition: dict[str, Any]) -> None:
    if "IfMatch" in condition:  # One request, also for a large file: an upload in parts would check too early.
        condition = condition | {"chunksize": 2 << 30}
    try:
        storage.pipe_file(path, data, **condition)
    except NotImplementedError:  # The client itself knows no such condition.
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP)) from None
