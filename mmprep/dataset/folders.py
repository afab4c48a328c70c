"""A location is opened as the kind of folder that serves it."""

import os

from mmprep.dataset.folder import Folder
from mmprep.dataset.remote import RemoteFolder
from mmprep.errors import UsageError
from mmprep.io.copies import LocalCopies, loader_copies
from mmprep.io.locations import HTTP, checked_argument, is_local, redacted, scheme_of


def open_folder(location: str | os.PathLike[str], cache: LocalCopies | None = None) -> Folder:
    location = checked_argument(os.fspath(location))
    if scheme_of(location) in HTTP:
        raise UsageError(f"{redacted(location)}: a dataset lies in a folder or in object storage, not behind http(s).")
    return Folder(location) if is_local(location) else RemoteFolder(location, cache or loader_copies())
