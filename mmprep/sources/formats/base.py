"""The interface of an input, and the errors of reading a manifest.

A manifest that is written to while it is read would give a mix of two states, so that stops the build.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import pyarrow as pa
from msgspec import Struct

from mmprep.errors import BuildError
from mmprep.rows.records import Record

SLICE_BYTES = 16 << 20  # A slice ends once it is about this large.


class Place(Struct, frozen=True, array_like=True):
    """Where a row starts in a UTF-8 file, so that another process can read on from there."""

    offset: int  # in bytes
    line: int  # its line, or in a JSON file its number
    is_in_array: bool = False


@dataclass(frozen=True)
class OpenManifest:
    """A manifest that is open at its start, and unpacked if it was gzipped. It may be a pipe, so it is opened once."""

    location: str
    stream: IO[bytes]
    head: bytes  # its first bytes, by which an input recognises it
    container: bytes | None = None  # where workers can open the same bytes to read media in place, if they can
    is_folder: bool = False  # A folder has an empty stream.
    start: Place | None = None  # where to read from, for an input that `gives_places`


@dataclass(frozen=True)
class Slice:
    """A slice is a run of one manifest's rows. The driver hands it to a worker, and never looks into `content`."""

    rows: int
    nbytes: int
    digest: bytes  # It changes whenever the rows or their lines do. A slice with a known digest is not read again.
    content: Any  # whatever `Input.read` needs: a range of the file, or the rows' unparsed bytes
    place: Place | None = None  # Reading from here gives the slice again, so `content` need not travel.
    reader_bytes: int = 0  # the memory that a worker takes to read its rows or their media, where that may be much


class Input(ABC):
    suffixes: ClassVar[tuple[str, ...]]  # of the files to take from a folder
    holds_media: ClassVar[bool] = False  # whether it gives addresses within the file, and so needs `container`
    is_remembered: ClassVar[bool] = True  # whether an unchanged file need not be cut again
    gives_places: ClassVar[bool] = False  # whether its slices have a `place`, so that a worker can cut a plain file

    @abstractmethod
    def recognises(self, manifest: OpenManifest) -> bool:
        """Say whether the manifest is of this kind, without reading from its stream."""

    @abstractmethod
    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        """Cut the manifest into slices of up to about `max_rows`. It runs in one process, so it parses little."""

    def surroundings(self, location: str) -> bytes:
        """Return a key of all that a file's slices depend on beside the file. While both stay, it is not cut again."""
        return b""

    @abstractmethod
    def read(self, content: Any) -> Iterator[Record]:
        """Yield the rows of the slice that has this content. This runs in a worker."""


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
