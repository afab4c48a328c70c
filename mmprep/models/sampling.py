"""These pure functions choose the part of a file that a row asks for, and the frames within it."""

from typing import Any

from msgspec.structs import replace

from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.config.recipe import VideoSettings
from mmprep.errors import RowError
from mmprep.media.types import Plan, VideoProbe, View
from mmprep.media.video.timeline import Timeline, spread_indices
from mmprep.rows.parsed import MediaOptions

PIXEL_KEYS = ("image.min_pixels", "video.min_pixels", "video.max_pixels", "video.total_pixels", "image.max_pixels")


def video_plan(timeline: Timeline, indices: list[int], settings: VideoSettings, *views: View, **more: Any) -> Plan:
    """Return the plan that takes these evenly spaced frames."""
    indices = timeline.frames_to_decode(indices, snap_seconds=settings.snap_seconds)
    return Plan(
        "video",
        timeline.size(square_pixels=settings.square_pixels),
        views,
        frame_indices=tuple(indices),
        timestamps_seconds=tuple(timeline.times(indices)),
        source_fps=timeline.fps,
        source_frames=timeline.frames,
        duration_seconds=timeline.duration_seconds,
        **more,
    )


def timed_from_start(plan: Plan, timeline: Timeline) -> Plan:
    """Count a range's times from its own start, as they are counted when it is cut out and served."""
    return replace(plan, origin_frame=timeline.first, origin_seconds=timeline.times([timeline.first])[0])


def thinned(plan: Plan, count: int) -> Plan:
    """Keep at most `count` of a plan's frames, and at least one, evenly spaced."""
    frames = len(plan.frame_indices)
    places = spread_indices(first=0, last=frames - 1, count=max(1, min(count, frames)))
    return replace(
        plan,
        frame_indices=tuple(plan.frame_indices[place] for place in places),
        timestamps_seconds=tuple(plan.timestamps_seconds[place] for place in places),
    )


def frame_count_warnings(
    *, asked: float, taken: int, timeline: Timeline, settings: VideoSettings
) -> list[SampleWarning]:
    if timeline.frames < min(int(asked), settings.max_frames or int(asked)):
        return [
            SampleWarning(
                WarningCode.FRAMES_CLAMPED, f"{int(asked)} frames were asked for, and the video has {timeline.frames}"
            )
        ]
    if settings.max_frames is not None and int(asked) > settings.max_frames + 1:
        rate = taken / timeline.duration_seconds
        return [
            SampleWarning(
                WarningCode.FRAMES_CAPPED, f"video.max_frames keeps {taken} of {int(asked)} frames, {rate:.2g} a second"
            )
        ]
    return []


def with_frame_defaults(video: VideoSettings, *, fps: float, min_frames: int, max_frames: int) -> VideoSettings:
    """Fill in the frame settings. A default yields to a value that is set."""
    most = video.max_frames or max(max_frames, video.num_frames or 0, video.min_frames or 0)
    return replace(
        video,
        fps=None if video.num_frames else video.fps or fps,
        min_frames=video.min_frames or min(min_frames, most),
        max_frames=most,
    )


def with_frame_count(video: VideoSettings, default: int) -> VideoSettings:
    """Fill in the frame settings of a family that takes a fixed number of frames unless it is given a rate."""
    if video.fps is None and video.num_frames is None:
        video = replace(video, num_frames=min(max(default, video.min_frames or 0), video.max_frames or default))
    return with_frame_defaults(video, fps=1.0, min_frames=1, max_frames=32)


def frame_count(timeline: Timeline, settings: VideoSettings, scale: float) -> tuple[int, list[SampleWarning]]:
    """Return how many single frames to take, and warnings."""
    asked = settings.num_frames or max(round((settings.fps or 0) * timeline.duration_seconds), settings.min_frames or 1)
    count = min(asked, settings.max_frames or asked, timeline.frames)
    return max(1, int(count * scale)), frame_count_warnings(
        asked=asked, taken=count, timeline=timeline, settings=settings
    )


def with_pixel_defaults(settings: Any, *, min_pixels: int, max_pixels: int) -> Any:
    most = settings.max_pixels or max(max_pixels, settings.min_pixels or 0)
    return replace(settings, min_pixels=settings.min_pixels or min(min_pixels, most), max_pixels=most)


_OVERSHOOT_SHARE = 0.1  # of the range
_VIDEO_OVERSHOOT_SECONDS = 1.0  # Annotators give whole seconds.
_AUDIO_OVERSHOOT_SECONDS = 0.5  # More could hold a word or two.
_ROUNDING_SECONDS = 0.05


def video_overshoot(asked_seconds: float, fps: float) -> float:
    """Return the seconds by which a range of this length may pass a video's end."""
    return max(min(asked_seconds * _OVERSHOOT_SHARE, _VIDEO_OVERSHOOT_SECONDS), 1 / fps) + 1e-9


def audio_overshoot(asked_seconds: float) -> float:
    """Return the seconds by which a range of this length may pass the audio's end."""
    return max(min(asked_seconds * _OVERSHOOT_SHARE, _AUDIO_OVERSHOOT_SECONDS), _ROUNDING_SECONDS)


def is_cut_already(probe: VideoProbe, options: MediaOptions) -> bool:
    """Say whether the range only tells where the video was cut from: the video cannot hold it, and is about as long."""
    if not options.may_be_cut or options.end_seconds is None:
        return False
    length, asked = _length(probe), options.end_seconds - (options.start_seconds or 0)
    return options.end_seconds > length and abs(asked - length) <= video_overshoot(asked, probe.fps)


def timeline_of(probe: VideoProbe, options: MediaOptions) -> Timeline:
    """Return the part of the video that a row asks for, or raise `RowError` if the file does not hold it."""
    start, end = options.start_seconds, options.end_seconds
    if probe.is_cut_off and (end is None or end > _length(probe)):
        raise cut_off(_length(probe))
    timeline = Timeline.between(probe, start, end)
    if end is not None and end - (length := _length(probe)) > video_overshoot(end - (start or 0), probe.fps):
        raise ends_early(end, length)
    return timeline


def ends_early(end_seconds: float, length_seconds: float) -> RowError:
    return RowError(
        Reason.ENDS_EARLY,
        f"the part asked for ends at {end_seconds:g} s, and the file lasts {length_seconds:.2f} s. "
        "Name the whole file, or fix the row's times.",
    )


def cut_off(length_seconds: float) -> RowError:
    return RowError(
        Reason.ENDS_EARLY,
        f"the file is cut off after {length_seconds:.2f} s. Replace it, or give the row a range that ends before that.",
    )


def _length(probe: VideoProbe) -> float:
    return Timeline.between(probe, None, None).duration_seconds
