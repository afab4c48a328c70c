"""One pass over all of a video's frames finds its cuts, its black frames, and where its picture stands still.

Each frame is reduced to a grid of sampled pixels. Cuts are scored as PySceneDetect scores them: by the mean change of
hue, saturation and value from one frame to the next.
"""

from collections.abc import Iterator
from itertools import islice

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.types import MediaFile
from mmprep.media.container import open_container, video_stream
from mmprep.media.image import animation_frames
from mmprep.media.types import Scan, VideoProbe, pack_integers
from mmprep.media.video.pyav_backend import frames_in_order

_GRID_WIDTH, _GRID_HEIGHT = 48, 27
_FRAMES_AT_ONCE = 64
_LEAST_CUT_SCORE = 15
_CUT_RATIO = 3  # A cut scores so many times as much as the frames around it, where fast motion scores much in all.
_BLACK_LEVEL, _BLACK_SHARE = 25, 0.995  # So much of a black frame has no channel above this level.
_NOISE = 10  # of 255. A codec changes the pixels of a frozen picture by up to this.


def scan_video(file: MediaFile, probe: VideoProbe) -> Scan:
    """Damage ends the scan, which then covers the frames before it."""
    scanner, grids, reformatter = _Scanner(), [], VideoReformatter()
    times: list[float | None] = []
    try:
        for frame in islice(_frames(file, probe), probe.frames):
            grid = reformatter.reformat(frame, _GRID_WIDTH, _GRID_HEIGHT, "rgb24", interpolation="POINT", threads=1)
            grids.append(grid.to_ndarray())
            times.append(frame.time)
            if len(grids) == _FRAMES_AT_ONCE:
                scanner.add(grids)
                grids = []
    except RowError as error:
        if error.reason != Reason.MEDIA_DAMAGED or not times:
            raise
    if grids:
        scanner.add(grids)
    stamps = np.array(times, float)
    are_in_order = len(stamps) > 1 and (np.diff(stamps) > 0).all()
    return Scan(
        frames=len(times),
        cuts=pack_integers(cuts_among(np.array(scanner.scores))),
        black=pack_integers(np.array(scanner.black)),
        changes=pack_integers(np.array(scanner.changes)),
        microseconds=pack_integers(np.rint((stamps - stamps[0]) * 1e6)) if are_in_order else None,
    )


def _frames(file: MediaFile, probe: VideoProbe) -> Iterator[av.VideoFrame]:
    if probe.backend == "pillow":
        for _, pixels in animation_frames(file, range(probe.frames)):
            yield av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        return
    with open_container(file) as container:
        yield from frames_in_order(container, video_stream(container))


class _Scanner:
    def __init__(self) -> None:
        self.scores: list[float] = []
        self.black: list[int] = []
        self.changes: list[int] = []
        self._last_hsv: np.ndarray | None = None
        self._value_at_change: np.ndarray | None = None

    def add(self, grids: list[np.ndarray]) -> None:
        """Take the next frames, each as uint8 [height, width, 3]."""
        first, hsv = len(self.scores), _hsv(np.stack(grids).reshape(len(grids), -1, 3))
        steps = np.diff(hsv, axis=0, prepend=hsv[:1] if self._last_hsv is None else self._last_hsv)
        self.scores += np.abs(steps).mean(axis=(1, 2)).tolist()
        self._last_hsv, values = hsv[-1:], hsv[:, 2]
        self.black += (first + np.flatnonzero((values <= _BLACK_LEVEL).mean(axis=1) >= _BLACK_SHARE)).tolist()
        for number, value in enumerate(values, first):
            # A slow drift is within the noise at each step, so a frame is compared with the last that had changed.
            if self._value_at_change is None or np.abs(value - self._value_at_change).max() > _NOISE:
                self._value_at_change = value
                self.changes.append(number)


def _hsv(pixels: np.ndarray) -> np.ndarray:
    """Turn uint8 [frames, pixels, 3] into float32 [frames, 3, pixels]. Hue counts to 180, and the others to 255."""
    red, green, blue = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
    value = np.maximum(np.maximum(red, green), blue)
    chroma = value - np.minimum(np.minimum(red, green), blue)
    sector = np.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = 30 * np.where(value == red, green - blue, sector) / np.maximum(chroma, 1)
    return np.stack([np.where(hue < 0, hue + 180, hue), 255 * chroma / np.maximum(value, 1), value], axis=1)


def cuts_among(scores: np.ndarray) -> np.ndarray:
    """Return the frames that begin a scene. Each stands out from the two frames on either side of it."""
    padded = np.pad(scores, 2)
    around = np.stack([padded[start : start + len(scores)] for start in (0, 1, 3, 4)])
    stands_out = (scores >= _CUT_RATIO * around.mean(axis=0)) | (scores >= around.max(axis=0) + _LEAST_CUT_SCORE)
    return np.flatnonzero(stands_out & (scores >= _LEAST_CUT_SCORE))
