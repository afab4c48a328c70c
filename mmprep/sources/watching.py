"""A manifest that is written to while it is read would give a mix of two states, so that stops the build."""

import os
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa

from mmprep.errors import BuildError
from mmprep.io import locations
from mmprep.io.signatures import has_changed_while_open, signature_of, signature_of_open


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
    before = None if locations.is_local(location) else signature_of(location)
    with locations.open_location(location, before.size if before else None) as file, ExitStack() as stack:
        watched = file
        if before is None and stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # A pipe is always being written to.
            watched = stack.enter_context(open(os.dup(file.fileno()), "rb"))  # A reader may close `file` at its end.
            before = signature_of_open(location, watched)

        def check_unchanged() -> None:
            if before is not None and has_changed_while_open(before, watched):
                raise manifest_changed(location)

        try:
            yield file, check_unchanged
        except Exception:
            check_unchanged()  # A change explains any fault that the reader has found.
            raise
        check_unchanged()
