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
from mmprep.errors import RowError
from mmprep.io import locations
from mmprep.io.containers.archive_index import stored_index
from mmprep.io.containers.archive_members import check_readable
from mmprep.io.containers.archives import archive_at
from mmprep.io.copies import LocalCopies
from mmprep.io.limits import check_source_frames
from mmprep.io.signatures import NotAFileError, Signature, signature_of
from mmprep.io.types import FRAME_SUFFIXES, ArchiveMember, MediaFile, SourceKind

_COPIED_UP_TO_BYTES = 8 << 20  # Hashing, probing and decoding each read such an object, which is fetched once.


def changed() -> RowError:
    return RowError(
        Reason.MEDIA_CHANGED,
        "it changed while this build was reading it. The next build tries again; let whatever writes it finish first.",
    )


def file_at(kind: SourceKind, place: str) -> MediaFile:
    """Return the local file or the object as it is now."""
    try:
        return _file_with(kind, place, signature_of(place, by_real_path=False))
    except NotAFileError:
        what = "a folder" if os.path.isdir(place) else "a pipe, a socket or a device"
        raise RowError(Reason.NOT_A_FILE, f"it is {what} ({place}). Name a regular file.") from None


def object_file(kind: SourceKind, place: str, size: int, version: str, copies: LocalCopies | None) -> MediaFile:
    """Return an object whose size and ETag are known already. A small one is read from a copy."""
    file = _file_with(kind, place, Signature(locations.path_bytes(place), size, version))
    return replace(file, copies=copies) if size <= _COPIED_UP_TO_BYTES else file


def _file_with(kind: SourceKind, place: str, signature: Signature) -> MediaFile:
    version = signature.version if isinstance(signature.version, str) else ""
    key = key_of(kind, locations.path_bytes(place), signature)
    return MediaFile(kind, place, signature.size, signature=key, version=version, tick_seconds=signature.tick_seconds)


def member_file(kind: SourceKind, member: ArchiveMember) -> MediaFile:
    """Return a member of an archive as a file. Its signature follows the archive's."""
    check_readable(member)
    signature = key_of(kind, member.archive.path, member.archive.signature, member.name, member.offset)
    return MediaFile(kind, member.location, member.size, signature=signature, member=member)


def described_again(file: MediaFile) -> MediaFile:
    """Return a file that was located as it is now. In an archive, that is whatever lies at the same address."""
    member = file.member
    if member is not None:
        if (archive := archive_at(member.archive.location)).signature == member.archive.signature:
            return file
        member = replace(member, archive=replace(archive, index=member.archive.index))
    if not file.frame_count:
        return file_at(file.kind, file.location) if member is None else member_file(file.kind, member)
    if (folder := frame_folder(file.location, member)) is None:
        raise FileNotFoundError(file.location)
    return folder


_NUMBER = re.compile(r"\d+")


def frame_folder(place: str, member: ArchiveMember | None) -> MediaFile | None:
    """Return the folder as it is now, or None if there is no folder with pictures. `member` is set in an archive."""
    if not (frames := _frames(place, member)):
        return None
    size, signature = sum(frame.size for frame in frames), key_of([frame.signature for frame in frames])
    tick = max(frame.tick_seconds for frame in frames)
    return MediaFile(
        "video", place, size, signature=signature, member=member, frame_count=len(frames), tick_seconds=tick
    )


def frames_of(folder: MediaFile) -> list[MediaFile]:
    return _frames(folder.location, folder.member, folder.copies)


def _frames(place: str, member: ArchiveMember | None, copies: LocalCopies | None = None) -> list[MediaFile]:
    if member is not None:
        frames = _frames_in_archive(member)
    elif locations.is_local(place):
        names = os.listdir(place) if os.path.isdir(place) else []
        frames = [file_at("image", os.path.join(place, name)) for name in names if _is_frame(name)]
    else:
        frames = [
            object_file("image", location, size, version, copies)
            for location, size, version in locations.describe_objects_in(place)
            if _is_frame(os.path.basename(location))
        ]
    check_source_frames(len(frames))
    frames.sort(key=_name)  # Natural order takes 1.jpg and 01.jpg for equal, and leaves them as they are listed.
    _check_one_series(list(map(_name, frames)))
    from natsort import natsorted  # It is slow to import, and few builds have folders of frames.

    return natsorted(frames, key=_name)


def _frames_in_archive(folder: ArchiveMember) -> list[MediaFile]:
    index, frames = stored_index(folder.archive.index), []
    for number in index.numbers_under(folder.name):
        name = locations.path_text(index.name(number)[len(folder.name) + 1 :])
        if "/" not in name and _is_frame(name):
            frames.append(member_file("image", index.member(folder.archive, number)))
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
