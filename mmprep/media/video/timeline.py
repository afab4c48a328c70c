"""Which frames to take from a video: pure functions of its probe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.limits import check_sample_frames
from mmprep.media.types import Size, VideoProbe, unpack_integers


def spread_indices(*, first: int, last: int, count: int) -> list[int]:
    """Return `count` frame numbers from `first` to `last`, both included, evenly spaced.

    The reference pipeline rounds `torch.linspace`, which works in float32 and from both ends. In long videos
    exact arithmetic picks a neighbouring frame now and then, so this works the same way.
    """
    check_sample_frames(count)
    if count == 1:
        return [first]
    step = float(np.float32(last - first) / np.float32(count - 1))
    steps = np.arange(count)
    points = np.where(steps < count // 2, first + step * steps, last - step * (count - 1 - steps))
    return np.rint(points.astype(np.float32)).astype(np.int64).tolist()


@lru_cache(1)
def _seconds(microseconds: bytes) -> np.ndarray:
    """A long video may have thousands of clips, each with a timeline of its own."""
    return unpack_integers(microseconds) / 1e6


@dataclass(frozen=True)
class Timeline:
    """The frames `first` to `last` of a video, both included."""

    probe: VideoProbe
    first: int
    last: int

    @classmethod
    def between(cls, probe: VideoProbe, start_seconds: float | None, end_seconds: float | None) -> "Timeline":
        whole = cls(probe, 0, probe.frames - 1)
        if start_seconds is None and end_seconds is None:
            return whole
        length = whole.duration_seconds
        start = max(0.0, min(start_seconds or 0.0, length))
        end = length if end_seconds is None else max(0.0, min(end_seconds, length))
        if whole._real_times is None:
            first, last = math.ceil(start * probe.fps), min(math.floor(end * probe.fps), probe.frames - 1)
        else:
            first, last = (int(np.searchsorted(whole._real_times, time, "right")) - 1 for time in (start, end))
        if first > last or start >= end:
            raise RowError(
                Reason.EMPTY_WINDOW,
                f"no frame lies between video_start ({start_seconds}) and video_end ({end_seconds}); "
                f"the video lasts {length:.2f} s. Give both in seconds, within the video.",
            )
        return cls(probe, first, last)

    @property
    def _real_times(self) -> np.ndarray | None:
        return None if self.probe.microseconds is None else _seconds(self.probe.microseconds)

    @property
    def frames(self) -> int:
        return self.last - self.first + 1

    @property
    def duration_seconds(self) -> float:
        if self._real_times is None:
            return self.frames / self.probe.fps
        return float(self._real_times[self.last] - self._real_times[self.first]) + 1 / self.probe.fps

    @property
    def fps(self) -> float:
        return self.probe.fps if self._real_times is None else self.frames / self.duration_seconds

    def size(self, *, square_pixels: bool) -> Size:
        height, width = self.probe.size
        return (height, max(1, round(width * self.probe.pixel_aspect))) if square_pixels else (height, width)

    def times(self, indices: Sequence[int]) -> list[float]:
        """Return the frames' times in seconds from the video's first frame."""
        if self._real_times is None:
            return [index / self.probe.fps for index in indices]
        return self._real_times[list(indices)].tolist()

    def frames_to_decode(self, indices: Sequence[int], *, snap_seconds: float) -> list[int]:
        """Turn evenly spaced frame numbers into the frames to decode: evenly spaced in time, then snapped."""
        chosen = list(indices)
        if self._real_times is not None and self.frames > 1:
            start, end = self._real_times[[self.first, self.last]]
            even = np.linspace(chosen[0], chosen[-1], len(chosen))
            moments = start + (even - self.first) / (self.frames - 1) * (end - start)
            chosen = (np.searchsorted(self._real_times, moments + 1e-9, "right") - 1).tolist()
        return self._snap(chosen, snap_seconds) if snap_seconds else chosen

    def _snap(self, indices: list[int], seconds: float) -> list[int]:
        """Move each frame to its nearest keyframe in reach, unless that would meet or pass a neighbour."""
        if self.probe.table is None:
            return indices
        pts = unpack_integers(self.probe.table.pts)
        keyframes = np.flatnonzero(np.isin(pts, unpack_integers(self.probe.table.keyframe_pts)))
        keyframes = keyframes[(keyframes >= self.first) & (keyframes <= self.last)]
        keyframe_times = np.array(self.times(keyframes.tolist()))
        snapped = list(indices)
        for place, time in enumerate(self.times(indices)):
            low = np.searchsorted(keyframes, snapped[place - 1], "right") if place else 0
            high = np.searchsorted(keyframes, snapped[place + 1]) if place + 1 < len(snapped) else len(keyframes)
            distances = np.abs(keyframe_times[low:high] - time)
            if len(distances) and distances.min() <= seconds:
                snapped[place] = int(keyframes[low + distances.argmin()])
        return snapped
