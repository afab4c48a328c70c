"""A file's signature changes whenever its content does, and is had without reading it.

Everything that asks whether a manifest, an archive or a media file has changed asks it here.
"""

import math
import os
import re
import stat
import time
from collections.abc import Iterable
from typing import IO

from msgspec import Struct

from mmprep.common.hashing import key_of
from mmprep.io import locations

# Two writes within one tick of a file system's clock get the same times. FAT's tick is the longest.
_FINE_TICK_SECONDS, COARSE_TICK_SECONDS = 0.025, 2.05
_NO_CLOCK_IS_OFF_BY_SECONDS = 86_400
_SHARED_BYTES = 8  # See `Signature.key`.
_TIME_OR_NOTHING = re.compile(r"|\d+\.\d*|\d{1,13}|\d{4}-\d\d-\d\d[ T].*")  # A generation of GCS has 16 digits.


class Signature(Struct, frozen=True, array_like=True):
    """A user can put a file's old mtime back, but not its ctime; and a file that replaces it has another inode."""

    path: bytes  # by which any process opens it: its real path, or its URL
    size: int
    version: int | str  # a file's mtime, or an object's ETag
    ctime_ns: int = 0
    inode: int = 0
    links: int = 0

    @classmethod
    def of_stat(cls, path: str, found: os.stat_result) -> "Signature":
        times = found.st_mtime_ns, found.st_ctime_ns
        return cls(locations.path_bytes(path), found.st_size, *times, found.st_ino, found.st_nlink)

    @property
    def location(self) -> str:
        return locations.path_text(self.path)

    @property
    def is_reliable(self) -> bool:
        """Some stores give an object only a time, in whole seconds perhaps, or nothing at all."""
        return isinstance(self.version, int) or not _TIME_OR_NOTHING.fullmatch(self.version)

    @property
    def tick_seconds(self) -> float:
        """For so long after the signature was taken, a write may leave it as it is."""
        if not self.is_reliable:
            return math.inf
        if time.time() - self.ctime_ns / 1e9 >= _NO_CLOCK_IS_OFF_BY_SECONDS:
            return 0.0
        return COARSE_TICK_SECONDS if self.ctime_ns % 10**9 == 0 else _FINE_TICK_SECONDS

    @property
    def key(self) -> bytes:
        """These 16 bytes stand for the signature. The first half has what all machines that mount the file agree on."""
        return key_of(self.size, self.version, self.ctime_ns)[:_SHARED_BYTES] + key_of(self)[_SHARED_BYTES:]

    def has_content_of(self, other: "Signature") -> bool:
        """The ctime does not count here. It moves with a new link, and differs for a copy on another machine."""
        return (self.size, self.version) == (other.size, other.version)

    def was_written_to(self, now: "Signature") -> bool:
        """Say whether this very file has changed. One that is replaced by a rename, or gains a link, has not."""
        return (now.path, now.inode) == (self.path, self.inode) and not now.has_content_of(self)


class NotAFileError(OSError):
    """The path names a folder, a pipe, a socket or a device."""


def signature_of(location: str, *, by_real_path: bool = True) -> Signature:
    """Return the signature of a local file or an object, or raise `OSError`.

    Finding the real path costs more than all the rest, so a caller that does not open the file by it does without.
    """
    if not locations.is_local(location):
        return Signature(locations.path_bytes(location), *locations.describe_object(location))
    if not stat.S_ISREG(os.stat(location).st_mode):
        raise NotAFileError(location)
    path = os.path.realpath(location) if by_real_path else location
    with open(path, "rb", buffering=0) as file:  # NFS asks the server for the times only when a file is opened.
        return Signature.of_stat(path, os.fstat(file.fileno()))


def signature_of_open(location: str, file: IO[bytes]) -> Signature:
    """Return the signature of the file that is open, whatever has been renamed over it since."""
    if not locations.is_local(location):
        return signature_of(location)
    return Signature.of_stat(location, os.fstat(file.fileno()))


def has_changed_while_open(before: Signature, file: IO[bytes]) -> bool:
    """Say whether an open file was written to, even by a writer that has put its old time back."""
    now = signature_of_open(before.location, file)
    if not now.has_content_of(before):
        return True
    if now.ctime_ns == before.ctime_ns or now.links != before.links:
        return False
    at_its_path = signature_if_file(before.location)  # A rename also moves the ctime, and leaves the open file whole.
    return at_its_path is not None and at_its_path.inode == now.inode


def signature_if_file(location: str) -> Signature | None:
    """Return None for a folder, a pipe, and whatever cannot be opened. Reading it will say why."""
    try:
        return signature_of(location)
    except OSError:
        return None


def agree_across_machines(key: bytes, other: bytes) -> bool:
    """Compare two keys, but for the real path and the inode, of which each node of a cluster may have its own."""
    return key[:_SHARED_BYTES] == other[:_SHARED_BYTES]


def wait_for_next_tick(signatures: Iterable[Signature]) -> None:
    """Return once a write would change each of these signatures, so that what is read next can be cached under them.

    A file that is written twice within one tick of the file system's clock keeps its signature. Git finds such
    "racy" files by comparing their times with a clock. Waiting also works where a file server's clock is off.
    """
    wait_out(signature.tick_seconds for signature in signatures)


def wait_out(ticks_seconds: Iterable[float]) -> None:
    """Wait for the longest of these ticks. No wait helps a signature that is not reliable."""
    if seconds := max(filter(math.isfinite, ticks_seconds), default=0):
        time.sleep(seconds)
