"""In an imagefolder, an audiofolder or a videofolder, paths are relative to the metadata file and to nothing else."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmprep.errors import RowError
from mmprep.io import listing, locations
from mmprep.sources.discovery.file_names import is_metadata
from mmprep.sources.discovery.found import Found
from mmprep.sources.reading import slices_of

_ROWS_TRIED = 100


def with_media_beside(found: Found) -> Found:
    """Mark the metadata files whose `file_name`s lie beside them.

    Any manifest may be called metadata.jsonl. One that has none of its first files beside it is read like the rest,
    unless it is one split of several: the files of another split may well have the same names.
    """
    manifests, notes = [], list(found.notes)
    for manifest in found.manifests:
        paths = _first_paths(manifest.location) if is_metadata(manifest.location) else []
        folder = locations.parent_of(manifest.location)
        is_beside = any(listing.kind_at(path_beside(folder, path)) for path in paths)
        is_one_of_several = manifest.split is not None and len(found.manifests) > 1
        if paths and not is_beside and not is_one_of_several:
            notes.append(
                f"{manifest.location}: its first files, such as {paths[0]}, do not lie beside it. "
                "They are looked for under the media roots and in the current folder."
            )
        has_media_beside = is_beside or (bool(paths) and is_one_of_several)
        manifests.append(replace(manifest, media_folder=folder) if has_media_beside else manifest)
    return replace(found, manifests=manifests, notes=notes)


def path_beside(folder: str, path: str) -> str:
    """Return the location of a path within `folder`. An absolute path or a URL stays as it is."""
    if not _is_relative(path):
        return path
    if locations.is_local(folder):
        return posixpath.join(folder, path)
    scheme, _, rest = listing.joined(folder, path.replace("\\", "/")).partition("://")
    return f"{scheme}://{posixpath.normpath(rest)}"  # An object store takes "./" and ".." as names.


def _is_relative(path: str) -> bool:
    return locations.is_local(path) and not path.startswith(("/", "~/", "data:"))


def _first_paths(location: str) -> list[str]:
    if locations.is_local(location) and not posixpath.isfile(location):
        return []  # A pipe can be read only once.
    paths: list[str] = []
    piece = next(slices_of(location, _ROWS_TRIED), None)
    for record in piece.records() if piece else ():
        with suppress(RowError):
            paths += _file_names(record.fields())
    return [path.replace("\\", "/") for path in paths if path and "\0" not in path and _is_relative(path)][:_ROWS_TRIED]


def _file_names(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from _file_names(inner, inner_key)
    elif isinstance(value, list):
        for inner in value:
            yield from _file_names(inner, key)
    elif isinstance(value, str) and f"_{key}".lower().endswith(("_file_name", "_file_names")):
        yield value
