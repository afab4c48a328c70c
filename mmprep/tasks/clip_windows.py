"""A row's windows decide which clips are taken from its video."""

import math
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from mmprep.codes import LeftOut, Reason, SampleWarning, WarningCode
from mmprep.common.hashing import unit_interval
from mmprep.config.recipe import ClipSettings
from mmprep.errors import RowError
from mmprep.io import limits
from mmprep.media.types import ImageProbe, Plan, VideoProbe, View
from mmprep.media.video.timeline import Timeline
from mmprep.models import sampling
from mmprep.models.planning import PlanSettings, Probed, frame_list_probe
from mmprep.rows.parsed import Clip, MediaOptions, Window
from mmprep.tasks.clip_frames import Footage, Take
from mmprep.tasks.clip_sizes import clip_view
from mmprep.text.encoded import Details

_SAME_RATE_SHARE = 0.005  # 29.97 is written as 30.
_SAME_COUNT_FRAMES, _SAME_COUNT_SHARE = 2, 0.01  # A header's count, or length × rate, is that far from a decoder's.


class ClipDetails(Details):
    provenance = (*Details.provenance, "window")

    caption: str
    window: int
    source_fps: float
    achieved_fps: float


@dataclass(frozen=True)
class PlannedClip:
    plans: list[Plan]  # the clip, and perhaps its context frame
    details: ClipDetails
    warnings: list[SampleWarning]


Result = PlannedClip | RowError | LeftOut


def plan_still(clip: Clip, image: Probed, settings: ClipSettings) -> PlannedClip:
    """An image is a clip of one frame."""
    if 1 not in (counts := settings.frame_counts or [1]):
        cause = "it is a still, and clips.num_frames does not list 1."
        raise RowError(Reason.WINDOW_TOO_SHORT, cause, {"clips.num_frames": [1, *counts]})
    assert isinstance(image.probe, ImageProbe)
    size, caption = image.probe.size, _caption_of(clip.windows[0], settings)
    plans = [Plan("image", size, (clip_view(size, settings),))]
    if settings.context_frame:
        plans.append(plans[0] if settings.context_size == "clip" else Plan("image", size, (View((size,)),)))
    return PlannedClip(plans, ClipDetails(caption, 0, 0.0, 0.0), list(image.probe.warnings))


def plan_clips(clip: Clip, video: Probed, plan_settings: PlanSettings) -> dict[int, Result]:
    """Return what becomes of each window, by part. That is its number, but a clip that is taken alone is part 0.

    Where a window may give several clips, the parts count those.
    """
    count, settings = len(clip.windows), plan_settings.clips
    seed = plan_settings.seed, video.content_ids[0], clip
    try:
        probe = _as_shown(video, clip)
        _check_rate(probe, settings)
        warnings = _check_statements(clip, probe, video.ref.options)
        clip, footage = _with_time_range(clip, probe, video.ref.options), Footage(probe, settings)
    except RowError as error:
        raise error.within(video.name) from error
    if clip.chosen is not None and clip.chosen >= count:
        raise RowError(
            Reason.BAD_FIELD, f'"chunk_index" is {clip.chosen}, and the row has {count} window(s). Count from 0.'
        )
    drops_last = clip.chosen is None and count > 1 and not settings.keep_last_window
    numbers = range(count - drops_last) if clip.chosen is None else [clip.chosen]
    results: list[Result] = []
    for number in numbers:
        for result in _plan_window(clip, number, footage, settings, seed):
            if isinstance(result, PlannedClip):
                result.warnings.extend(warnings)
            results.append(
                result.within(f"window {number} of {video.name}") if isinstance(result, RowError) else result
            )
    if drops_last:
        results.append(LeftOut.BEYOND_WINDOWS)
    if settings.windows == "all":
        return dict(enumerate(results, numbers[0]))
    return dict(enumerate(_one_of(results, seed, drops_last=drops_last)))


def _one_of(results: list[Result], seed: Any, *, drops_last: bool) -> list[Result]:
    """Return a seeded choice among the clips, or else the first reject; and then all the others, as left out."""
    good = [place for place, result in enumerate(results) if isinstance(result, PlannedClip)]
    rejects = (place for place, result in enumerate(results) if isinstance(result, RowError))
    others = list(results)
    taken = others.pop(good[int(unit_interval(seed, "window") * len(good))] if good else next(rejects, 0))
    if isinstance(taken, RowError) and drops_last:
        note = " The last window is left out unless clips.keep_last_window is set."
        taken = RowError(taken.reason, taken.cause + note, taken.settings)
    return [taken, *(other if isinstance(other, LeftOut) else LeftOut.BEYOND_WINDOWS for other in others)]


def _as_shown(video: Probed, clip: Clip) -> VideoProbe:
    """Return the video's probe, with the size at which a player shows it."""
    probe = video.probe
    if isinstance(probe, ImageProbe):
        if not (fps := video.ref.options.sample_fps or clip.stated_fps):
            raise RowError(Reason.BAD_FIELD, 'its frames have no rate to cut clips by. Give it as "sample_fps".')
        return frame_list_probe(video.ref, probe, fps)
    assert isinstance(probe, VideoProbe)
    return replace(probe, size=Timeline.between(probe, None, None).size(square_pixels=True))


def _check_rate(probe: VideoProbe, settings: ClipSettings) -> None:
    if probe.fps < (settings.min_fps or 0):
        key, limit, admitting = "min_fps", settings.min_fps, math.floor(probe.fps * 1000) / 1000
    elif probe.fps > (settings.max_fps or math.inf):
        key, limit, admitting = "max_fps", settings.max_fps, math.ceil(probe.fps)
    else:
        return
    cause = f"it has {probe.fps:.5g} frames a second, and clips.{key} is {limit:g}."
    raise RowError(Reason.FPS_OUT_OF_RANGE, cause, {f"clips.{key}": admitting})


def _with_time_range(clip: Clip, probe: VideoProbe, options: MediaOptions) -> Clip:
    """Turn a row's range in seconds into its one window. As a window's end, the range's is exclusive."""
    if (not options.start_seconds and options.end_seconds is None) or sampling.is_cut_already(probe, options):
        return clip
    part = sampling.timeline_of(probe, options)
    starts_at_end = options.end_seconds is not None and part.times([part.last])[0] >= options.end_seconds - 1e-6
    return replace(clip, windows=[Window(part.first, part.last + 1 - starts_at_end, clip.windows[0].caption)])


def _check_statements(clip: Clip, probe: VideoProbe, options: MediaOptions) -> list[SampleWarning]:
    """Compare the rate and the frame count that a row states with its file's. Raise if its windows rest on them."""
    slack = max(_SAME_COUNT_FRAMES, _SAME_COUNT_SHARE * probe.frames)
    # A row with one window may well count only the frames of that.
    counts = [probe.frames]
    if len(clip.windows) == 1:
        counts.append((clip.windows[0].end or probe.frames) - clip.windows[0].start)
    if options.end_seconds is not None:
        counts.append(round((options.end_seconds - (options.start_seconds or 0)) * probe.fps))
    if clip.stated_frames is not None and all(abs(clip.stated_frames - count) > slack for count in counts):
        message, numbers_hold = f"it says {clip.stated_frames:,} frames, and the file has {probe.frames:,}", False
    elif clip.stated_fps and abs(clip.stated_fps - probe.fps) > _SAME_RATE_SHARE * probe.fps:
        message = f"it says {clip.stated_fps:g} frames a second, and the file has {probe.fps:.5g}"
        numbers_hold = clip.stated_frames is not None and abs(clip.stated_frames - probe.frames) <= slack
    else:
        return []
    takes_whole = all(
        each.start == 0 and abs((each.end or probe.frames) - probe.frames) <= slack for each in clip.windows
    )
    if not (numbers_hold or takes_whole):
        cause = f"the row's frame numbers are of another file: {message}"
        raise RowError(Reason.ROW_DISAGREES, f"{cause}. Name the file that they were counted in, or count them again.")
    return [SampleWarning(WarningCode.ROW_DISAGREES, message)]


def _check_end(window: Window, probe: VideoProbe) -> None:
    if probe.is_cut_off and (window.end is None or window.end > probe.frames):
        raise sampling.cut_off(probe.frames / probe.fps)
    if window.end is None:
        return
    overshoot_seconds = sampling.video_overshoot((window.end - window.start) / probe.fps, probe.fps)
    if window.end - probe.frames > max(overshoot_seconds * probe.fps, _SAME_COUNT_FRAMES):
        cause = f"it ends at frame {window.end:,}, and the file has {probe.frames:,}"
        raise RowError(Reason.ROW_DISAGREES, f"{cause}. Name the whole file, or fix the window.")


def _frames_of(clip: Clip, number: int, probe: VideoProbe) -> range:
    window = clip.windows[number]
    return range(window.start, probe.frames if window.end is None else min(window.end, probe.frames))


def _caption_of(window: Window, settings: ClipSettings) -> str:
    if not (window.caption or "").strip():
        raise RowError(Reason.NO_CAPTION, f'it has no "{settings.caption_key}". Add it, or set clips.caption_key.')
    return str(window.caption)


def _plan_window(clip: Clip, number: int, footage: Footage, settings: ClipSettings, seed: Any) -> list[Result]:
    """Return what becomes of each of a window's clips, and of each stretch that gives none."""
    window, probe = clip.windows[number], footage.probe
    listed = _frames_of(clip, number, probe)
    results: list[Result] = []
    try:
        caption = _caption_of(window, settings)
        _check_end(window, probe)
        if not listed[settings.skip_first_frames :]:
            fix = "Fix its numbers, or lower clips.skip_first_frames"
            raise RowError(Reason.WINDOW_TOO_SHORT, f"it has no frame. {fix}.")
        context = _context_index(clip, number, probe, settings, seed) if settings.context_frame else None
        for stretch in footage.stretches(listed):
            takes = _takes_of(stretch, footage, settings)
            for take in takes:
                details = ClipDetails(caption, number, probe.fps, take.fps)
                results.append(footage.fault_of(take) or _planned(take, details, context, settings))
            if not takes:
                results.append(LeftOut.TOO_SHORT)
    except RowError as error:
        results.append(error)
    for result in results if len(results) > 1 else ():
        if isinstance(result, PlannedClip):
            message = f"it is one of {len(results)} parts of what its caption describes"
            result.warnings.append(SampleWarning(WarningCode.CAPTION_SHARED, message))
    return results


def _takes_of(stretch: range, footage: Footage, settings: ClipSettings) -> list[Take]:
    """Return no clips for a stretch that is too short. Unless the recipe screens its clips, that is a reject."""
    frames, seconds = (
        stretch[settings.skip_first_frames :],
        Timeline(footage.probe, stretch[0], stretch[-1]).duration_seconds,
    )
    takes, is_brief = footage.takes(frames) if frames else [], seconds < (settings.min_seconds or 0) - 1e-9
    if settings.screens_clips:
        return [] if is_brief else takes
    if not takes:
        cause = f"it has {len(frames)} frames, and {min(settings.frame_counts)} are needed."
        raise RowError(Reason.WINDOW_TOO_SHORT, cause, {"clips.num_frames": len(frames)})
    if is_brief:
        admitting = math.floor(seconds * 1000) / 1000
        raise RowError(Reason.WINDOW_TOO_SHORT, f"it lasts {seconds:.2f} s.", {"clips.min_seconds": admitting})
    return takes


def _planned(take: Take, details: ClipDetails, context_index: int | None, settings: ClipSettings) -> PlannedClip:
    span, probe = take.span, take.span.probe
    plan = Plan(
        "video",
        probe.size,
        (clip_view(probe.size, settings),),
        frame_indices=tuple(take.indices),
        timestamps_seconds=tuple(span.times(take.indices)),
        source_fps=span.fps,
        source_frames=span.frames,
        duration_seconds=span.duration_seconds,
    )
    plans = [plan]
    if context_index is not None:
        views = plan.views if settings.context_size == "clip" else (View((probe.size,)),)
        plans.append(Plan("image", probe.size, views, frame_indices=(context_index,), source_frames=1))
    plans = [replace(each, deinterlace=probe.is_interlaced, assume_bt709=probe.is_untagged_hd) for each in plans]
    limits.check_sample_bytes(sum(each.nbytes for each in plans))
    return PlannedClip(plans, details, [*probe.warnings, *take.warnings])


def _context_index(clip: Clip, number: int, probe: VideoProbe, settings: ClipSettings, seed: Any) -> int:
    skip, whole = settings.skip_first_frames, range(probe.frames)
    others = [_frames_of(clip, other, probe)[skip:] for other in range(len(clip.windows)) if other != number]
    others = [frames for frames in others if frames] or [whole[skip:] or whole]
    frames = others[int(unit_interval(seed, "context window", number) * len(others))]
    return frames[int(unit_interval(seed, "context frame", number) * len(frames))]
