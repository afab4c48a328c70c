"""A row's windows decide which clips are taken from its video, and the recipe's resolution decides their size."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from mmprep.codes import LeftOut, Reason, SampleWarning, WarningCode
from mmprep.common.hashing import unit_interval
from mmprep.config.recipe import ClipSettings
from mmprep.errors import RowError, UsageError
from mmprep.io import limits
from mmprep.media.types import ImageProbe, Plan, Size, VideoProbe, View
from mmprep.media.video.timeline import Timeline
from mmprep.models import sampling
from mmprep.models.planning import PlanSettings, Probed, frame_list_probe
from mmprep.rows.parsed import Clip, MediaOptions, Window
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


def window_indices(frames: range, settings: ClipSettings) -> range:
    """Return the frames to take from a window: `num_frames` at a whole stride, centred."""
    if settings.num_frames is None or settings.every_frame:
        return frames
    stride = min(len(frames) // settings.num_frames, settings.max_stride or len(frames))
    first = frames.start + (len(frames) - settings.num_frames * stride) // 2
    return range(first, first + settings.num_frames * stride, stride)


def plan_clips(clip: Clip, video: Probed, plan_settings: PlanSettings) -> dict[int, PlannedClip | RowError | LeftOut]:
    """Return what becomes of each window, by part. That is its number, but a window that is taken alone is part 0."""
    count, settings = len(clip.windows), plan_settings.clips
    seed = plan_settings.seed, video.content_ids[0], clip
    try:
        probe = _as_shown(video, clip)
        _check_rate(probe, settings)
        warnings = _check_statements(clip, probe, video.ref.options)
        clip = _with_time_range(clip, probe, video.ref.options)
    except RowError as error:
        raise error.within(video.name) from error
    if clip.chosen is not None and clip.chosen >= count:
        raise RowError(
            Reason.BAD_FIELD, f'"chunk_index" is {clip.chosen}, and the row has {count} window(s). Count from 0.'
        )
    drops_last = clip.chosen is None and count > 1 and not settings.keep_last_window
    numbers = range(count - drops_last) if clip.chosen is None else [clip.chosen]

    results: dict[int, PlannedClip | RowError | LeftOut] = {}
    for number in numbers:
        try:
            planned = results[number] = _plan_window(clip, number, probe, settings, seed)
            planned.warnings.extend(warnings)
        except RowError as error:
            results[number] = error.within(f"window {number} of {video.name}")
    if drops_last:
        results[count - 1] = LeftOut.BEYOND_WINDOWS
    if settings.windows == "all":
        return results
    good = [result for result in results.values() if isinstance(result, PlannedClip)]
    taken = good[int(unit_interval(seed, "window") * len(good))] if good else results[numbers[0]]
    if isinstance(taken, RowError) and drops_last:
        note = " The last window is left out unless clips.keep_last_window is set."
        taken = RowError(taken.reason, taken.cause + note, taken.settings)
    return {0: taken} | dict.fromkeys(range(1, len(results)), LeftOut.BEYOND_WINDOWS)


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


def _plan_window(clip: Clip, number: int, probe: VideoProbe, settings: ClipSettings, seed: Any) -> PlannedClip:
    window, listed = clip.windows[number], _frames_of(clip, number, probe)
    if not (window.caption or "").strip():
        raise RowError(Reason.NO_CAPTION, f'it has no "{settings.caption_key}". Add it, or set clips.caption_key.')
    _check_end(window, probe)
    frames = listed[settings.skip_first_frames :]
    needed = 1 if settings.every_frame else settings.num_frames or 1
    if not frames:
        raise RowError(Reason.WINDOW_TOO_SHORT, "it has no frame. Fix its numbers, or lower clips.skip_first_frames.")
    if len(frames) < needed:
        cause = f"it has {len(frames)} frames, and {needed} are needed."
        raise RowError(Reason.WINDOW_TOO_SHORT, cause, {"clips.num_frames": len(frames)})
    if (seconds := Timeline(probe, listed[0], listed[-1]).duration_seconds) < (settings.min_seconds or 0) - 1e-9:
        admitting = math.floor(seconds * 1000) / 1000
        raise RowError(Reason.WINDOW_TOO_SHORT, f"it lasts {seconds:.2f} s.", {"clips.min_seconds": admitting})
    indices = window_indices(frames, settings)
    limits.check_sample_frames(len(indices))
    span = Timeline(probe, indices.start, indices.start + len(indices) * indices.step - 1)
    chosen = span.frames_to_decode(indices, snap_seconds=0)  # At a variable rate, these are even in time.
    plan = Plan(
        "video",
        probe.size,
        (clip_view(probe.size, settings),),
        frame_indices=tuple(chosen),
        timestamps_seconds=tuple(span.times(chosen)),
        source_fps=span.fps,
        source_frames=span.frames,
        duration_seconds=span.duration_seconds,
    )
    plans = [plan]
    if settings.context_frame:
        views = plan.views if settings.context_size == "clip" else (View((probe.size,)),)
        index = _context_index(clip, number, probe, settings, seed)
        plans.append(Plan("image", probe.size, views, frame_indices=(index,), source_frames=1))
    plans = [replace(each, deinterlace=probe.is_interlaced, assume_bt709=probe.is_untagged_hd) for each in plans]
    limits.check_sample_bytes(sum(each.nbytes for each in plans))
    details = ClipDetails(str(window.caption), number, probe.fps, plan.achieved_fps)
    warnings = list(probe.warnings)
    if len(frames) - span.frames >= len(indices):  # A longer stride would have covered more.
        message = f"clips.max_stride keeps the middle {span.frames:,} of the window's {len(frames):,} frames"
        warnings.append(SampleWarning(WarningCode.FRAMES_CAPPED, message))
    return PlannedClip(plans, details, warnings)


def _context_index(clip: Clip, number: int, probe: VideoProbe, settings: ClipSettings, seed: Any) -> int:
    skip, whole = settings.skip_first_frames, range(probe.frames)
    others = [_frames_of(clip, other, probe)[skip:] for other in range(len(clip.windows)) if other != number]
    others = [frames for frames in others if frames] or [whole[skip:] or whole]
    frames = others[int(unit_interval(seed, "context window", number) * len(others))]
    return frames[int(unit_interval(seed, "context frame", number) * len(frames))]


# NVIDIA Cosmos's sizes, as width and height for 16:9, 4:3 and 1:1.
_COSMOS = {
    "256": ((320, 192), (320, 256), (256, 256)),
    "480": ((768, 432), (640, 480), (480, 480)),
    "480p": ((832, 480), (640, 480), (640, 640)),
    "512": ((640, 384), (640, 512), (512, 512)),
    "720": ((1280, 704), (960, 704), (960, 960)),
    "720p": ((1280, 720), (960, 720), (960, 960)),
    "1024": ((1280, 768), (1280, 1024), (1024, 1024)),
    "1080": ((1920, 1056), (1440, 1056), (1024, 1024)),
}


def _ratio(text: str) -> Fraction:
    width, height = map(Fraction, text.split(":"))
    return 1 / (height / width)  # so that a zero on either side raises


def sizes_by_ratio(settings: ClipSettings) -> dict[Fraction, Size]:
    """Return the resolution's sizes by width / height. A ratio that is not listed upright is the transpose."""
    name = str(settings.resolution)
    if name in settings.table:
        try:
            row = {_ratio(key): size for key, size in settings.table[name].items()}
        except (ValueError, ZeroDivisionError):
            raise UsageError(f'clips.table.{name}: write each ratio and size as in "16:9" = [832, 480].') from None
    elif name in _COSMOS:
        row = dict(zip((Fraction(16, 9), Fraction(4, 3), Fraction(1)), _COSMOS[name], strict=True))
    else:
        raise UsageError(f"clips.resolution is {name!r}. Choose one of: {', '.join([*settings.table, *_COSMOS])}.")
    sizes = {ratio: (height, width) for ratio, (width, height) in row.items()}
    return sizes | {1 / ratio: size for ratio, size in reversed(row.items()) if 1 / ratio not in sizes}


def clip_view(size: Size, settings: ClipSettings) -> View:
    if settings.resolution is None:
        return View((size,))
    sizes, (height, width) = sizes_by_ratio(settings), size
    target = sizes[min(sizes, key=lambda ratio: abs(ratio - Fraction(width, height)))]  # The first wins a tie.
    scale = (max if settings.fit == "crop" else min)(Fraction(target[0], height), Fraction(target[1], width))
    height, width = (max(1, math.floor(side * scale + Fraction(1, 2))) for side in size)
    return View(((height, width),), None if settings.fit == "inside" or (height, width) == target else target)
