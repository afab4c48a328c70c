"""A build holds its folder, and a worker its open shard, by file locks, which die with their process."""

import errno
import fcntl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmprep.errors import FolderBusy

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
