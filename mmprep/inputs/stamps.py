"""A manifest's stamp changes whenever its content does, and is had without reading it."""

import os
import re
import stat
import time
from collections.abc import Iterable

from msgspec import Struct

from mmprep import locations

# Two writes within one tick of a file system's clock get the same times. FAT's tick is the longest.
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.025, 2.05
_NO_CLOCK_IS_OFF_BY_SECONDS = 86_400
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

    def was_written_to(self, now: "Stamp") -> bool:
        """Say whether this very file has changed. One that is replaced by a rename, or gains a link, has not."""
        return (now.path, now.inode) == (self.path, self.inode) and (now.size, now.mark) != (self.size, self.mark)


def stamp_of(location: str) -> Stamp | None:
    """Return None for a folder, a pipe, and whatever cannot be opened. Reading it will say why."""
    try:
        if not locations.is_local(location):
            return Stamp(locations.path_bytes(location), *locations.describe_object(location))
        path = os.path.realpath(location)
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        with open(path, "rb", buffering=0) as file:  # NFS asks the server for the times only when a file is opened.
            found = os.fstat(file.fileno())
    except OSError:
        return None
    return Stamp(locations.path_bytes(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def wait_for_next_tick(stamps: Iterable[Stamp]) -> None:
    """Return once a write would change each of these stamps. What is read from then on can be kept under them.

    Git compares a file's time with a clock to find such "racy" files. Waiting also holds where a file server's clock is
    off.
    """
    times = [stamp.ctime_ns for stamp in stamps if time.time() - stamp.ctime_ns / 1e9 < _NO_CLOCK_IS_OFF_BY_SECONDS]
    if times:
        time.sleep(_COARSE_TICK_SECONDS if any(each % 10**9 == 0 for each in times) else _FINE_TICK_SECONDS)
