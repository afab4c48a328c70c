"""A zip is listed from the directory at its end."""

import stat
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from mmprep.io.containers.archives.listing import Listed, normal_name
from mmprep.io.types import Storage

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, the lengths of the name and the extras
_ENCRYPTED_FLAG, _UTF8_FLAG = 1, 1 << 11
_STORAGE_OF_METHOD = {zipfile.ZIP_STORED: Storage.ZIP_STORED, zipfile.ZIP_DEFLATED: Storage.ZIP_DEFLATED}

LOCAL_HEADER_BYTES = _LOCAL_HEADER.size


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08"))


def list_zip(stream: IO[bytes], size: int) -> Iterator[Listed]:
    """Yield the members that are no folders. Raise `EOFError` if the directory is missing or damaged."""
    try:
        members = zipfile.ZipFile(stream).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise EOFError(f"it is cut off, damaged, or one part of a split zip ({error})") from error
    for member in members:
        if not (name := _zip_name(member)).endswith("/"):
            storage = _storage(member.flag_bits, member.compress_type, member.external_attr >> 16)
            sizes = member.file_size, member.compress_size
            yield Listed(normal_name(name.encode()), storage, member.header_offset, *sizes, member.CRC)


def _zip_name(member: zipfile.ZipInfo) -> str:
    """`zipfile` reads a name as CP437 unless it is flagged as UTF-8, but macOS and Linux write UTF-8 with no flag."""
    name = member.filename.replace("\\", "/")  # as some programs on Windows write it
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return name.encode("cp437").decode()
    return name


def header_length(head: bytes) -> int | None:
    """Return how far a member's data lies behind the start of its local header; None if `head` is no such header."""
    if len(head) < _LOCAL_HEADER.size:
        return None
    signature, *lengths = _LOCAL_HEADER.unpack_from(head)
    return _LOCAL_HEADER.size + sum(lengths) if signature == b"PK\x03\x04" else None


def _storage(flags: int, method: int, mode: int) -> Storage:
    if flags & _ENCRYPTED_FLAG:
        return Storage.ENCRYPTED
    if stat.S_ISLNK(mode):
        return Storage.SPECIAL
    return _STORAGE_OF_METHOD.get(method, Storage.OTHER_METHOD)
