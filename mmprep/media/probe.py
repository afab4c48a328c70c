"""Any media file is probed here, by the reader that suits its kind and its first bytes."""

import os
import re

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.content import open_media
from mmprep.io.media_files import frames_of
from mmprep.io.types import MediaFile
from mmprep.media.audio import probe_audio
from mmprep.media.image import animation_times, probe_image
from mmprep.media.types import ImageProbe, Probe, VideoProbe
from mmprep.media.video import decord_backend, tensor_file
from mmprep.media.video.probing import probe_video, rate_and_times, states_other_colours
from mmprep.media.video.scanning import scan_video

_PICTURE_SIGNATURES = (b"GIF8", b"\x89PNG", b"\xff\xd8\xff")
_VIDEO_SIGNATURE = re.compile(rb"....ftyp(isom|mp4|qt|M4V|avc1)|\x1aE\xdf\xa3|RIFF....AVI ", re.DOTALL)
_PLAYLIST_SIGNATURES = (b"#extm3u", b"ffconcat", b"v=0", b"[playlist]")


def probe(file: MediaFile, backend: str, *, scans: bool = False) -> Probe:
    """With `scans`, a video is also decoded whole, to find its cuts."""
    found = _probe(file, backend)
    if scans and isinstance(found, VideoProbe) and found.backend in ("pyav", "pillow"):
        return replace(found, scan=scan_video(file, found))
    return found


def _probe(file: MediaFile, backend: str) -> Probe:
    if file.frame_count:
        frames = list(map(_probe_frame, frames_of(file)))
        return replace(frames[0], frame_count=file.frame_count, to_srgb=any(frame.to_srgb for frame in frames))
    if file.kind == "image":
        try:
            return probe_image(file)
        except RowError as error:
            head = _checked_head(file)  # It may know a more telling cause.
            if error.reason == Reason.MEDIA_UNREADABLE and _VIDEO_SIGNATURE.match(head):
                raise RowError(error.reason, 'it is a video, not an image. List it under "videos".') from error
            raise
    head = _checked_head(file)
    if file.kind == "audio":
        return probe_audio(file)
    if file.kind == "tensor":
        return tensor_file.load_frames(file)[1]
    if head.startswith(_PICTURE_SIGNATURES) or head[8:12] == b"WEBP":
        size, times = animation_times(file)
        fps, microseconds, notes = rate_and_times(times[:-1], (len(times) - 1) / float(times[-1]))
        found = VideoProbe(size, len(times) - 1, fps, "pillow", microseconds=microseconds, warnings=notes)
        return replace(found, to_srgb=probe_image(file).to_srgb)
    if backend == "decord" and not states_other_colours(file):  # decord would show them flat.
        return decord_backend.probe_video(file)
    try:
        return probe_video(file)
    except RowError as error:
        if not may_try_decord(error, backend):
            raise
        try:
            return decord_backend.probe_video(file)
        except RowError:
            raise error from None


def _probe_frame(frame: MediaFile) -> ImageProbe:
    try:
        return probe_image(frame)
    except RowError as error:
        raise error.within(f"its frame {os.path.basename(frame.name)}") from error


def may_try_decord(error: RowError, backend: str) -> bool:
    """Damage is not handed to decord, which would conceal it with grey or repeated blocks."""
    return backend == "auto" and error.reason == Reason.MEDIA_UNREADABLE and decord_backend.is_available()


def _checked_head(file: MediaFile) -> bytes:
    """Return the file's first bytes, unless they show that it is no media at all."""
    with open_media(file) as stream:
        head = stream.read(256)
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not head:
        raise RowError(Reason.MEDIA_UNREADABLE, "the file is empty. Download it again.")
    if text.startswith(_PLAYLIST_SIGNATURES) or b"<mpd" in text:
        raise RowError(Reason.PROTOCOL_REFUSED, "it is a playlist that names other files. Name the media file itself.")
    if text.startswith((b"<!doctype html", b"<html", b"<?xml")):
        raise RowError(
            Reason.MEDIA_UNREADABLE, "it is an HTML or XML page, as a failed download leaves. Download it again."
        )
    if text.startswith(b"version https://git-lfs"):
        raise RowError(Reason.MEDIA_UNREADABLE, "it is a Git LFS pointer. Run `git lfs pull`.")
    return head
