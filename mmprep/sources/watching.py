"""A manifest that is written to while it is read would give a mix of two states, so that stops the build."""

import os
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any, NamedTuple

import pyarrow as pa

from mmprep.errors import BuildError
from mmprep.io import locations


class FileState(NamedTuple):
    """This changes whenever a file's content may have."""

    size: int
    mark: int | str  # the time of the last write, or an object's ETag
    ctime_ns: int = 0

    def has_content_of(self, other: "FileState") -> bool:
        """The ctime does not count here. It moves with a new link, and differs for a copy on another machine."""
        return (self.size, self.mark) == (other.size, other.mark)


def state_of(location: str, stream: IO[bytes]) -> FileState:
    """Return the state of the file that is open as `stream`."""
    if not locations.is_local(location):
        return FileState(*locations.describe_object(location))
    found = os.fstat(stream.fileno())
    return FileState(found.st_size, found.st_mtime_ns, found.st_ctime_ns)


@contextmanager
def reading_errors(location: str) -> Iterator[None]:
    """Turn a fault in reading a manifest into an error that names it."""
    try:
        yield
    except MemoryError as error:
        raise BuildError(
            f"{location}: memory ran out while it was read. Give the build more, or write the file in smaller pieces "
            "(for Parquet, with a smaller row_group_size)."
        ) from error
    except (OSError, EOFError, zlib.error, UnicodeError, pa.ArrowException) as error:
        raise BuildError(f"{location} cannot be read to its end: {error}. Write or copy the manifest again.") from error


def manifest_changed(location: str) -> BuildError:
    return BuildError(
        f"{location} changed while it was read. Nothing was published. Run the command again once the file is "
        "complete; to replace a manifest safely, write a new file and rename it."
    )


@contextmanager
def open_watched(location: str) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Yield the open file, and a function that raises if it has changed since. The block's end checks that too."""
    described = None if locations.is_local(location) else locations.describe_object(location)
    with locations.open_location(location, described[0] if described else None) as file, ExitStack() as stack:
        if described is None:
            descriptor = os.dup(file.fileno())  # A reader may close the file once it is at the end.
            stack.callback(os.close, descriptor)
            has_changed = partial(_file_has_changed, location, descriptor, os.fstat(descriptor))
        else:
            has_changed = partial(_object_has_changed, location, described)

        def check_unchanged() -> None:
            if has_changed():
                raise manifest_changed(location)

        try:
            yield file, check_unchanged
        except Exception:
            check_unchanged()  # A change explains any fault that the reader has found.
            raise
        check_unchanged()


def _object_has_changed(location: str, before: tuple[int, str]) -> bool:
    return locations.describe_object(location) != before


def _file_has_changed(location: str, descriptor: int, before: os.stat_result) -> bool:
    if not stat.S_ISREG(before.st_mode):
        return False  # A pipe is always being written to.
    now = os.fstat(descriptor)
    if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        return True
    if now.st_ctime_ns == before.st_ctime_ns or now.st_nlink != before.st_nlink:
        return False
    # A writer may have put the old time back. But a rename also moves the ctime, and leaves the open file whole.
    return os.path.exists(location) and os.path.samestat(os.stat(location), now)
