"""A row's time range is compared with its file. An annotation may pass the file's end a little, and no further."""

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.media.types import VideoProbe
from mmprep.media.video.timeline import Timeline
from mmprep.rows.parsed import MediaOptions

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
