"""A tar has no directory, so it is listed by going from one header to the next."""

import posixpath
import tarfile
from collections.abc import Iterator
from typing import IO

from mmprep.io.containers.archives.listing import Listed, normal_name
from mmprep.io.locations import path_bytes
from mmprep.io.types import Storage

_BLOCK_BYTES = 1 << 20


def is_tar(head: bytes) -> bool:
    return head[257:265] in (b"ustar\x0000", b"ustar  \x00")


def list_tar(stream: IO[bytes], size: int) -> Iterator[Listed]:
    """Yield the files and the links, and a nameless `LOST` member for each stretch that has no valid header.

    Raise `EOFError` if the tar is cut off.
    """
    end = 0  # of the last member
    try:
        # Without `ignore_zeros`, tarfile ends in silence at a damaged header, or where two tars were joined.
        with tarfile.open(fileobj=stream, mode="r:", ignore_zeros=True, encoding="utf-8") as tar:
            while (member := tar.next()) is not None:
                tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                # A pax global header, which git writes, may lie before the first member.
                if not (end == 0 and tar.pax_headers) and _holds_data(stream, end, member.offset):
                    yield Listed(b"", Storage.LOST, end)
                if member.size < 0:  # Older versions of tarfile would go back, and round for ever.
                    raise EOFError("it is damaged (a member has a negative size)")
                end = tar.offset
                if not member.isdir():
                    yield _listed(member)
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise EOFError(f"it is cut off or damaged ({error})") from error
    if size < end + tarfile.BLOCKSIZE or _holds_data(stream, size - tarfile.BLOCKSIZE, size):
        raise EOFError("it is cut off (it lacks a tar's end mark)")
    if _holds_data(stream, end, size):
        yield Listed(b"", Storage.LOST, end)


def _listed(member: tarfile.TarInfo) -> Listed:
    name = normal_name(path_bytes(member.name))
    if member.islnk() or member.issym():
        folder = posixpath.dirname(name) if member.issym() else b""
        target = posixpath.normpath(posixpath.join(folder, path_bytes(member.linkname)))
        return Listed(name, Storage.LINK, member.offset_data, target=normal_name(target) if member.islnk() else target)
    if not member.isreg() or member.issparse():
        return Listed(name, Storage.SPECIAL, member.offset_data)
    return Listed(name, Storage.TAR, member.offset_data, member.size, member.size)


def _holds_data(stream: IO[bytes], start: int, end: int) -> bool:
    """Say whether there is anything but zeros in this range."""
    for position in range(start, end, _BLOCK_BYTES):
        stream.seek(position)
        if stream.read(min(_BLOCK_BYTES, end - position)).strip(b"\0"):
            return True
    return False
