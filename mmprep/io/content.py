"""A media file's bytes are opened here, wherever they lie, and are known by a hash of them all.

The first `SPLIT_BYTES` of that hash decide the split of the rows that use the file. A large object in a bucket is
not fetched whole only to be hashed: its checksum stands in for its bytes. Its split must still be that of a local
copy, so the first bytes of any large file's hash follow from a few blocks alone.
"""

import io
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import IO, TypeVar

import xxhash
from msgspec.structs import replace

from mmprep.common.hashing import key_of
from mmprep.errors import RowError
from mmprep.io import http, locations, objects
from mmprep.io.containers.archive_members import check_crc, open_member
from mmprep.io.containers.table_values import read_cell
from mmprep.io.media_files import changed, described_again, frames_of
from mmprep.io.retry import PERMANENT_REASONS
from mmprep.io.types import MediaFile, SourceKind, Storage

SPLIT_BYTES = 8

_LARGE_ABOVE_BYTES = {"video": 8 << 20, "image": 256 << 20, "audio": 256 << 20, "tensor": 256 << 20}
_SPLIT_BLOCKS = 16
_BLOCK_BYTES = 1 << 16


def _is_large(kind: SourceKind, size: int) -> bool:
    return size > _LARGE_ABOVE_BYTES[kind]


def _hash_state(kind: SourceKind, size: int) -> xxhash.xxh3_128:
    """Return the state that a file's bytes are fed to."""
    return xxhash.xxh3_128(f"{kind}:{size}:".encode())


def _hash_of_large(kind: SourceKind, size: int, stream: IO[bytes], checksum: object) -> bytes:
    """Return the hash of a large file, given a checksum of all its bytes. Datasets' splits rest on these blocks."""
    state = _hash_state(kind, size)
    for number in range(_SPLIT_BLOCKS):
        stream.seek((size - _BLOCK_BYTES) * number // (_SPLIT_BLOCKS - 1))
        state.update(stream.read(_BLOCK_BYTES))
    return state.digest()[:SPLIT_BYTES] + key_of(state.digest(), checksum)[SPLIT_BYTES:]


def content_of(kind: SourceKind, data: bytes) -> bytes:
    """Return the hash that a file with these bytes has."""
    state = _hash_state(kind, len(data))
    state.update(data)
    if _is_large(kind, len(data)):
        return _hash_of_large(kind, len(data), io.BytesIO(data), state.digest())
    return state.digest()


_DIGEST = re.compile("[0-9a-f]{32}")


def open_media(file: MediaFile) -> IO[bytes]:
    if file.download is not None:
        return _open_download(file)
    if is_copied(file):
        return io.BytesIO(_small_object(file))
    if file.member is not None:
        return open_member(file.member)
    if (value := file.table_value) is not None:
        data = read_cell(value.container, value.cell, lambda data: content_of(file.kind, data) == value.content)
        return io.BytesIO(data)
    if file.span is None:
        return locations.open_location(file.location, file.size)
    with locations.open_location(file.location, sum(file.span)) as stream:
        stream.seek(file.span[0])
        return io.BytesIO(stream.read(file.span[1]))


def is_copied(file: MediaFile) -> bool:
    """Say whether the file is read from a local copy. That is checked as it is opened, and never changes afterwards."""
    return file.copies is not None and not file.frame_count


def _open_download(file: MediaFile) -> IO[bytes]:
    assert file.copies is not None and file.download is not None
    stream = file.copies.open_or_fetch(file.signature, partial(http.fetch, file.location, file.download))
    if (
        file.content and _hash_of(file, stream) != file.content
    ):  # The server has another file now than when it was hashed.
        stream.close()
        raise changed()
    stream.seek(0)
    return stream


_requested: dict[bytes, Future[bytes]] = {}  # small objects on their way, by their signature


@contextmanager
def fetching_together(files: Iterable[MediaFile]) -> Iterator[None]:
    """Fetch the small objects among these few files at the same time. Each one's error waits until it is read."""
    try:
        with suppress(OSError):
            for file in files:
                if is_copied(file) and file.download is None:
                    _requested[file.signature] = objects.request_pool(file.location).submit(_copied_or_fetched, file)
        yield
    finally:
        _requested.clear()


@lru_cache(1)  # A reader may open its file several times.
def _small_object(file: MediaFile) -> bytes:
    requested = _requested.pop(file.signature, None)
    return _copied_or_fetched(file) if requested is None else requested.result()


def _copied_or_fetched(file: MediaFile) -> bytes:
    """Return the bytes that the object had when it was located, or raise that it has changed."""
    assert file.copies is not None
    data = file.copies.read(file.signature, file.size)
    if data is not None and (not file.content or content_of(file.kind, data) == file.content):
        return data
    try:
        data, size, version = objects.fetch(file.location, file.size)
    except FileNotFoundError:
        raise changed() from None
    is_same = content_of(file.kind, data) == file.content if file.content else version == file.version
    if not (is_same and len(data) == size == file.size):
        raise changed()
    file.copies.keep({file.signature: data})
    return data


def checksum_in_storage(file: MediaFile) -> object | None:
    """Return what stands in for the bytes of a large file in a bucket. Any other file is read whole, and has none."""
    if file.is_inline or file.frame_count or file.download is not None:
        return None
    if locations.is_local(file.location) or not _is_large(file.kind, file.size):
        return None
    if (member := file.member) is not None:
        return (member.archive.signature, member.offset) if member.storage == Storage.TAR else member.crc
    if math.isinf(file.tick_seconds):  # Its store gives only a time.
        return None
    # An ETag that is no hash, but a time or a version, tells apart only the states of one object.
    return file.version if _DIGEST.search(file.version) else (locations.path_bytes(file.location), file.version)


def content_id(file: MediaFile) -> bytes:
    """Return a hash of the file's content that survives a move or a copy."""
    if file.table_value is not None:
        return file.table_value.content
    if file.frame_count:
        return _content_of_frames(frames_of(file))
    with open_media(file) as stream:
        if (checksum := checksum_in_storage(file)) is not None:
            return _hash_of_large(file.kind, file.size, stream, checksum)
        return _hash_of(file, stream)


def _hash_of(file: MediaFile, stream: IO[bytes]) -> bytes:
    state, crc = _hash_state(file.kind, file.size), 0
    is_in_zip = file.member is not None and file.member.storage != Storage.TAR
    while block := stream.read(1 << 20):
        state.update(block)
        crc = zlib.crc32(block, crc) if is_in_zip else crc
    if file.member is not None:
        check_crc(file.member, crc)
    if _is_large(file.kind, file.size):
        return _hash_of_large(file.kind, file.size, stream, state.digest())
    return state.digest()


def _content_of_frames(frames: list[MediaFile]) -> bytes:
    """The hash starts as the first frame's does, so a folder goes to the same split as a list of its frames."""
    contents = list(map(content_id, frames))
    return b"".join(contents[:1])[:SPLIT_BYTES] + key_of(contents)[SPLIT_BYTES:]


T = TypeVar("T")

_ATTEMPTS = 3


class Watch:
    """This reads from some files, and checks after each read that they are still the ones that were hashed.

    Results are cached by a file's hash. Without this check, a file that is replaced during a build would leave its
    new pixels, or its failure, under the hash of its old content.
    """

    def __init__(self, files: Sequence[MediaFile]) -> None:
        self._files = [file for file in files if not is_copied(file)]

    def read(self, action: Callable[[], T], *, restart: Callable[[], None] = lambda: None) -> T:
        """Return what `action` gives, or raise what it raises, provided that it has read the files' known content.

        If a file was only touched, or written again with the same bytes, `restart` and then `action` are run again.
        """
        # An object that is replaced and put back has its old ETag again, so its failure must show twice.
        trusts_failure = not any(map(_is_object, self._files))
        for _ in range(_ATTEMPTS):
            try:
                result = action()
            except Exception as error:
                is_permanent = isinstance(error, RowError) and error.reason in PERMANENT_REASONS
                if self._are_untouched() and (trusts_failure or not is_permanent):
                    raise
                trusts_failure = True
            else:
                if self._are_untouched():
                    return result
            restart()
        raise changed()

    def _are_untouched(self) -> bool:
        """Say whether every file has its last signature, and note the new ones. Raise if a file has other content."""
        are_untouched = True
        for number, file in enumerate(self._files):
            if file.is_inline:
                continue
            try:
                now = described_again(file)
                if now.signature != file.signature:
                    if now.size != file.size or content_id(now) != file.content:
                        raise changed()
                    self._files[number], are_untouched = replace(now, content=file.content), False
            except (FileNotFoundError, NotADirectoryError, RowError):
                raise changed() from None
        return are_untouched


def _is_object(file: MediaFile) -> bool:
    return not file.is_inline and not locations.is_local(file.location)
