"""A dataset's folder: immutable files that appear whole or not at all."""

import errno
import fcntl
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import pyarrow as pa

from mmprep.common.hashing import file_checksum
from mmprep.errors import FolderBusy, UsageError
from mmprep.io.copies import LocalCopies
from mmprep.io.mounts import is_on_network

CURRENT = "dataset.json"
REPORT_FILE = "report.html"
MARKER = ".mmprep"
REJECTS_FILE = "work/rejects.jsonl"  # of a build that published nothing
_COPIES = "copies"
_HARMLESS = {"lost+found", ".DS_Store", ".gitignore", ".gitkeep", ".mmprep.lock"}
_CHECKSUM_IN_NAME = re.compile(r"(?:^|[/-])([0-9a-f]{32})\.(?:arrow|json|bin)$")
_SCRATCH = re.compile(r"[0-9a-f]{32}\.tmp")


@dataclass(frozen=True)
class FileStat:
    size: int
    modified: float


class Folder:
    """Names are relative to the folder, with `/` between their parts."""

    open_shard_seconds: float | None = None  # how long a shard may stay open
    has_cheap_sizes = True  # whether asking for the size of every file is quick

    def __init__(self, location: str) -> None:
        self.location = os.path.abspath(location)
        self.checked_heads: dict[tuple[str, FileStat], bool] = {}  # See `usable_files`.

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"checked_heads": {}}  # Every job is sent its folder.

    @cached_property
    def may_map(self) -> bool:
        """On a network file system, a mapped file that another machine deletes would end this process with SIGBUS."""
        return not is_on_network(self.location)

    @property
    def base(self) -> str:
        """The folder that a build's relative paths start from."""
        return self.location

    def path(self, name: str) -> str:
        return f"{self.location}/{name}"

    def exists(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def size(self, name: str) -> int | None:
        """Return a file's size in bytes, or None if it is missing."""
        try:
            return os.stat(self.path(name)).st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def files_in(self, subfolder: str) -> dict[str, FileStat]:
        """Return the files in `subfolder` by name, oldest first."""
        found = {}
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path(subfolder)) as listing:
            for entry in listing:
                with suppress(FileNotFoundError):
                    if entry.is_file():
                        found[f"{subfolder}/{entry.name}"] = FileStat(entry.stat().st_size, entry.stat().st_mtime)
        return dict(sorted(found.items(), key=lambda item: (item[1].modified, item[0])))

    def open(self, name: str, *, cached: bool = True) -> IO[bytes]:
        return open(self.path(name), "rb")

    def read(self, name: str, size: int = -1) -> bytes:
        with self.open(name) as file:
            return file.read(size)

    def read_range(self, name: str, start: int, size: int) -> bytes:
        try:
            with self.open(name) as file:
                file.seek(start)
                return file.read(size)
        except OSError as error:
            if error.errno != errno.ESTALE:  # So NFS answers where another machine has deleted the file.
                raise
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.path(name)) from None

    def head(self, name: str, size: int) -> tuple[int, bytes]:
        """Return a file's size, and its first bytes."""
        return self.size(name) or 0, self.read_range(name, 0, size)

    def map(self, name: str) -> pa.Buffer:
        """Return the file's bytes, memory-mapped. No file stays open. Without the lock, ask `may_map` first."""
        with pa.memory_map(os.fsencode(self.path(name))) as file:  # Arrow takes a name that is not UTF-8 only as bytes.
            return file.read_buffer()

    def is_intact(self, name: str) -> bool:
        """Say whether a file is there, and matches the checksum in its name."""
        try:
            with self.open(name) as file:
                return file_checksum(file) == stated_checksum(name)
        except FileNotFoundError:
            return False

    @property
    def scratch(self) -> Path:
        """Where unfinished files are written."""
        path = Path(self.path("work/tmp"))
        path.mkdir(parents=True, exist_ok=True)
        return path

    @property
    def build_copies(self) -> LocalCopies:
        """What a build fetches waits here, on each of its machines, until the build ends."""
        return LocalCopies(os.fsencode(self.scratch / _COPIES), max_bytes=64 << 30, disk_share=0.2)

    @contextmanager
    def temporary(self) -> Iterator[Path]:
        """Yield a path to write to and then `adopt`. It is removed if that does not happen."""
        path = self.scratch / f"{uuid.uuid4().hex}.tmp"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def adopt(self, finished: Path, name: str) -> None:
        """Sync a finished file, and move it into place."""
        target = Path(self.path(name))
        if not target.parent.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
            _sync(target.parent.parent)
        _sync(finished)
        os.replace(finished, target)
        _sync(target.parent)

    def write(self, name: str, data: bytes | bytearray | pa.Buffer) -> None:
        with self.temporary() as path:
            path.write_bytes(data)
            self.adopt(path, name)

    def commit(self, data: bytes) -> None:
        """Replace dataset.json: the one step that readers see."""
        self.write(CURRENT, data)

    def touch(self, name: str) -> None:
        os.utime(self.path(name))

    def delete(self, name: str) -> None:
        Path(self.path(name)).unlink(missing_ok=True)

    def copy_from(self, other: "Folder", name: str) -> None:
        """Take a file from another dataset, by hard link where that is possible."""
        with self.temporary() as path:
            try:
                os.link(other.path(name), path)
            except OSError:
                with other.open(name) as source, open(path, "wb") as target:
                    shutil.copyfileobj(source, target, 1 << 22)
            self.adopt(path, name)

    def free_bytes(self) -> int | None:
        return shutil.disk_usage(self.location).free

    def clear_scratch(self) -> None:
        for path in self.scratch.iterdir():
            if _SCRATCH.fullmatch(path.name) or (path.suffix == ".journal" and not path.with_suffix(".open").exists()):
                path.unlink(missing_ok=True)
            elif path.name.startswith("facts-") or path.name == _COPIES:
                shutil.rmtree(path, ignore_errors=True)

    def all_files(self, subfolder: str = "") -> list[str]:
        """Return every file in the folder, or in one within it, whoever wrote it."""
        paths = (os.path.join(parent, name) for parent, _, names in os.walk(self.path(subfolder)) for name in names)
        return [os.path.relpath(path, self.location) for path in paths if os.path.isfile(path)]

    def top_names(self) -> list[str]:
        if os.path.isfile(self.location):
            raise UsageError(f"{self.location} is a file. Give --out a folder.")
        return os.listdir(self.location) if os.path.exists(self.location) else []

    def refuse_if_foreign(self) -> None:
        names = self.top_names()
        foreign = sorted(set(names) - _HARMLESS)
        ours = MARKER in names or (CURRENT in names and b'"mmprep"' in self.read(CURRENT, 200))
        if foreign and not ours:
            raise UsageError(
                f"{self.location} holds files that mmprep did not write, such as {foreign[0]}. "
                "Give --out a new or empty folder."
            )

    def lock_fault(self) -> str | None:
        """Return the cause and the fix if this machine cannot lock the files that a build must, and else None."""
        fix = "Mount it with locks (on Lustre, -o flock), or give --out another folder and copy the dataset afterwards."
        fault = flock_fault(self.location)
        return fault and f"{fault}, which a build needs. {fix}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create or claim the folder, and hold it against other writers. The lock dies with the process."""
        self.refuse_if_foreign()
        os.makedirs(self.location, exist_ok=True)
        Path(self.path(MARKER)).touch()
        if fault := self.lock_fault():
            raise UsageError(fault)
        with held_lock(Path(self.path(".mmprep.lock")), self.location):
            yield


def stated_checksum(name: str) -> str | None:
    """Return the checksum that ends the name of every table, and of every work file."""
    found = _CHECKSUM_IN_NAME.search(name)
    return found[1] if found and not name.startswith("versions/") else None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


def flock_fault(directory: str | Path) -> str | None:
    """Return why the file system of `directory` cannot lock a file, or None if it can."""
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            return f"{directory} is on a file system without file locks (flock: {error.strerror})"
    return None


@contextmanager
def held_lock(path: Path, location: str) -> Iterator[None]:
    """Hold the lock file `path`, or raise `FolderBusy` for the dataset at `location`."""
    from filelock import FileLock, Timeout

    try:
        held = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise FolderBusy(f"Another build holds {location}. Wait for it to end, then run this again.") from None
    with held:
        yield
