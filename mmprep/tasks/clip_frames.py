"""A window's frames are divided at cuts, and each stretch gives the frames of some clips. These are pure functions."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from mmprep.codes import LeftOut, Reason, SampleWarning, WarningCode
from mmprep.config.recipe import ClipSettings
from mmprep.errors import RowError
from mmprep.io import limits
from mmprep.media.types import VideoProbe, unpack_integers
from mmprep.media.video.timeline import Timeline

_MOST_DRIFT_SECONDS = 0.5  # Timestamps that lie further from the probe's times have jumped, and the probe's hold.


@dataclass(frozen=True)
class Take:
    """One clip has these frames."""

    indices: list[int]
    span: Timeline  # the part of the video that it stands for
    fps: float
    warnings: tuple[SampleWarning, ...] = ()


class Footage:
    """This is one video, with what a scan has found in it, if it was scanned."""

    def __init__(self, probe: VideoProbe, settings: ClipSettings) -> None:
        self.probe, self._settings, scan = probe, settings, probe.scan
        if settings.scenes and scan is None:
            cause = "cuts are found only in files that PyAV or Pillow decodes, and not in lists of frames"
            raise RowError(Reason.BAD_MEDIA_ENTRY, f"{cause}.", {"clips.scenes": False})
        self._scanned = probe.frames if scan is None else scan.frames
        self._cuts, self._black, self._changes = (
            np.empty(0, np.int64) if scan is None else unpack_integers(getattr(scan, name))
            for name in ("cuts", "black", "changes")
        )

    def stretches(self, frames: range) -> list[range]:
        """Return the window whole, or with `clips.scenes` its scenes. Any damage begins a last one."""
        if not self._settings.scenes:
            return [frames]
        cuts = [cut for cut in (*self._cuts.tolist(), self._scanned) if frames.start < cut < frames.stop]
        return [range(start, stop) for start, stop in pairwise([frames.start, *cuts, frames.stop])]

    def takes(self, stretch: range) -> list[Take]:
        """Return the clips of a stretch: none if it is too short."""
        if self._settings.scenes and stretch.stop > self._scanned:
            cause = f"it is damaged at frame {self._scanned:,}, so its later cuts are unknown"
            raise RowError(Reason.MEDIA_DAMAGED, f"{cause}. Replace it, or encode it again.")
        if self._settings.fps is None:
            count = self._longest_within(len(stretch))
            return [self._at_a_stride(stretch, count)] if count else []
        return self._at_a_rate(stretch, self._settings.fps)

    def fault_of(self, take: Take) -> LeftOut | None:
        """Say whether a clip shows nothing to learn from."""
        first, last = take.indices[0], take.indices[-1]
        if self.probe.scan is None or last >= self._scanned:
            return None
        if 2 * _count_within(self._black, first, last) > last - first + 1:
            return LeftOut.BLACK
        is_frozen = len(take.indices) > 1 and not _count_within(self._changes, first + 1, last)
        return LeftOut.FROZEN if is_frozen and not self._settings.keep_frozen else None

    def _longest_within(self, available: int) -> int:
        counts = self._settings.frame_counts or [available]
        return max((count for count in counts if count <= available), default=0)

    def _at_a_stride(self, stretch: range, count: int) -> Take:
        """Take `count` frames at a whole stride, centred."""
        limits.check_sample_frames(count)
        stride = min(len(stretch) // count, self._settings.max_stride or len(stretch))
        first = stretch.start + (len(stretch) - count * stride) // 2
        span = Timeline(self.probe, first, first + count * stride - 1)
        # At a variable rate, these are even in time.
        indices = span.frames_to_decode(range(first, span.last + 1, stride), snap_seconds=0)
        warnings = []
        if len(stretch) - span.frames >= count:  # A longer stride would have covered more.
            message = f"clips.max_stride keeps the middle {span.frames:,} of the window's {len(stretch):,} frames"
            warnings.append(SampleWarning(WarningCode.FRAMES_CAPPED, message))
        return Take(indices, span, count / span.frames * span.fps, tuple(warnings))

    def _at_a_rate(self, stretch: range, fps: float) -> list[Take]:
        """Fill the stretch with clips, one after another, each the longest that still fits. Together they are centred.

        With counts of 33 and 81, room for 200 frames gives 81, 81 and 33, after the first 2.
        """
        times = self._times[stretch.start : stretch.stop]
        left = math.floor((times[-1] - times[0] + 0.5 / self.probe.fps) * fps) + 1
        counts: list[int] = []
        while (count := self._longest_within(left)) > bool(counts):  # What a clip leaves over is no still.
            limits.check_sample_frames(count)
            counts.append(count)
            left -= count
        takes, step = [], left // 2
        for count in counts:
            indices = (stretch.start + _nearest(times, times[0] + np.arange(step, step + count) / fps)).tolist()
            warnings = []
            if (distinct := len(set(indices))) < count:
                message = f"clips.fps asks for {count} frames where the video has {distinct}, so some come twice"
                warnings.append(SampleWarning(WarningCode.FRAMES_CLAMPED, message))
            takes.append(Take(indices, Timeline(self.probe, indices[0], indices[-1]), fps, tuple(warnings)))
            step += count
        return takes

    @cached_property
    def _times(self) -> np.ndarray:
        """Each frame's time. A probe takes a nearly steady rate for steady, where a scan has seen the real times."""
        probe, scan = self.probe, self.probe.scan
        times = np.array(Timeline(probe, 0, probe.frames - 1).times(range(probe.frames)))
        if scan is None or scan.microseconds is None or scan.frames < probe.frames:
            return times
        seen = unpack_integers(scan.microseconds) / 1e6
        return seen if np.abs(seen - times).max() <= _MOST_DRIFT_SECONDS else times


def _nearest(times: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Return the place of the time nearest to each moment. Of two within a microsecond, the earlier counts."""
    return np.searchsorted((times[:-1] + times[1:]) / 2, moments - 1e-6)


def _count_within(frames: np.ndarray, first: int, last: int) -> int:
    return int(np.searchsorted(frames, last, "right") - np.searchsorted(frames, first))
