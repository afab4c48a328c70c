"""The listers of zips and of tars both yield this."""

import posixpath
from typing import NamedTuple

from mmprep.io.types import Storage


class Listed(NamedTuple):
    """This is one member, as its archive describes it. The numbers are those of `ArchiveMember`."""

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
