"""A job may have to wait by no fault of its files: for a rate limit, or for a large download. That time does not count.

A waiting process keeps touching one file of its machine, which the driver looks at before it gives a job up. So all
of a build's time limits stand still meanwhile, also those of jobs that wait for the same file.
"""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BEAT_SECONDS = 0.25


def _marker() -> Path:
    return Path(tempfile.gettempdir(), f"mmprep-{os.getuid()}-waiting")


@contextmanager
def off_the_clock() -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.close(os.open(_marker(), os.O_CREAT | os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW, 0o600))

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def seconds_since_waiting() -> float:
    """Return how long ago a process of this machine last had to wait."""
    try:
        about = _marker().lstat()
    except OSError:
        return float("inf")
    age = time.time() - about.st_mtime
    return max(age - 2 * _BEAT_SECONDS, 0) if about.st_uid == os.getuid() and age > -1 else float("inf")
