"""Folders are listed in the same way on a disk and in object storage."""

import glob
import os
from collections.abc import Iterator
from typing import Any, Literal

from mmprep.io import locations
from mmprep.io.signatures import Signature


def joined(folder: str, path: str) -> str:
    return f"{folder.rstrip('/')}/{path}" if path else folder


def is_hidden(path: str) -> bool:
    """Say whether a relative path passes through a name such as .git, ._a.jpg or __MACOSX."""
    return any(part.startswith(".") or part == "__MACOSX" for part in path.split("/"))


def kind_at(location: str) -> Literal["file", "folder"] | None:
    """Say what lies at a location. A pipe counts as a file."""
    if locations.is_local(location):
        return "folder" if os.path.isdir(location) else "file" if os.path.exists(location) else None
    try:
        with locations.storage_errors(location):
            return "file" if locations.filesystem(location).info(location)["type"] == "file" else "folder"
    except FileNotFoundError:
        return None


def names_in(folder: str) -> list[str]:
    """Return the names of a folder's files and folders, in order."""
    if locations.is_local(folder):
        return sorted(os.listdir(folder))
    with locations.storage_errors(folder):
        paths = locations.filesystem(folder).ls(folder, detail=False)
    return sorted({name for path in paths if (name := _below(folder, path))})


def matches(pattern: str) -> list[str]:
    """Return the locations that a glob matches, in order."""
    if locations.is_local(pattern):
        return sorted(glob.glob(pattern, recursive=True))
    with locations.storage_errors(pattern):
        try:
            return sorted(
                locations.listed_location(pattern, path) for path in locations.filesystem(pattern).glob(pattern)
            )
        except FileNotFoundError:
            return []


def files_matching(folder: str, pattern: str) -> list[str]:
    """Return the relative paths of the files in a folder that a glob matches, in order."""
    if locations.is_local(folder):
        paths = glob.glob(pattern, root_dir=folder, recursive=True)
        paths = [path for path in paths if not os.path.isdir(joined(folder, path))]
    else:
        with locations.storage_errors(folder):
            try:
                found = locations.filesystem(folder).glob(joined(folder, pattern), detail=True)
            except FileNotFoundError:
                found = {}
        paths = [_below(folder, path) for path, about in found.items() if about["type"] == "file"]
    return sorted({path for path in paths if not is_hidden(path)})


class Tree:
    """These are all the files in a folder and below it, without the hidden ones."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._objects: dict[str, dict[str, Any]] = {}
        if locations.is_local(folder):
            self.paths = sorted(_walk(folder, "", frozenset()))
            return
        with locations.storage_errors(folder):
            found = locations.filesystem(folder).find(folder, detail=True)
        files = (path for path, about in found.items() if about["type"] == "file" and not path.endswith("/"))
        self._objects = {_below(folder, path): found[path] for path in files}
        self.paths = sorted(path for path in self._objects if path and not is_hidden(path))

    def signature(self, path: str) -> Signature:
        location = joined(self.folder, path)
        if (about := self._objects.get(path)) is not None:
            return Signature(locations.path_bytes(location), about["size"], locations.object_version(about))
        return Signature.of_stat(location, os.stat(location))


def _walk(root: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
    """Links are followed, unless they lead back to a folder that is being walked."""
    folder = joined(root, prefix)
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as scan:
        entries = [(entry.name, entry.is_dir()) for entry in scan if not is_hidden(entry.name)]
    for name, is_folder in entries:
        if is_folder:
            yield from _walk(root, f"{prefix}{name}/", above | {real})
        else:
            yield prefix + name


def _below(folder: str, listed_path: str) -> str:
    """Return a path that a client has listed, as it is within `folder`."""
    own = locations.filesystem(folder)._strip_protocol(folder).strip("/")
    return listed_path.strip("/").removeprefix(own).lstrip("/")


def start_of(location: str, size: int) -> bytes:
    with locations.open_location(location) as file:
        return file.read(size)
