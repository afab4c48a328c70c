"""A file's stamp changes whenever the file may have, and is taken without reading it."""

import os
import stat

from mmprep import locations
from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.hashing import key_of
from mmprep.media.archives.reading import check_readable
from mmprep.media.types import ArchiveEntry, MediaFile, SourceKind


def changed() -> RowError:
    return RowError(
        Reason.MEDIA_CHANGED,
        "it changed while this build was reading it. The next build tries again; let whatever writes it finish first.",
    )


def stamped(kind: SourceKind, place: str) -> MediaFile:
    """Return the local file or the object as it is now."""
    if not locations.is_local(place):
        return stamped_as(kind, place, *locations.describe_object(place))
    found = os.stat(place)
    if not stat.S_ISREG(found.st_mode):
        what = "a folder" if stat.S_ISDIR(found.st_mode) else "a pipe, a socket or a device"
        raise RowError(Reason.NOT_A_FILE, f"it is {what} ({place}). Name a regular file.")
    return stamped_as(kind, place, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def stamped_as(kind: SourceKind, place: str, size: int, *marks: int | str) -> MediaFile:
    """Return a file whose size, and whose times or ETag, are known already."""
    # Earlier builds have cached each file's hash under this key, so its form stays.
    name = place if locations.storable(place) == place else locations.path_bytes(place)
    return MediaFile(kind, place, size, stamp=key_of((kind, name, size, None, None), *marks))


def stamped_entry(kind: SourceKind, entry: ArchiveEntry) -> MediaFile:
    """Return a member of an archive as a file. Its stamp follows the archive's."""
    check_readable(entry)
    stamp = key_of(kind, entry.archive.stamp, entry.name, entry.offset)
    return MediaFile(kind, entry.location, entry.size, stamp=stamp, entry=entry)
