"""A row's windows decide which clips are taken from its video."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.errors import RowError
from mmprep.families.planning import PlanSettings, Probed
from mmprep.hashing import unit_interval
from mmprep.manifest.parsed import Clip
from mmprep.media import limits
from mmprep.media.timeline import Timeline
from mmprep.media.types import Plan, VideoProbe, View
from mmprep.recipe.schema import ClipSettings
from mmprep.tasks.clip_sizes import clip_view
from mmprep.text.encoded import Details


class ClipDetails(Details):
    remarks = (*Details.remarks, "window")

    caption: str
    window: int
    source_fps: float
    achieved_fps: float


@dataclass(frozen=True)
class PlannedClip:
    plans: list[Plan]  # the clip, and perhaps its context frame
    details: ClipDetails
    warnings: list[SampleWarning]


def window_indices(frames: range, settings: ClipSettings) -> range:
    """Return the frames to take from a window: `num_frames` at a whole stride, centred."""
    if settings.num_frames is None or settings.every_frame:
        return frames
    stride = min(len(frames) // settings.num_frames, settings.max_stride or len(frames))
    first = frames.start + (len(frames) - settings.num_frames * stride) // 2
    return range(first, first + settings.num_frames * stride, stride)


def plan_clips(clip: Clip, video: Probed, plan_settings: PlanSettings) -> dict[int, PlannedClip | RowError]:
    """Return the row's clips by part: the window's number where all are taken, else 0."""
    probe, count, settings = video.probe, len(clip.windows), plan_settings.clips
    seed = plan_settings.seed, video.content_ids[0], clip
    if not isinstance(probe, VideoProbe):
        cause = f"{video.name} is a folder of frames, which has no frame rate to cut clips by"
        raise RowError(Reason.NOT_A_FILE, f"{cause}. Encode it as a video file.")
    probe = replace(
        probe, size=Timeline.between(probe, None, None).size(square_pixels=plan_settings.video.square_pixels)
    )
    for key, beyond in (
        ("min_fps", probe.fps < (settings.min_fps or 0)),
        ("max_fps", probe.fps > (settings.max_fps or 1e9)),
    ):
        if beyond:
            cause = f"{video.name} has {probe.fps:.5g} frames a second, and clips.{key} is {getattr(settings, key):g}"
            raise RowError(Reason.FPS_OUT_OF_RANGE, f"{cause}. Change that to keep it.")
    if clip.chosen is not None and clip.chosen >= count:
        raise RowError(
            Reason.BAD_FIELD, f'"chunk_index" is {clip.chosen}, and the row has {count} window(s). Count from 0.'
        )
    numbers = range(count - (count > 1 and not settings.keep_last_window)) if clip.chosen is None else [clip.chosen]

    results: dict[int, PlannedClip | RowError] = {}
    for number in numbers:
        try:
            results[number] = _plan_window(clip, number, probe, settings, seed)
        except RowError as error:
            results[number] = error.within(f"window {number} of {video.name}")
    if settings.windows == "all":
        return results
    good = [result for result in results.values() if not isinstance(result, RowError)]
    if good:
        return {0: good[int(unit_interval(seed, "window") * len(good))]}
    first = results[numbers[0]]
    assert isinstance(first, RowError)
    left_out = clip.chosen is None and len(numbers) < count
    note = " The last window is left out unless clips.keep_last_window is set." if left_out else ""
    return {0: RowError(first.reason, first.cause + note, first.settings)}


def _frames_of(clip: Clip, number: int, probe: VideoProbe) -> range:
    window = clip.windows[number]
    return range(window.start, probe.frames if window.end is None else min(window.end, probe.frames))


def _plan_window(clip: Clip, number: int, probe: VideoProbe, settings: ClipSettings, seed: Any) -> PlannedClip:
    window, listed = clip.windows[number], _frames_of(clip, number, probe)
    if not (window.caption or "").strip():
        raise RowError(Reason.NO_CAPTION, f'it has no "{settings.caption_key}". Add it, or set clips.caption_key.')
    frames = listed[settings.skip_first_frames :]
    needed = 1 if settings.every_frame else settings.num_frames or 1
    if len(frames) < needed:
        raise RowError(
            Reason.WINDOW_TOO_SHORT, f"it has {len(frames)} frames, and {needed} are needed. Lower clips.num_frames."
        )
    if (seconds := Timeline(probe, listed[0], listed[-1]).duration_seconds) < (settings.min_seconds or 0) - 1e-9:
        raise RowError(Reason.WINDOW_TOO_SHORT, f"it lasts {seconds:.2f} s. Lower clips.min_seconds to keep it.")
    indices = window_indices(frames, settings)
    limits.check_sample_frames(len(indices))
    span = Timeline(probe, indices.start, indices.start + len(indices) * indices.step - 1)
    plan = Plan(
        "video",
        probe.size,
        (clip_view(probe.size, settings),),
        frame_indices=tuple(indices),
        timestamps_seconds=tuple(span.times(indices)),
        source_fps=span.fps,
        source_frames=span.frames,
        duration_seconds=span.duration_seconds,
    )
    plans = [plan]
    if settings.context_frame:
        views = plan.views if settings.context_size == "clip" else (View((probe.size,)),)
        index = _context_index(clip, number, probe, settings, seed)
        plans.append(Plan("image", probe.size, views, frame_indices=(index,), source_frames=1))
    limits.check_sample_bytes(sum(each.nbytes for each in plans))
    details = ClipDetails(str(window.caption), number, probe.fps, plan.achieved_fps)
    return PlannedClip(plans, details, [*probe.warnings, *_disagreements(clip, number, probe)])


def _context_index(clip: Clip, number: int, probe: VideoProbe, settings: ClipSettings, seed: Any) -> int:
    skip, whole = settings.skip_first_frames, range(probe.frames)
    others = [_frames_of(clip, other, probe)[skip:] for other in range(len(clip.windows)) if other != number]
    others = [frames for frames in others if frames] or [whole[skip:] or whole]
    frames = others[int(unit_interval(seed, "context window", number) * len(others))]
    return frames[int(unit_interval(seed, "context frame", number) * len(frames))]


def _disagreements(clip: Clip, number: int, probe: VideoProbe) -> list[SampleWarning]:
    found = []
    if clip.stated_fps and abs(clip.stated_fps - probe.fps) > 0.005 * probe.fps:
        found.append(
            SampleWarning(
                WarningCode.ROW_DISAGREES,
                f"it says {clip.stated_fps:g} frames a second, and the file has {probe.fps:.5g}",
            )
        )
    if clip.stated_frames not in (None, probe.frames):
        found.append(
            SampleWarning(
                WarningCode.ROW_DISAGREES, f"it says {clip.stated_frames:,} frames, and the file has {probe.frames:,}"
            )
        )
    if (end := clip.windows[number].end or 0) > probe.frames:
        found.append(
            SampleWarning(
                WarningCode.ROW_DISAGREES, f"the window ends at frame {end:,}, and the file has {probe.frames:,}"
            )
        )
    return found
