"""Finding, identifying and opening media files."""

import io
import os
import posixpath
import stat
from contextlib import suppress
from dataclasses import dataclass
from typing import IO
from urllib.parse import unquote

from msgspec.structs import replace

from mmprep import locations
from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.hashing import key_of
from mmprep.media import http
from mmprep.media.members import hash_state, read_member
from mmprep.media.types import Download, MediaFile, MediaSource, SourceKind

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


def locate(source: MediaSource, search: Search) -> MediaFile:
    """Return the file that `source` names, with its stamp."""
    if source.member is not None:
        return MediaFile(source.kind, "", source.member.size, member=source.member, stamp=source.member.content)
    if source.span is not None:
        stamp = key_of(source.kind, os.path.basename(source.path), source.span)
        return MediaFile(source.kind, source.path, source.span[1], source.span, stamp=stamp)
    places = _places(source, search)
    for place in places:
        with suppress(FileNotFoundError, NotADirectoryError):
            return _found(source, place, search)
    is_relative = locations.is_local(source.path) and not os.path.isabs(source.path)
    fix = "Fix the path, or name its folder with --media-root" if is_relative else "Fix the path"
    raise RowError(Reason.MEDIA_MISSING, f"no such file. Tried {', '.join(map(locations.redacted, places))}. {fix}.")


def namesakes(source: MediaSource, search: Search, first: MediaFile) -> list[MediaFile]:
    """Return the other files that a relative path names, under later media roots than the one where `first` is."""
    if len(search.roots) < 2 or first.is_inline or not locations.is_local(source.path):
        return []
    found = []
    for root in search.roots:
        places = dict.fromkeys(_joined(root, spelling) for spelling in _spellings(source.path))
        for place in () if first.location in places else places:
            try:
                found.append(_found(source, place, search))
                break
            except (FileNotFoundError, NotADirectoryError):
                continue
            except RowError as error:
                if error.reason != Reason.NOT_A_FILE:
                    raise
    return found


def ambiguous(other: MediaFile) -> RowError:
    return RowError(
        Reason.MEDIA_AMBIGUOUS,
        f"another media root holds a different file under the same path ({other.name}), so either may be meant. "
        "Write absolute paths, or give each manifest a media_root of its own, with [[sources]] in a recipe.",
    )


def _found(source: MediaSource, place: str, search: Search) -> MediaFile:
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
        return MediaFile(source.kind, place, size, download=download, stamp=stamp)
    return stamped(source.kind, place)


def stamped(kind: SourceKind, place: str) -> MediaFile:
    """Return the local file or the object as it is now."""
    marks: tuple[int | str, ...]
    if locations.is_local(place):
        found = os.stat(place)
        if not stat.S_ISREG(found.st_mode):
            what = "a folder" if stat.S_ISDIR(found.st_mode) else "a pipe, a socket or a device"
            raise RowError(Reason.NOT_A_FILE, f"it is {what} ({place}). Name a regular file.")
        size, marks = found.st_size, (found.st_mtime_ns, found.st_ctime_ns)
    else:
        size, mark = locations.describe_object(place)
        marks = (mark,)
    # Earlier builds have cached each file's hash under this key, so its form stays.
    name = place if locations.storable(place) == place else locations.path_bytes(place)
    return MediaFile(kind, place, size, stamp=key_of((kind, name, size, None, None), *marks))


def _spellings(path: str) -> list[str]:
    return [path, path.replace("\\", "/"), os.path.expanduser(path)]


def _places(source: MediaSource, search: Search) -> list[str]:
    path, scheme = source.path, locations.scheme_of(source.path)
    if "\0" in path:
        raise RowError(Reason.BAD_MEDIA_ENTRY, "the path holds a NUL character. Remove it.")
    if scheme == "file":
        written = path[len("file://") :].removeprefix("localhost")
        spellings = [written, unquote(written)]
    elif scheme is None:
        spellings = _spellings(path)
    elif scheme in search.schemes or scheme in locations.HTTP:
        return [path]
    else:
        raise RowError(Reason.PROTOCOL_REFUSED, f"{scheme}:// is not read. Download the file, and give its path.")
    folders = [*search.roots, locations.path_text(source.manifest_folder), search.current_folder]
    return list(dict.fromkeys(_joined(folder, spelling) for spelling in spellings for folder in folders))


def _joined(folder: str, path: str) -> str:
    if locations.is_local(folder) or os.path.isabs(path):
        return os.path.join(folder, path)
    scheme, _, rest = folder.partition("://")
    return f"{scheme}://{posixpath.normpath(f'{rest}/{path}')}"  # An object store takes "./" and ".." as names.


def open_media(file: MediaFile) -> IO[bytes]:
    if file.download is not None:
        return open(http.fetch(file.location, file.download), "rb")
    if file.member is not None:
        return io.BytesIO(read_member(file.kind, file.member))
    if file.span is None:
        return locations.open_location(file.location, file.size)
    with locations.open_location(file.location, sum(file.span)) as stream:
        stream.seek(file.span[0])
        return io.BytesIO(stream.read(file.span[1]))


def is_sampled(file: MediaFile) -> bool:
    return file.size > _HASH_WHOLE_BYTES[file.kind] and not file.is_inline


def content_id(file: MediaFile) -> bytes:
    """Return a hash of the file's content that survives a move or a copy.

    Of a large file only some blocks are read. Its name then counts too, so that two files which differ only
    between those blocks are never taken for each other. The first `NAMELESS_BYTES` never depend on the name.
    """
    if file.member is not None:
        return file.member.content
    state = hash_state(file.kind, file.size)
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
