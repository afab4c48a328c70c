"""Finding, identifying and opening media files."""

import io
import os
import posixpath
import stat
from contextlib import suppress
from dataclasses import dataclass
from typing import IO
from urllib.parse import unquote

import xxhash
from msgspec.structs import replace

from mmprep import locations
from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.hashing import key_of
from mmprep.media import http
from mmprep.media.types import Download, MediaFile, MediaSource

NAMELESS_BYTES = 8

_HASH_WHOLE_BYTES = {"video": 8 << 20, "image": 256 << 20, "audio": 256 << 20, "tensor": 256 << 20}
_SAMPLED_BLOCKS = 16
_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class Search:
    """Where a relative path is looked for, and which URLs may be read."""

    roots: tuple[str, ...] = ()
    current_folder: str = ""
    schemes: frozenset[str] = locations.OBJECT_STORES
    download: Download | None = None  # None refuses http(s)


def locate(source: MediaSource, search: Search) -> tuple[MediaFile, bytes]:
    """Return the file that `source` names, and a stamp that changes whenever the file may have."""
    if source.span is not None:
        file = MediaFile(source.kind, source.path, source.span[1], source.span)
        return file, key_of(source.kind, os.path.basename(source.path), source.span)
    places = _places(source, search)
    for place in places:
        with suppress(FileNotFoundError, NotADirectoryError):
            return _found(source, place, search)
    is_relative = locations.is_local(source.path) and not os.path.isabs(source.path)
    fix = "Fix the path, or name its folder with --media-root" if is_relative else "Fix the path"
    raise RowError(Reason.MEDIA_MISSING, f"no such file. Tried {', '.join(map(locations.redacted, places))}. {fix}.")


def _found(source: MediaSource, place: str, search: Search) -> tuple[MediaFile, bytes]:
    if (scheme := locations.scheme_of(place)) in locations.HTTP:
        if search.download is None:
            raise RowError(
                Reason.PROTOCOL_REFUSED,
                f"{scheme}:// is fetched only with --allow-http. Give that, if you trust the manifest.",
            )
        size, mark = http.describe(place, search.download)
        stamp = key_of(source.kind, place, size, mark)
        download = replace(search.download, path=os.path.join(search.download.path, stamp.hex()))
        size = os.path.getsize(http.fetch(place, download)) if size is None else size
        return MediaFile(source.kind, place, size, download=download), stamp
    if scheme is not None:
        size, mark = locations.describe_object(place)
        return (file := MediaFile(source.kind, place, size)), key_of(file, mark)
    found = os.stat(place)
    if not stat.S_ISREG(found.st_mode):
        what = "a folder" if stat.S_ISDIR(found.st_mode) else "a pipe, a socket or a device"
        raise RowError(Reason.NOT_A_FILE, f"it is {what} ({place}). Name a regular file.")
    return (file := MediaFile(source.kind, place, found.st_size)), key_of(file, found.st_mtime_ns, found.st_ctime_ns)


def _places(source: MediaSource, search: Search) -> list[str]:
    path, scheme = source.path, locations.scheme_of(source.path)
    if "\0" in path:
        raise RowError(Reason.BAD_MEDIA_ENTRY, "the path holds a NUL character. Remove it.")
    if scheme == "file":
        written = path[len("file://") :].removeprefix("localhost")
        spellings = [written, unquote(written)]
    elif scheme is None:
        spellings = [path, path.replace("\\", "/"), os.path.expanduser(path)]
    elif scheme in search.schemes or scheme in locations.HTTP:
        return [path]
    else:
        raise RowError(Reason.PROTOCOL_REFUSED, f"{scheme}:// is not read. Download the file, and give its path.")
    folders = [*search.roots, source.manifest_folder, search.current_folder]
    return list(dict.fromkeys(_joined(folder, spelling) for spelling in spellings for folder in folders))


def _joined(folder: str, path: str) -> str:
    if locations.is_local(folder) or os.path.isabs(path):
        return os.path.join(folder, path)
    scheme, _, rest = folder.partition("://")
    return f"{scheme}://{posixpath.normpath(f'{rest}/{path}')}"  # An object store takes "./" and ".." as names.


def open_media(file: MediaFile) -> IO[bytes]:
    if file.download is not None:
        return open(http.fetch(file.location, file.download), "rb")
    if file.span is None:
        return locations.open_location(file.location, file.size)
    with locations.open_location(file.location, sum(file.span)) as stream:
        stream.seek(file.span[0])
        return io.BytesIO(stream.read(file.span[1]))


def is_sampled(file: MediaFile) -> bool:
    return file.size > _HASH_WHOLE_BYTES[file.kind] and file.span is None


def content_id(file: MediaFile) -> bytes:
    """Return a hash of the file's content that survives a move or a copy.

    Of a large file only some blocks are read. Its name then counts too, so that two files which differ only
    between those blocks are never taken for each other. The first `NAMELESS_BYTES` never depend on the name.
    """
    state = xxhash.xxh3_128(f"{file.kind}:{file.size}:".encode())
    with open_media(file) as stream:
        if not is_sampled(file):
            while block := stream.read(1 << 20):
                state.update(block)
            return state.digest()
        for number in range(_SAMPLED_BLOCKS):
            stream.seek((file.size - _BLOCK_BYTES) * number // (_SAMPLED_BLOCKS - 1))
            state.update(stream.read(_BLOCK_BYTES))
    nameless = state.digest()[:NAMELESS_BYTES]
    state.update(os.fsencode(os.path.basename(file.location)))
    return nameless + state.digest()[NAMELESS_BYTES:]
