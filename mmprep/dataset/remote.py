"""A dataset's folder in object storage. An object appears whole by itself, so nothing here needs a rename."""

import errno
import io
import mmap
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any, TypeVar

import pyarrow as pa

from mmprep.common.hashing import checksum, file_checksum, key_of
from mmprep.dataset.folder import CURRENT, MARKER, FileStat, Folder, flock_fault, held_lock, stated_checksum
from mmprep.dataset.lease import Lease
from mmprep.errors import DatasetError, FolderBusy, UsageError
from mmprep.io import locations, objects
from mmprep.io.copies import LocalCopies

T = TypeVar("T")

_ATTEMPTS = 4
_TRANSIENT = (errno.EAGAIN, errno.EBUSY, errno.ECONNRESET, errno.EIO, errno.ETIMEDOUT)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class RemoteFolder(Folder):
    """Tables are copied to this machine when first used. Shards are read by range."""

    open_shard_seconds = 60  # An open shard lies on its worker's machine, and is lost with it.
    has_cheap_sizes = False
    may_map = True  # its copies

    def __init__(self, location: str, cache: LocalCopies) -> None:
        super().__init__("")
        self.location, self.cache = locations.absolute(location), cache
        self._id = key_of(self.location, os.environ.get("AWS_ENDPOINT_URL")).hex()
        self._lease: Lease | None = None  # set while a build holds the folder
        self._seen: str | None = None  # dataset.json's ETag when the lock was taken
        self._listed_tags: dict[str, str] = {}

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_listed_tags": {}}

    @property
    def base(self) -> str:
        return os.getcwd()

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

    def tag(self, name: str) -> str | None:
        """Return an object's ETag, or None if it is missing."""
        return about[1] if (about := self._about(name)) else None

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
                found.append((seconds, name := f"{subfolder}/{about['name'].rpartition('/')[2]}", about["size"]))
                self._listed_tags[name] = locations.object_version(about)
        return {name: FileStat(size, seconds) for seconds, name, size in sorted(found)}

    def _checked_bytes(self, name: str) -> bytes:
        """Fetch a file whose name states its checksum. What is damaged on its way is asked for again."""
        for _ in range(_ATTEMPTS):
            data = self._call(name, lambda storage, path: storage.cat_file(path))
            if checksum(data) == stated_checksum(name):
                return data
        raise DatasetError(f"{self.path(name)} is damaged: its checksum is wrong. Run `mmprep pack` again to mend it.")

    def _open_copy(self, name: str) -> IO[bytes] | None:
        """Open the copy of such a file. Return None if this machine has no room for one, or it came damaged."""

        def fetch(target: IO[bytes]) -> None:
            self._call(name, lambda storage, remote: storage.get_file(remote, target.name))
            if file_checksum(target) != stated_checksum(name):
                raise OSError(errno.EBADMSG, os.strerror(errno.EBADMSG), target.name)

        try:
            return self.cache.open_or_fetch(key_of(self._id, name), fetch)
        except OSError as error:
            if error.filename == self.path(name) and error.errno not in _NO_ROOM:
                raise
            return None

    def open(self, name: str, *, cached: bool = True) -> IO[bytes]:
        if cached and stated_checksum(name):
            return self._open_copy(name) or io.BytesIO(self._checked_bytes(name))
        return self._call(name, lambda _, path: locations.open_location(path))

    def is_intact(self, name: str) -> bool:
        """An earlier copy would hide damage in the bucket, so it counts only while the object keeps its ETag."""
        if (tag := self._listed_tags.pop(name, None) or self.tag(name)) is None:
            return False
        if tag and self.cache.read(key_of(self._id, name, tag), 0) is not None:
            return True
        self.cache.remove(key_of(self._id, name))
        try:
            self.open(name).close()
        except (FileNotFoundError, DatasetError):
            return False
        self.cache.keep({key_of(self._id, name, tag): b""})
        return True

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

    def head(self, name: str, size: int) -> tuple[int, bytes]:
        head = self._call(name, lambda _, path: objects.fetch(path, size))
        return head.size, head.data

    def map(self, name: str) -> pa.Buffer:
        if (copy := self._open_copy(name)) is None:
            return pa.py_buffer(self._checked_bytes(name))
        with copy:
            return pa.py_buffer(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))

    @property
    def scratch(self) -> Path:
        path = Path(tempfile.gettempdir(), f"mmprep-{os.getuid()}-{self._id}")
        path.mkdir(mode=0o700, exist_ok=True)
        if path.is_symlink() or path.stat().st_uid != os.getuid():
            raise UsageError(f"{path} belongs to another user. Set TMPDIR to a folder of your own.")
        return path

    @property
    def work_copies(self) -> LocalCopies:
        """Each machine of a build keeps its copies of the folder's tables here, so the next need not fetch them."""
        return LocalCopies(os.fsencode(self.scratch / "tables"), max_bytes=64 << 30, disk_share=0.2)

    def _change(self, name: str, action: Callable[[Any, str], object]) -> None:
        """Write or delete an object, unless the build has lost its lease. A retry may come late, so it asks again."""

        def guarded(storage: Any, path: str) -> None:
            if self._lease is not None:
                self._lease.confirm(self)
            action(storage, path)

        self._listed_tags.pop(name, None)
        self._call(name, guarded)

    def adopt(self, finished: Path, name: str) -> None:
        self._change(name, lambda storage, path: storage.put_file(str(finished), path))
        if self._lease is not None and stated_checksum(name):
            self.cache.keep(
                {key_of(self._id, name): finished.read_bytes(), key_of(self._id, name, self.tag(name)): b""}
            )
        finished.unlink()

    def commit(self, data: bytes) -> None:
        """Replace dataset.json only if it is still the one that this build began with."""
        if self._lease is not None:
            self._lease.confirm(self)
        try:
            self.replace(CURRENT, data, self._seen)
        except FileExistsError:
            if self.read(CURRENT) != data:  # A retry may have met its own first attempt.
                message = f"Another build has published to {self.location} meanwhile. Run this one again."
                raise FolderBusy(message) from None
        self._seen = self.tag(CURRENT)

    def replace(self, name: str, data: bytes, tag: str | None) -> None:
        """Write an object that has this ETag, or with None one that is missing. Or else raise `FileExistsError`.

        S3 itself refuses a late write. Where a service has no such condition, a check just before the write must do.
        """
        if self.tag(name) != tag:
            raise FileExistsError(self.path(name))
        condition = {"mode": "create"} if tag is None else {"IfMatch": tag} if locations.is_s3(self.location) else {}
        try:
            self._call(name, lambda storage, path: _put_if(storage, path, data, condition))
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP or not condition:
                raise
            self._call(name, lambda storage, path: _put_if(storage, path, data, {}))

    def touch(self, name: str) -> None:
        pass

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._change(name, lambda storage, path: storage.rm_file(path))
        self.cache.remove(key_of(self._id, name))

    def all_files(self, subfolder: str = "") -> list[str]:
        found = self._call(subfolder, lambda storage, path: storage.find(path))
        root = locations.filesystem(self.location)._strip_protocol(self.location)
        return [name.removeprefix(root).lstrip("/") for name in found]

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
            lasting_cache, self.cache = self.cache, self.work_copies
            self._lease = Lease(holder=key_of(socket.gethostname(), str(self.scratch)).hex())
            try:
                with self._lease.held(self):
                    self._seen = self.tag(CURRENT)
                    yield
            finally:
                self.cache, self._lease = lasting_cache, None


def _put_if(storage: Any, path: str, data: bytes, condition: dict[str, Any]) -> None:
    if "IfMatch" in condition:  # One request, also for a large file: an upload in parts would check too early.
        condition = condition | {"chunksize": 2 << 30}
    try:
        storage.pipe_file(path, data, **condition)
    except NotImplementedError:  # The client itself knows no such condition.
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP)) from None
