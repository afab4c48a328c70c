"""The stamp of a manifest or a media file changes whenever its content does, and is had without reading it."""

import math
import os
import re
import stat
import time
from collections.abc import Iterable

from msgspec import Struct

from mmprep.common.hashing import key_of
from mmprep.io import locations

# Two writes within one tick of a file system's clock get the same times. FAT's tick is the longest.
_FINE_TICK_SECONDS, COARSE_TICK_SECONDS = 0.025, 2.05
_NO_CLOCK_IS_OFF_BY_SECONDS = 86_400
_SHARED_BYTES = 8  # See `Stamp.key`.
_TIME_OR_NOTHING = re.compile(r"|\d+\.\d*|\d{1,13}|\d{4}-\d\d-\d\d[ T].*")  # A generation of GCS has 16 digits.


class Stamp(Struct, frozen=True, array_like=True):
    """A user can put a file's old mtime back, but not its ctime; and a file that replaces it has another inode."""

    path: bytes  # by which any process opens it: its real path, or its URL
    size: int
    mark: int | str  # a file's mtime, or an object's ETag
    ctime_ns: int = 0
    inode: int = 0

    @property
    def location(self) -> str:
        return locations.path_text(self.path)

    @property
    def is_reliable(self) -> bool:
        """Some stores give an object only a time, in whole seconds perhaps, or nothing at all."""
        return isinstance(self.mark, int) or not _TIME_OR_NOTHING.fullmatch(self.mark)

    @property
    def tick_seconds(self) -> float:
        """For so long after the stamp was taken, a write may leave it as it is."""
        if not self.is_reliable:
            return math.inf
        if time.time() - self.ctime_ns / 1e9 >= _NO_CLOCK_IS_OFF_BY_SECONDS:
            return 0.0
        return COARSE_TICK_SECONDS if self.ctime_ns % 10**9 == 0 else _FINE_TICK_SECONDS

    @property
    def key(self) -> bytes:
        """These 16 bytes stand for the stamp. The first half has what all machines that mount the file agree on."""
        return key_of(self.size, self.mark, self.ctime_ns)[:_SHARED_BYTES] + key_of(self)[_SHARED_BYTES:]

    def was_written_to(self, now: "Stamp") -> bool:
        """Say whether this very file has changed. One that is replaced by a rename, or gains a link, has not."""
        return (now.path, now.inode) == (self.path, self.inode) and (now.size, now.mark) != (self.size, self.mark)


class NotAFileError(OSError):
    """The path names a folder, a pipe, a socket or a device."""


def take_stamp(location: str) -> Stamp:
    """Return the stamp of a local file or an object, or raise `OSError`."""
    if not locations.is_local(location):
        return Stamp(locations.path_bytes(location), *locations.describe_object(location))
    if not stat.S_ISREG(os.stat(location).st_mode):
        raise NotAFileError(location)
    path = os.path.realpath(location)
    with open(path, "rb", buffering=0) as file:  # NFS asks the server for the times only when a file is opened.
        found = os.fstat(file.fileno())
    return Stamp(locations.path_bytes(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def stamp_of(location: str) -> Stamp | None:
    """Return None for a folder, a pipe, and whatever cannot be opened. Reading it will say why."""
    try:
        return take_stamp(location)
    except OSError:
        return None


def agree_across_machines(key: bytes, other: bytes) -> bool:
    """Compare two keys, but for the real path and the inode, of which each node of a cluster may have its own."""
    return key[:_SHARED_BYTES] == other[:_SHARED_BYTES]


def wait_for_next_tick(stamps: Iterable[Stamp]) -> None:
    """Return once a write would change each of these stamps. What is read from then on can be kept under them.

    Git compares a file's time with a clock to find such "racy" files. Waiting also holds where a file server's clock is
    off.
    """
    wait_out(stamp.tick_seconds for stamp in stamps)


def wait_out(ticks_seconds: Iterable[float]) -> None:
    """Wait for the longest of these ticks. No wait helps a stamp that is not reliable."""
    if seconds := max(filter(math.isfinite, ticks_seconds), default=0):
        time.sleep(seconds)
