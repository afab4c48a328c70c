"""A zip is listed from the directory at its end.

`zipfile` holds an object for every member at once, which takes over 500 MB for a million. This reads the directory
as a stream, and the tests compare the two.
"""

import stat
import struct
import zipfile
from collections.abc import Iterator
from typing import IO

from mmprep.io.containers.archives.listing import Listed, normal_name
from mmprep.io.types import Storage

_END = struct.Struct("<4sH6xII2x")  # signature, disk, the directory's size and offset
_END_64 = struct.Struct("<4s12xI20xQQ20x")  # the same, followed by the locator that points to it
# Signature, flags, method, CRC, stored size, size, the lengths of the name, the extras and the comment, mode, offset.
_MEMBER = struct.Struct("<4s4xHH4xIIIHHH6xHI")
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, the lengths of the name and the extras
_LONGEST_COMMENT = 0xFFFF
_SEE_ZIP64 = 0xFFFFFFFF
_ZIP64_EXTRA = 1
_ENCRYPTED_FLAG = 1
_STORAGE_OF_METHOD = {zipfile.ZIP_STORED: Storage.ZIP_STORED, zipfile.ZIP_DEFLATED: Storage.ZIP_DEFLATED}

LOCAL_HEADER_BYTES = _LOCAL_HEADER.size


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08"))


def list_zip(stream: IO[bytes], size: int) -> Iterator[Listed]:
    """Yield the members that are no folders. Raise `EOFError` if the directory is missing or damaged."""
    try:
        position, end = _find_directory(stream, size)
        stream.seek(position)
        while position < end:
            signature, flags, method, crc, stored_size, full_size, *lengths, mode, offset = _MEMBER.unpack(
                stream.read(_MEMBER.size)
            )
            if signature != b"PK\x01\x02":
                raise EOFError("its directory is damaged")
            name, extras, _ = map(stream.read, lengths)
            position += _MEMBER.size + sum(lengths)
            numbers = [full_size, stored_size, offset]
            full_size, stored_size, offset = _widened(numbers, extras) if _SEE_ZIP64 in numbers else numbers
            name = name.replace(b"\\", b"/")  # as some programs on Windows write it
            if not name.endswith(b"/"):
                yield Listed(normal_name(name), _storage(flags, method, mode), offset, full_size, stored_size, crc)
    except struct.error as error:
        raise EOFError("its directory is damaged") from error


def header_length(head: bytes) -> int | None:
    """Return how far a member's data lies behind the start of its local header; None if `head` is no such header."""
    if len(head) < _LOCAL_HEADER.size:
        return None
    signature, *lengths = _LOCAL_HEADER.unpack_from(head)
    return _LOCAL_HEADER.size + sum(lengths) if signature == b"PK\x03\x04" else None


def _find_directory(stream: IO[bytes], size: int) -> tuple[int, int]:
    """Return where the directory starts and ends."""
    tail_start = stream.seek(max(size - _END_64.size - _END.size - _LONGEST_COMMENT, 0))
    tail = stream.read()
    place = tail.rfind(b"PK\x05\x06")
    if place < 0:
        raise EOFError("it is cut off, or one part of a split zip (it has no directory)")
    _, disk, length, start = _END.unpack_from(tail, place)
    if place >= _END_64.size and tail.startswith(b"PK\x06\x06", place - _END_64.size):
        place -= _END_64.size
        _, disk, length, start = _END_64.unpack_from(tail, place)
    if disk or start + length != tail_start + place:
        raise EOFError("it is damaged, or one part of a split zip (its directory is not where it should be)")
    return start, start + length


def _widened(numbers: list[int], extras: bytes) -> list[int]:
    """Replace each number that did not fit in 32 bits with the next of those in the zip64 extra field."""
    while True:
        kind, length = struct.unpack_from("<HH", extras)
        field, extras = extras[4 : 4 + length], extras[4 + length :]
        if kind == _ZIP64_EXTRA:
            wide = list(struct.unpack_from(f"<{numbers.count(_SEE_ZIP64)}q", field))
            return [wide.pop(0) if number == _SEE_ZIP64 else number for number in numbers]


def _storage(flags: int, method: int, mode: int) -> Storage:
    if flags & _ENCRYPTED_FLAG:
        return Storage.ENCRYPTED
    if stat.S_ISLNK(mode):
        return Storage.SPECIAL
    return _STORAGE_OF_METHOD.get(method, Storage.OTHER_METHOD)
