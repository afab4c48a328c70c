"""`verify --reference` finds a file in an archive, or the frames in a folder, apart from the code that a build uses."""

import os
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable
from functools import lru_cache
from typing import IO, Any

from mmprep.io import locations
from mmprep.io.containers.archives import archive_at, archive_holding, zip_name
from mmprep.io.suffixes import FRAME_SUFFIXES
from mmprep.io.types import Archive


def open_plainly(location: str) -> IO[bytes]:
    """Open a file, an object, or a member by a path that leads through its archive."""
    if (archive := _archive_around(location)) is None:
        return locations.open_location(location)
    members, open_member = _opened(archive)
    if (member := members.get(location[len(archive.location) + 1 :])) is None:
        raise FileNotFoundError(location)
    return open_member(member)


def plain_frame_paths(location: str) -> list[str]:
    """Return the pictures in a folder, ordered by the numbers in their names. A file has none."""
    if (archive := _archive_around(location)) is not None:
        folder = location[len(archive.location) + 1 :] + "/"
        names = [name.removeprefix(folder) for name in _opened(archive)[0] if name.startswith(folder)]
    elif locations.is_local(location):
        names = os.listdir(location) if os.path.isdir(location) else []
    elif locations.scheme_of(location) in locations.HTTP:
        names = []
    else:
        names = [posixpath.basename(found) for found, _, _ in locations.describe_objects_in(location)]
    pictures = [name for name in names if name.lower().endswith(FRAME_SUFFIXES) and name[0] != "." and "/" not in name]
    pictures.sort(key=lambda name: (list(map(int, re.findall(r"\d+", name))), name))
    return [f"{location.rstrip('/')}/{name}" for name in pictures]


def _archive_around(location: str) -> Archive | None:
    holder = archive_holding(posixpath.dirname(location))
    return None if holder is None else archive_at(holder)


@lru_cache(4)
def _opened(archive: Archive) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """Return the archive's members by name, and the function that opens one."""
    stream = locations.open_location(archive.location, archive.size)
    is_tar = stream.read(512)[257:262] == b"ustar"
    stream.seek(0)
    try:
        if is_tar:
            tar = tarfile.TarFile(fileobj=stream, ignore_zeros=True)
            return {_normal(member.name): member for member in tar if not member.isdir()}, tar.extractfile
        zipped = zipfile.ZipFile(stream)
    except (tarfile.TarError, zipfile.BadZipFile) as error:
        raise FileNotFoundError(f"{archive.location} is no intact archive any more") from error
    return {_normal(zip_name(member)): member for member in zipped.infolist() if not member.is_dir()}, zipped.open


def _normal(name: str) -> str:
    return posixpath.normpath(name.lstrip("/"))
