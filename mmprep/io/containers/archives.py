"""A zip or a tar is recognised and listed here.

A tar has no directory, so it is listed by going from one header to the next. A zip is listed from its directory.
"""

import os
import posixpath
import stat
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from mmprep.errors import BuildError, UsageError
from mmprep.io import locations
from mmprep.io.locations import path_bytes
from mmprep.io.signatures import agree_across_machines, signature_of, wait_for_next_tick
from mmprep.io.types import Archive, Storage


class Listed(NamedTuple):
    """One member, as its archive describes it. The numbers are those of `ArchiveMember`."""

    name: bytes
    storage: Storage
    offset: int
    size: int = 0
    stored_size: int = 0
    crc: int = 0
    target: bytes | None = None  # the name of the member that it links to


def normal_name(name: bytes) -> bytes:
    """Return a member's name as the index has it: "./a//b" and "/a/b" are "a/b". It is only ever looked up."""
    return posixpath.normpath(name.lstrip(b"/"))


def is_finder_file(name: bytes) -> bool:
    """Say whether this is one of the files that macOS adds to an archive, which hold attributes and no data."""
    return posixpath.basename(name).startswith((b"._", b".DS_Store")) or name.startswith(b"__MACOSX/")


_SCAN_BYTES = 1 << 20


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
    for position in range(start, end, _SCAN_BYTES):
        stream.seek(position)
        if stream.read(min(_SCAN_BYTES, end - position)).strip(b"\0"):
            return True
    return False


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


_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_COMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


def archive_at(location: str) -> Archive:
    """Return the archive as it is now."""
    signature = signature_of(location)
    return Archive(locations.path_bytes(location), signature.size, signature.key)


def archive_holding(location: str) -> str | None:
    """Return the file that a location is or leads through: a/b.zip for a/b.zip/images. A folder has none."""
    steps = location.split("/")
    for place in ("/".join(steps[:count]) for count in range(1, len(steps) + 1)):
        if locations.is_local(location):
            if os.path.isfile(place):
                return place
        # Asking about any other prefix could need the right to list a bucket.
        elif place.lower().endswith(_SUFFIXES) and locations.scheme_of(place) not in (None, *locations.HTTP):
            with suppress(FileNotFoundError):
                locations.describe_object(place)
                return place
    return None


def check_media_root(root: str, title: str) -> None:
    """Raise `UsageError` unless the root is a folder, or an archive that can be read in place, or a folder in one."""
    if (location := archive_holding(root)) is not None:
        with locations.open_location(location) as stream:
            _check_head(location, stream.read(512))
    elif locations.is_local(root) and not os.path.isdir(root):
        raise UsageError(f"{title} {root} is not a folder, a zip or a tar. Check the path, and that it is mounted.")
    elif root.lower().endswith((".zip", ".tar")) and locations.scheme_of(root) not in (None, *locations.HTTP):
        with locations.storage_errors(root):
            if not locations.filesystem(root).exists(root):
                raise UsageError(f"{title} {root} does not exist. Check the path.")


def list_archive(archive: Archive) -> Iterator[Listed]:
    """Yield the archive's members, in its own order. All are of the state that `archive` describes."""
    location = archive.location
    if locations.is_local(location):
        wait_for_next_tick([signature_of(location)])
    try:
        with locations.open_location(location, archive.size) as stream:
            _check_head(location, head := stream.read(512))
            stream.seek(0)
            members = (list_tar if is_tar(head) else list_zip)(stream, archive.size)
            yield from (member for member in members if not is_finder_file(member.name))
    except EOFError as error:
        check_unchanged(archive)
        raise BuildError(f"{locations.storable(location)} cannot be listed: {error}. Copy it again, whole.") from error
    check_unchanged(archive)


def check_unchanged(archive: Archive) -> None:
    with suppress(FileNotFoundError):
        if agree_across_machines(archive_at(archive.location).signature, archive.signature):
            return
    raise BuildError(
        f"{locations.storable(archive.location)} changed while it was read. Nothing was published. "
        "Run the command again once the archive is complete."
    )


def _check_head(location: str, head: bytes) -> None:
    if is_tar(head) or is_zip(head):
        return
    for signature, program in _COMPRESSORS.items():
        if head.startswith(signature):
            raise UsageError(
                f"{location} is compressed as a whole, so its members cannot be read in place. "
                f"Decompress it to a plain .tar (`{program} -d`); there is no need to unpack that."
            )
    raise UsageError(f"{location} is not a folder, a zip or a tar. Unpack it, and name the folder as the media root.")
