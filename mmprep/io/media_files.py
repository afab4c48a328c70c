"""A media file that was found is described by its size and the key of its signature, under which its hash is cached.

A folder of pictures stands for a video, with its frames in natural order: 2.jpg before 10.jpg. It is one
`MediaFile`, so that a build never holds a list of all the frames of all its videos. Whoever needs the frames lists
it again.
"""

import os
import re
from collections import Counter

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.common.hashing import key_of
from mmprep.common.limits import check_source_frames
from mmprep.errors import RowError
from mmprep.io import locations
from mmprep.io.containers.archives.index import stored_index
from mmprep.io.containers.archives.opening import archive_at
from mmprep.io.containers.archives.reading import check_readable
from mmprep.io.copies import LocalCopies
from mmprep.io.signatures import NotAFileError, Signature, signature_of
from mmprep.io.suffixes import FRAME_SUFFIXES
from mmprep.io.types import ArchiveEntry, MediaFile, SourceKind

_COPIED_UP_TO_BYTES = 8 << 20  # Hashing, probing and decoding each read such an object, which is fetched once.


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


def stamped_as(kind: SourceKind, place: str, size: int, version: str, copies: LocalCopies | None) -> MediaFile:
    """Return an object whose size and ETag are known already. A small one is read from a copy."""
    file = _file_with(kind, place, Signature(locations.path_bytes(place), size, version))
    return replace(file, copies=copies) if size <= _COPIED_UP_TO_BYTES else file


def _file_with(kind: SourceKind, place: str, signature: Signature) -> MediaFile:
    version = signature.version if isinstance(signature.version, str) else ""
    key = key_of(kind, locations.path_bytes(place), signature)
    return MediaFile(kind, place, signature.size, stamp=key, version=version, tick_seconds=signature.tick_seconds)


def stamped_entry(kind: SourceKind, entry: ArchiveEntry) -> MediaFile:
    """Return a member of an archive as a file. Its stamp follows the archive's."""
    check_readable(entry)
    stamp = key_of(kind, entry.archive.path, entry.archive.stamp, entry.name, entry.offset)
    return MediaFile(kind, entry.location, entry.size, stamp=stamp, entry=entry)


def restamped(file: MediaFile) -> MediaFile:
    """Return a file that was located as it is now. In an archive, that is whatever lies at the same address."""
    entry = file.entry
    if entry is not None:
        if (archive := archive_at(entry.archive.location)).stamp == entry.archive.stamp:
            return file
        entry = replace(entry, archive=replace(archive, index=entry.archive.index))
    if not file.frame_count:
        return stamped(file.kind, file.location) if entry is None else stamped_entry(file.kind, entry)
    if (folder := frame_folder(file.location, entry)) is None:
        raise FileNotFoundError(file.location)
    return folder


_NUMBER = re.compile(r"\d+")


def frame_folder(place: str, entry: ArchiveEntry | None) -> MediaFile | None:
    """Return the folder as it is now, or None if there is no folder with pictures. `entry` is set in an archive."""
    if not (frames := _frames(place, entry)):
        return None
    size, stamp = sum(frame.size for frame in frames), key_of([frame.stamp for frame in frames])
    tick = max(frame.tick_seconds for frame in frames)
    return MediaFile("video", place, size, stamp=stamp, entry=entry, frame_count=len(frames), tick_seconds=tick)


def frames_of(folder: MediaFile) -> list[MediaFile]:
    return _frames(folder.location, folder.entry, folder.copies)


def _frames(place: str, entry: ArchiveEntry | None, copies: LocalCopies | None = None) -> list[MediaFile]:
    if entry is not None:
        frames = _frames_in_archive(entry)
    elif locations.is_local(place):
        names = os.listdir(place) if os.path.isdir(place) else []
        frames = [stamped("image", os.path.join(place, name)) for name in names if _is_frame(name)]
    else:
        frames = [
            stamped_as("image", location, size, mark, copies)
            for location, size, mark in locations.describe_objects_in(place)
            if _is_frame(os.path.basename(location))
        ]
    check_source_frames(len(frames))
    frames.sort(key=_name)  # Natural order takes 1.jpg and 01.jpg for equal, and leaves them as they are listed.
    _check_one_series(list(map(_name, frames)))
    from natsort import natsorted  # It is slow to import, and few builds have folders of frames.

    return natsorted(frames, key=_name)


def _frames_in_archive(folder: ArchiveEntry) -> list[MediaFile]:
    index, frames = stored_index(folder.archive.index), []
    for number in index.numbers_under(folder.name):
        name = locations.path_text(index.name(number)[len(folder.name) + 1 :])
        if "/" not in name and _is_frame(name):
            frames.append(stamped_entry("image", index.entry(folder.archive, number)))
    return frames


def _name(frame: MediaFile) -> str:
    return os.path.basename(frame.location)


def _is_frame(name: str) -> bool:
    return name.lower().endswith(FRAME_SUFFIXES) and not name.startswith(".")


def _check_one_series(names: list[str]) -> None:
    """Refuse a folder that also holds masks, optical flow or a thumbnail, which would be taken for frames."""
    examples = list({_NUMBER.sub("0", name): name for name in names}.values())
    if len(examples) > 1:
        raise RowError(
            Reason.MEDIA_AMBIGUOUS,
            f"the folder's pictures are not one numbered series ({examples[0]}, {examples[1]}). "
            'Give the frames a folder of their own, or list them under "video".',
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise RowError(Reason.MEDIA_AMBIGUOUS, f"its archive holds the frame {repeated[0]} twice. Remove one.")
