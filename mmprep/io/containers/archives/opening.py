"""An archive is recognised, described and listed here."""

import os
from collections.abc import Iterator
from contextlib import suppress

from mmprep.errors import BuildError, UsageError
from mmprep.io import locations
from mmprep.io.containers.archives.listing import Listed, is_finder_file
from mmprep.io.containers.archives.tar import is_tar, list_tar
from mmprep.io.containers.archives.zip import is_zip, list_zip
from mmprep.io.signatures import agree_across_machines, signature_of, wait_for_next_tick
from mmprep.io.types import Archive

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
