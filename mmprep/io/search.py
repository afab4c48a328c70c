"""The path that a row gives is looked for under the media roots, in their archives, and beside its manifest."""

import os
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from urllib.parse import unquote

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.common.hashing import key_of
from mmprep.errors import RowError
from mmprep.io import http, locations
from mmprep.io.containers.archive_index import stored_index
from mmprep.io.containers.archives import normal_name
from mmprep.io.content import open_media
from mmprep.io.copies import LocalCopies
from mmprep.io.media_files import file_at, frame_folder, member_file, object_file
from mmprep.io.secrets import redacted
from mmprep.io.types import (
    Archive,
    ArchiveMember,
    Download,
    MediaFile,
    MediaSource,
    SourceKind,
    Storage,
    endings_for,
    kind_by_suffix,
)


@dataclass(frozen=True)
class Search:
    """Where a relative path is looked for, and which URLs may be read."""

    roots: tuple[str, ...] = ()
    current_folder: str = ""
    schemes: frozenset[str] = locations.OBJECT_STORES
    download: Download | None = None  # None refuses http(s)
    archives: Mapping[str, Archive] = field(default_factory=dict)  # those among the roots, by their location
    copies: LocalCopies | None = None  # for downloads and small objects
    listed: Mapping[str, tuple[int, str]] = field(default_factory=dict)  # objects whose size and version are known


def locate(source: MediaSource, search: Search) -> list[MediaFile]:
    """Return the file that `source` names, with its signature, and then any others of that name in its archive."""
    if source.member is not None:
        return [member_file(source.kind, source.member)]
    if source.table_value is not None:
        return [
            MediaFile(
                source.kind,
                "",
                source.table_value.size,
                table_value=source.table_value,
                signature=source.table_value.content,
            )
        ]
    if source.span is not None:
        signature = key_of(source.kind, os.path.basename(source.path), source.span)
        return [MediaFile(source.kind, source.path, source.span[1], source.span, signature=signature)]
    places = _places(source, search)
    for place in places:
        with suppress(FileNotFoundError, NotADirectoryError):
            return _found(source, place, search)
    if kind_by_suffix(source.path) is None and (found := _with_a_suffix(source, places, search)):
        return found
    is_relative = locations.is_local(source.path) and not os.path.isabs(source.path)
    setting = "the source's media_root" if source.roots else "--media-root"
    fix = f"Fix the path, or name its folder with {setting}" if is_relative else "Fix the path"
    for location, archive in search.archives.items():
        if places[0].startswith(f"{location}/"):
            fix += _hint_about(archive)
    raise RowError(Reason.MEDIA_MISSING, f"no such file. Tried {', '.join(map(redacted, places))}. {fix}.")


def _with_a_suffix(source: MediaSource, places: list[str], search: Search) -> list[MediaFile]:
    """Rows often name a file by its id alone. A bucket is not searched, since each guess would cost a request."""
    for endings, place in product(endings_for(source.kind), filter(locations.is_local, places)):
        found = []
        for ending in endings:
            with suppress(FileNotFoundError, NotADirectoryError):
                found.append(_found(source, place + ending, search))
        names = list({files[0].location.lower(): files[0].name for files in found}.values())
        if len(names) > 1:
            raise RowError(Reason.MEDIA_AMBIGUOUS, f"it may be {' or '.join(names)}. Write its suffix.")
        if found:
            return found[0]
    return []


def first_object(source: MediaSource, search: Search) -> str | None:
    """Return the place that `locate` asks for first, if that is an object of its own."""
    if source.member is not None or source.table_value is not None or source.span is not None:
        return None
    try:
        place = _places(source, search)[0]
    except RowError:
        return None
    in_archive = any(place.startswith(f"{location}/") for location in search.archives)
    return None if in_archive or locations.is_local(place) else place


def _hint_about(archive: Archive) -> str:
    index = stored_index(archive.index)
    if index.lost:
        return f". It may also be the member whose header, at byte {index.offset(0):,} of that tar, is damaged"
    return f". That archive has names such as {locations.path_text(index.name(len(index) // 2))}" if index else ""


def files_of_same_name(source: MediaSource, search: Search, first: MediaFile) -> list[MediaFile]:
    """Return the other files that a relative path names, under later media roots than the one where `first` is."""
    if len(search.roots) < 2 or first.is_inline or source.member is not None or not locations.is_local(source.path):
        return []
    found: list[MediaFile] = []
    for root in search.roots:
        places = dict.fromkeys(_joined(root, spelling) for spelling in _spellings(source.path))
        for place in () if first.location in places else places:
            try:
                found += [file for file in _found(source, place, search) if file.location != first.location]
                break
            except (FileNotFoundError, NotADirectoryError):
                continue
            except RowError as error:
                if error.reason != Reason.NOT_A_FILE:
                    raise
    return found


def ambiguous(other: MediaFile) -> RowError:
    return RowError(
        Reason.MEDIA_AMBIGUOUS,
        f"another media root holds a different file under the same path ({other.name}), so either may be meant. "
        "Write absolute paths, or give each manifest a media_root of its own, with [[sources]] in a recipe.",
    )


def named_twice() -> RowError:
    return RowError(
        Reason.MEDIA_AMBIGUOUS,
        "its archive holds different files under this one name, so either may be meant. "
        "Write the archive again with only the right one.",
    )


def _found(source: MediaSource, place: str, search: Search) -> list[MediaFile]:
    for location, archive in search.archives.items():
        if place.startswith(f"{location}/"):
            return _in_archive(source.kind, archive, place[len(location) + 1 :])
    if (scheme := locations.scheme_of(place)) in locations.HTTP:
        if search.download is None:
            raise RowError(
                Reason.PROTOCOL_REFUSED,
                f"{scheme}:// is fetched only with --allow-http. Give that, if you trust the manifest.",
            )
        size, version, tick_seconds = http.describe(place, search.download)
        signature = key_of(source.kind, place, size, version)
        file = MediaFile(
            source.kind, place, size or 0, download=search.download, signature=signature, copies=search.copies
        )
        if size is None:
            with open_media(file) as stream:
                size = stream.seek(0, os.SEEK_END)
        return [replace(file, size=size, tick_seconds=tick_seconds)]
    try:
        if scheme is None:
            return [file_at(source.kind, place)]
        size, version = search.listed.get(place) or locations.describe_object(place)
        return [object_file(source.kind, place, size, version, search.copies)]
    except (FileNotFoundError, RowError):  # An object store has no folders, so there a folder is not found.
        if (folder := _frames_at(source.kind, place.rstrip("/"))) is None:
            raise
        return [replace(folder, copies=search.copies) if scheme else folder]


def _in_archive(kind: SourceKind, archive: Archive, path: str) -> list[MediaFile]:
    """Return the members that a path within the archive names, or else the folder of frames that it does."""
    index = stored_index(archive.index)
    for name in index.readings(normal_name(locations.path_bytes(path))):
        if numbers := index.numbers_of(name):
            return [member_file(kind, index.member(archive, number)) for number in numbers]
        if index.numbers_under(name):
            folder = ArchiveMember(archive, name, Storage.FOLDER)
            if frames := _frames_at(kind, folder.location, folder):
                return [frames]
            raise RowError(Reason.NOT_A_FILE, f"it is a folder ({folder.location}). Name a regular file.")
    raise FileNotFoundError(path)


def _frames_at(kind: SourceKind, place: str, member: ArchiveMember | None = None) -> MediaFile | None:
    """Return the folder of frames at a place, if there is one and a video is wanted."""
    if kind not in ("video", "audio") or (folder := frame_folder(place, member)) is None:
        return None
    if kind == "audio":
        raise RowError(Reason.NO_AUDIO, "it is a folder of frames, which has no audio. Name an audio file.")
    return folder


def _spellings(path: str) -> list[str]:
    return [path, path.replace("\\", "/"), os.path.expanduser(path)]


def _places(source: MediaSource, search: Search) -> list[str]:
    path, scheme = source.path, locations.scheme_of(source.path)
    if "\0" in path:
        raise RowError(Reason.BAD_MEDIA_ENTRY, "the path holds a NUL character. Remove it.")
    if scheme == "file":
        written = path[len("file://") :].removeprefix("localhost")
        spellings = [written, unquote(written)]
    elif scheme is None:
        spellings = _spellings(path)
    elif scheme in search.schemes or scheme in locations.HTTP:
        return [path]
    else:
        raise RowError(Reason.PROTOCOL_REFUSED, f"{scheme}:// is not read. Download the file, and give its path.")
    folders = [*search.roots, locations.path_text(source.manifest_folder), search.current_folder]
    return list(dict.fromkeys(_joined(folder, spelling) for spelling in spellings for folder in folders))


def _joined(folder: str, path: str) -> str:
    if locations.is_local(folder) or os.path.isabs(path):
        return os.path.join(folder, path)
    scheme, _, rest = folder.partition("://")
    return f"{scheme}://{posixpath.normpath(f'{rest}/{path}')}"  # An object store takes "./" and ".." as names.
