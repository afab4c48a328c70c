"""Families share these steps of choosing frames and sizes."""

from typing import Any

from msgspec.structs import replace

from mmprep.codes import SampleWarning, WarningCode
from mmprep.config.recipe import VideoSettings
from mmprep.media.types import Plan, View
from mmprep.media.video.timeline import Timeline, spread_indices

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
