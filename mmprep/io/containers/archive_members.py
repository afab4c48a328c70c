"""A member's bytes are read from its archive: a small one at once, and a large one by range."""

import io
import os
import zlib
from typing import IO, Any

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io import locations
from mmprep.io.containers.archives import LOCAL_HEADER_BYTES, header_length
from mmprep.io.limits import MAX_INFLATED_BYTES
from mmprep.io.types import ArchiveMember, Storage

_WHOLE_BYTES = 1 << 20  # An uncompressed member up to this size is read at once.
_USUAL_EXTRA_BYTES = 128  # With this much to spare, one read nearly always gives a zip member's header and its data.
_BLOCK_BYTES = 1 << 20
_REFUSALS = {
    Storage.ENCRYPTED: (Reason.MEDIA_UNREADABLE, "it is encrypted. Write the zip again without a password."),
    Storage.OTHER_METHOD: (
        Reason.MEDIA_UNREADABLE,
        "it is compressed with another method than deflate. Write the zip again without compression (`zip -0`).",
    ),
    Storage.LINK: (
        Reason.MEDIA_MISSING,
        "it is a link that leads to no one file of its archive. Write the tar again with `tar --dereference`.",
    ),
    Storage.SPECIAL: (
        Reason.NOT_A_FILE,
        "it is a sparse file, a device, or a link in a zip. Write the archive again with a regular file in its place.",
    ),
}

_inflated: tuple[ArchiveMember, bytes] | None = None  # Probing opens one member several times.


def check_readable(member: ArchiveMember) -> None:
    """Raise `RowError` if the archive's listing already shows that this member cannot be used."""
    if member.storage in _REFUSALS:
        raise RowError(*_REFUSALS[member.storage])
    if member.storage == Storage.ZIP_DEFLATED and member.size > MAX_INFLATED_BYTES:
        raise RowError(
            Reason.MEDIA_TOO_LARGE,
            f"it expands to {member.size >> 20:,} MiB, and the limit for a compressed member is "
            f"{MAX_INFLATED_BYTES >> 20} MiB. Write the zip again without compression (`zip -0`), or as a tar.",
        )
    is_stored_wrong = member.storage == Storage.ZIP_STORED and member.size != member.stored_size
    is_outside = member.offset + member.stored_size > member.archive.size
    if is_stored_wrong or is_outside or min(member.offset, member.size, member.stored_size) < 0:
        raise _damaged("its stated size or place cannot be right")


def open_member(member: ArchiveMember) -> IO[bytes]:
    global _inflated
    if member.storage == Storage.ZIP_DEFLATED:
        if _inflated is None or _inflated[0] != member:
            forget_inflated()
            _inflated = member, _checked(member, _inflate(member))
        return io.BytesIO(_inflated[1])
    if member.size <= _WHOLE_BYTES:
        return io.BytesIO(_checked(member, _stored_bytes(member)))
    return _open_stored(member)


def forget_inflated() -> None:
    global _inflated
    _inflated = None


def check_crc(member: ArchiveMember, crc: int) -> None:
    """Compare the CRC of all of a member's bytes with that in its zip. A tar has none."""
    if member.storage != Storage.TAR and crc != member.crc:
        raise _damaged("its CRC is wrong")


def _checked(member: ArchiveMember, data: bytes) -> bytes:
    if len(data) != member.size:
        raise _damaged("it has another size than its archive states")
    if member.storage != Storage.TAR:
        check_crc(member, zlib.crc32(data))
    return data


def _damaged(cause: str) -> RowError:
    return RowError(Reason.MEDIA_DAMAGED, f"it is damaged within its archive ({cause}). Copy the archive again.")


def _read(member: ArchiveMember, start: int, size: int) -> bytes:
    location = member.archive.location
    if not locations.is_local(location):
        return locations.read_input_range(location, start, max(min(size, member.archive.size - start), 0))
    with open(location, "rb", buffering=0) as file:
        return os.pread(file.fileno(), size, start)


def _header_length(head: bytes) -> int:
    if (length := header_length(head)) is None:
        raise _damaged("its header is missing")
    return length


def _stored_bytes(member: ArchiveMember) -> bytes:
    """Return a small member as it is stored."""
    if member.storage == Storage.TAR:
        return _read(member, member.offset, member.stored_size)
    data = _read(member, member.offset, LOCAL_HEADER_BYTES + len(member.name) + _USUAL_EXTRA_BYTES + member.stored_size)
    start = _header_length(data)
    if start + member.stored_size > len(data):
        return _read(member, member.offset + start, member.stored_size)
    return data[start : start + member.stored_size]


def _open_stored(member: ArchiveMember) -> IO[bytes]:
    """Open a large member as it is stored."""
    start = member.offset
    if member.storage != Storage.TAR:
        start += _header_length(_read(member, member.offset, LOCAL_HEADER_BYTES))
    # A remote file is taken to end with the member, so that nothing beyond it is fetched ahead.
    stream = locations.open_location(member.archive.location, start + member.stored_size)
    return io.BufferedReader(_Window(stream, start, member.stored_size))


def _inflate(member: ArchiveMember) -> bytes:
    """Return the member's bytes. One that holds more than it states is given up within a block of that size."""
    inflater, output = zlib.decompressobj(-zlib.MAX_WBITS), io.BytesIO()
    with io.BytesIO(_stored_bytes(member)) if member.stored_size <= _WHOLE_BYTES else _open_stored(member) as stream:
        while not inflater.eof and output.tell() <= member.size:
            block = inflater.unconsumed_tail or stream.read(_BLOCK_BYTES)
            try:
                written = output.write(inflater.decompress(block, _BLOCK_BYTES))
            except zlib.error as error:
                raise _damaged("it cannot be decompressed") from error
            if not block and not written:
                break
    return output.getvalue()


class _Window(locations.SizedReader):
    """This is a range of an open file, as a file of its own."""

    def __init__(self, stream: IO[bytes], start: int, size: int) -> None:
        super().__init__(size)
        self._stream: Any = stream
        self._start = start

    def readinto(self, target: Any) -> int:
        if self._position >= self._size:
            return 0
        self._stream.seek(self._start + self._position)
        count = self._stream.readinto(memoryview(target)[: self._size - self._position])
        self._position += count
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()
