"""A media file that was found carries the key of its stamp, under which its hash is cached."""

import os

from mmprep.codes import Reason
from mmprep.common.hashing import key_of
from mmprep.errors import RowError
from mmprep.io import locations
from mmprep.io.containers.archives.reading import check_readable
from mmprep.io.signatures import NotAFileError, Signature, signature_of
from mmprep.io.types import ArchiveEntry, MediaFile, SourceKind


def changed() -> RowError:
    return RowError(
        Reason.MEDIA_CHANGED,
        "it changed while this build was reading it. The next build tries again; let whatever writes it finish first.",
    )


def stamped(kind: SourceKind, place: str) -> MediaFile:
    """Return the local file or the object as it is now."""
    try:
        return _file_with(kind, place, signature_of(place))
    except NotAFileError:
        what = "a folder" if os.path.isdir(place) else "a pipe, a socket or a device"
        raise RowError(Reason.NOT_A_FILE, f"it is {what} ({place}). Name a regular file.") from None


def stamped_as(kind: SourceKind, place: str, size: int, mark: str) -> MediaFile:
    """Return an object whose size and ETag are known already."""
    return _file_with(kind, place, Signature(locations.path_bytes(place), size, mark))


def _file_with(kind: SourceKind, place: str, stamp: Signature) -> MediaFile:
    mark = stamp.version if isinstance(stamp.version, str) and stamp.is_reliable else ""
    key = key_of(kind, locations.path_bytes(place), stamp)
    return MediaFile(kind, place, stamp.size, stamp=key, mark=mark, tick_seconds=stamp.tick_seconds)


def stamped_entry(kind: SourceKind, entry: ArchiveEntry) -> MediaFile:
    """Return a member of an archive as a file. Its stamp follows the archive's."""
    check_readable(entry)
    stamp = key_of(kind, entry.archive.path, entry.archive.stamp, entry.name, entry.offset)
    return MediaFile(kind, entry.location, entry.size, stamp=stamp, entry=entry)
