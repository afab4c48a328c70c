"""A small object is fetched once for a build, though hashing, probing and decoding each read it.

What is fetched is checked at once: against the object's hash where that is known, and else against the mark that it
was located with. So nobody needs to ask afterwards whether it has changed. A copy then waits on this machine's disk,
while there is room. Whoever finds none fetches the object again.
"""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from mmprep.io import locations, objects
from mmprep.io.content_hashes import content_of
from mmprep.io.media_stamps import changed
from mmprep.io.types import Copy, MediaFile

SMALL_BYTES = 8 << 20  # No file of this size is large, in the sense of content_hashes.py.
_MAX_BYTES = 64 << 30  # for all copies on one machine
_SHARE_OF_FREE_SPACE = 0.1
_BLOCK_BYTES = 4096

_begun: dict[bytes, Future[bytes]] = {}  # by the object's stamp


def with_copy(file: MediaFile, folder: bytes, mark: str) -> MediaFile:
    """Return the object as one that is read from a copy, if it is small and the build has a `folder` for copies."""
    return replace(file, copy=Copy(folder, mark)) if folder and file.size <= SMALL_BYTES else file


def is_copied(file: MediaFile) -> bool:
    return file.copy is not None and not file.frame_count


@contextmanager
def fetching_together(files: Iterable[MediaFile]) -> Iterator[None]:
    """Fetch the small objects among these few files at the same time. Each one's error waits until it is read."""
    try:
        with suppress(OSError):
            for file in filter(is_copied, files):
                _begun[file.stamp] = objects.request_pool(file.location).submit(_copied_or_fetched, file)
        yield
    finally:
        _begun.clear()


@lru_cache(1)  # A reader may open its file several times.
def bytes_of(file: MediaFile) -> bytes:
    """Return the bytes that the object had when it was located, or raise that it has changed."""
    begun = _begun.pop(file.stamp, None)
    return _copied_or_fetched(file) if begun is None else begun.result()


def _copied_or_fetched(file: MediaFile) -> bytes:
    assert file.copy is not None
    folder, name = Path(locations.path_text(file.copy.folder)), file.stamp.hex()
    path = folder / name[:2] / name
    with suppress(OSError):
        if len(data := path.read_bytes()) == file.size and (not file.content or _has_content(file, data)):
            return data
    try:
        data, size, mark = objects.fetch(file.location, file.size)
    except FileNotFoundError:
        raise changed() from None
    is_same = _has_content(file, data) if file.content else mark == file.copy.mark
    if not (is_same and len(data) == size == file.size):
        raise changed()
    with suppress(OSError):  # Without a copy, the build is only slower.
        path.parent.mkdir(parents=True, exist_ok=True)
        if _reserve(folder, size):
            (partial := path.with_name(uuid.uuid4().hex)).write_bytes(data)
            partial.replace(path)
    return data


def _has_content(file: MediaFile, data: bytes) -> bool:
    return content_of(file.kind, data) == file.content


def _reserve(folder: Path, size: int) -> bool:
    """Say whether there is room for a copy. Workers count without a lock: each appends a byte for each block."""
    with open(folder / "blocks", "ab", buffering=0) as tally:
        used = os.fstat(tally.fileno()).st_size * _BLOCK_BYTES
        limit = min(_MAX_BYTES, (used + shutil.disk_usage(folder).free) * _SHARE_OF_FREE_SPACE)
        if used + size > limit:
            return False
        tally.write(bytes(size // _BLOCK_BYTES + 1))
        return (tally.tell() - 1) * _BLOCK_BYTES <= limit  # Another worker may have come between.
