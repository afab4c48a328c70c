"""Finding, identifying and opening media files."""

import io
import os
import stat
from collections.abc import Sequence
from typing import IO
from urllib.parse import unquote, urlsplit

import xxhash

from mmprep.errors import RowError
from mmprep.hashing import key_of
from mmprep.media.types import MediaFile, Source

_HASH_WHOLE_BYTES = {"video": 8 << 20, "image": 256 << 20, "audio": 256 << 20, "tensor": 256 << 20}
_SAMPLED_BLOCKS = 16
_BLOCK_BYTES = 1 << 16


def locate(source: Source, roots: Sequence[str], current_folder: str) -> tuple[MediaFile, bytes]:
    """Return the file that `source` names, and a stamp that changes whenever the file may have."""
    if source.span is not None:
        file = MediaFile(source.kind, source.path, source.span[1], source.span)
        return file, key_of(source.kind, os.path.basename(source.path), source.span)
    places = _places(source, [*roots, source.manifest_folder, current_folder])
    for place in places:
        try:
            found = os.stat(place)
        except (FileNotFoundError, NotADirectoryError):
            continue
        if not stat.S_ISREG(found.st_mode):
            what = "a folder" if stat.S_ISDIR(found.st_mode) else "a pipe, a socket or a device"
            raise RowError("not_a_file", f"it is {what} ({place}). Name a regular file.")
        file = MediaFile(source.kind, place, found.st_size)
        return file, key_of(file, found.st_mtime_ns, found.st_ctime_ns)
    mend = "Mend the path" if os.path.isabs(source.path) else "Mend the path, or name its folder with --media-root"
    raise RowError("media_missing", f"no such file. Tried {', '.join(places)}. {mend}.")


def _places(source: Source, folders: Sequence[str]) -> list[str]:
    path = source.path
    if "\0" in path:
        raise RowError("bad_media_entry", "the path holds a NUL character. Remove it.")
    if path.startswith("file://"):
        written = path.removeprefix("file://").removeprefix("localhost")
        spellings = [written, unquote(written)]
    elif "://" in path and (scheme := urlsplit(path.partition("://")[0] + "://").scheme):
        raise RowError("protocol_refused", f"{scheme}:// is not read. Download the file, and give its path.")
    else:
        spellings = [path, path.replace("\\", "/"), os.path.expanduser(path)]
    return list(dict.fromkeys(os.path.join(folder, spelling) for spelling in spellings for folder in folders))


def open_media(file: MediaFile) -> IO[bytes]:
    if file.span is None:
        return open(file.location, "rb")
    with open(file.location, "rb") as stream:
        stream.seek(file.span[0])
        return io.BytesIO(stream.read(file.span[1]))


def content_id(file: MediaFile) -> bytes:
    """Return a hash of the file's content that survives a move or a copy.

    Of a large file only some blocks are read. Its name then counts too, so that two files which differ only
    between those blocks are never taken for each other.
    """
    state = xxhash.xxh3_128(f"{file.kind}:{file.size}:".encode())
    with open_media(file) as stream:
        if file.size <= _HASH_WHOLE_BYTES[file.kind] or file.span is not None:
            while block := stream.read(1 << 20):
                state.update(block)
        else:
            state.update(os.fsencode(os.path.basename(file.location)))
            for number in range(_SAMPLED_BLOCKS):
                stream.seek((file.size - _BLOCK_BYTES) * number // (_SAMPLED_BLOCKS - 1))
                state.update(stream.read(_BLOCK_BYTES))
    return state.digest()
