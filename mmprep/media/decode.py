"""Files and plans become arrays. All the plans for one file share a pass over it, as far as memory allows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.media_files import frames_of
from mmprep.io.types import MediaFile
from mmprep.media.audio import decode_audio
from mmprep.media.container import open_container, video_stream
from mmprep.media.image import animation_frames, decode_image
from mmprep.media.passes import PASS_BYTES, bounded_passes
from mmprep.media.probe import may_try_decord
from mmprep.media.pyav_version import require_pyav_for_video
from mmprep.media.types import AudioProbe, FrameTable, Plan, Probe, VideoProbe, unpack_integers
from mmprep.media.video import decord_backend, tensor_file
from mmprep.media.video.frame_renderer import FrameRenderer
from mmprep.media.video.probing import probe_video
from mmprep.media.video.pyav_backend import OutOfStep, sequential_frames, sparse_frames
from mmprep.media.views import render_views


@dataclass(frozen=True)
class Decoded:
    number: int  # which of the plans
    data: np.ndarray
    backend: str
    method: str


def decode(
    files: Sequence[MediaFile],
    probe: Probe,
    plans: Sequence[Plan],
    *,
    backend: str = "auto",
    threads: int = 1,
    pass_bytes: int = PASS_BYTES,
) -> Iterator[Decoded]:
    """Yield each plan's array as soon as it is whole. `files` is one file or folder, or the frames of a video.

    Damage in one part of a file need not cost the others, so it is raised only after all that can be had is yielded.
    """
    if isinstance(probe, VideoProbe):
        passes = bounded_passes(dict(enumerate(plans)), pass_bytes)
        if any(plan.deinterlace for plan in plans):  # A build asks that of all of a file's plans, or of none.
            probe = replace(probe, table=None)  # Each frame needs its neighbours, so all are decoded in order.
        yield from _despite_damage(_decode_video(files[0], probe, each, backend, threads) for each in passes)
        return
    if isinstance(probe, AudioProbe):
        tracks: dict[tuple[int, int | None], dict[int, Plan]] = defaultdict(dict)
        for number, plan in enumerate(plans):
            tracks[plan.sample_rate, plan.channel][number] = plan
        passes = [each for track in tracks.values() for each in bounded_passes(track, pass_bytes)]
        yield from _despite_damage(_decode_audio(files[0], probe, each) for each in passes)
        return
    files = frames_of(files[0]) if files[0].frame_count else files
    for number, plan in enumerate(plans):
        if plan.kind == "image":
            file = files[plan.frame_indices[0] if plan.frame_indices else 0]  # It may be a still of a list of frames.
            yield Decoded(number, decode_image(file, plan), "pillow", "image")
        else:
            frames = [_decode_frame_file(files[index], plan) for index in plan.frame_indices]
            yield Decoded(number, np.concatenate(frames), "pillow", "frame_files")


def _despite_damage(passes: Iterator[Iterator[Decoded]]) -> Iterator[Decoded]:
    """Run every pass, and then raise the first damage that one of them met."""
    message = None
    for each in passes:
        try:
            yield from each
        except RowError as error:
            if error.reason != Reason.MEDIA_DAMAGED:
                raise
            message = message or error.message
    if message is not None:
        raise RowError(Reason.MEDIA_DAMAGED, message)


def _decode_audio(file: MediaFile, probe: AudioProbe, plans: dict[int, Plan]) -> Iterator[Decoded]:
    for number, samples in decode_audio(file, probe, plans):
        yield Decoded(number, samples, "pyav", "sequential")


def _decode_frame_file(file: MediaFile, plan: Plan) -> np.ndarray:
    try:
        return decode_image(file, plan)
    except RowError as error:
        raise error.within(f"its frame {file.name}") from error


def _decode_video(
    file: MediaFile, probe: VideoProbe, left: dict[int, Plan], backend: str, threads: int
) -> Iterator[Decoded]:
    if probe.backend == "torch":
        pixels = dict(zip(probe.saved_indices, tensor_file.load_frames(file)[0], strict=True))
        saved = ((index, pixels[index]) for index in _wanted(left))
        yield from _gather(saved, render_views, left, "torch", "preprocessed")
    elif probe.backend == "pillow":
        yield from _gather(animation_frames(file, _wanted(left)), render_views, left, "pillow", "sequential")
    elif probe.backend == "pyav":
        require_pyav_for_video()  # The driver has asked, but a node of a cluster may have another PyAV.
        try:
            yield from _decode_around_damage(file, probe, left, threads)
        except RowError as error:
            needs_pyav = any(plan.to_srgb or plan.deinterlace or plan.assume_bt709 for plan in left.values())
            if needs_pyav or not may_try_decord(error, backend):
                raise
    if left:
        yield from _gather(decord_backend.frames(file, _wanted(left)), render_views, left, "decord", "sequential")


def _decode_around_damage(file: MediaFile, probe: VideoProbe, left: dict[int, Plan], threads: int) -> Iterator[Decoded]:
    """Decode in one pass. If that meets damage, go on with the GOPs after it, where the video's table allows that."""
    try:
        yield from _decode_with_pyav(file, probe, left, threads)
        return
    except RowError as error:
        if error.reason != Reason.MEDIA_DAMAGED or probe.table is None or len(left) < 2:
            raise
        message = error.message
    yield from _decode_intact_gops(file, probe.table, left)
    if left:
        raise RowError(Reason.MEDIA_DAMAGED, message)


def _decode_intact_gops(file: MediaFile, table: FrameTable, left: dict[int, Plan]) -> Iterator[Decoded]:
    """Yield the plans that want no frame from a GOP's first fault to that GOP's end. The others stay in `left`."""
    gop_of_frame = np.searchsorted(unpack_integers(table.keyframe_pts), unpack_integers(table.pts), "right")
    hopeful = dict(left)
    while hopeful:
        wanted = _wanted(hopeful)
        unread = set(wanted)
        try:
            with open_container(file, quick=True) as container:
                frames = _ticked_off(sparse_frames(container, video_stream(container), wanted, table), unread)
                for item in _gather(frames, FrameRenderer(), hopeful, "pyav", "sparse"):
                    del left[item.number]
                    yield item
        except (OutOfStep, RowError) as error:
            if isinstance(error, RowError) and error.reason != Reason.MEDIA_DAMAGED:
                raise
            if not unread:
                return
            first_lost = min(unread)
            lost = {index for index in unread if gop_of_frame[index] == gop_of_frame[first_lost]}
            hopeful = {number: plan for number, plan in hopeful.items() if lost.isdisjoint(plan.frame_indices)}


def _ticked_off(frames: Iterator[tuple[int, Any]], unread: set[int]) -> Iterator[tuple[int, Any]]:
    for index, frame in frames:
        unread.remove(index)
        yield index, frame


def _decode_with_pyav(file: MediaFile, probe: VideoProbe, left: dict[int, Plan], threads: int) -> Iterator[Decoded]:
    table = probe.table
    while table is not None:
        try:
            with open_container(file, quick=True) as container:
                frames = sparse_frames(container, video_stream(container, threads=threads), _wanted(left), table)
                yield from _gather(frames, FrameRenderer(), left, "pyav", "sparse")
            return
        except OutOfStep:
            if not table.from_index:
                break
            scanned = probe_video(file, use_index=False)
            table = scanned.table if scanned.frames == probe.frames else None
    if left:
        with open_container(file) as container:
            stream, deinterlace = video_stream(container), any(plan.deinterlace for plan in left.values())
            frames = sequential_frames(container, stream, _wanted(left), table, deinterlace=deinterlace)
            yield from _gather(frames, FrameRenderer(), left, "pyav", "sequential")


def _wanted(plans: dict[int, Plan]) -> list[int]:
    return sorted({index for plan in plans.values() for index in plan.frame_indices})


def _gather(
    frames: Iterator[tuple[int, Any]],
    render: Callable[[Any, Plan], np.ndarray],
    left: dict[int, Plan],
    backend: str,
    method: str,
) -> Iterator[Decoded]:
    """Copy each frame into the plans that want it. A finished plan is yielded and leaves `left`."""
    slots = defaultdict(list)
    for number, plan in left.items():
        for place, index in enumerate(plan.frame_indices):
            slots[index].append((number, place))
    missing = {number: len(plan.frame_indices) for number, plan in left.items()}
    arrays: dict[int, np.ndarray] = {}
    for index, frame in frames:
        rendered: dict[object, np.ndarray] = {}
        for number, place in slots[index]:
            plan = left[number]
            if (look := (plan.views, plan.filter)) not in rendered:
                rendered[look] = render(frame, plan)
            if number not in arrays:
                arrays[number] = np.empty(plan.shape, np.uint8)
            tiles = rendered[look]
            arrays[number][place * len(tiles) : (place + 1) * len(tiles)] = tiles
            missing[number] -= 1
            if not missing[number]:
                del left[number]
                yield Decoded(number, arrays.pop(number), backend, method)
