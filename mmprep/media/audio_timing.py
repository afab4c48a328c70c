"""A player plays audio at its timestamps. So a hole becomes silence, and of an overlap the later part is dropped."""

from collections.abc import Iterator

import numpy as np

from mmprep.media.types import Shift

_JITTER_SECONDS = 0.05  # Timestamps are rounded, or taken from a clock as packets arrive.
_LASTING_FRAMES = 8  # A timestamp that is further off is believed only if so many in a row agree.
_RESTART_SECONDS = 1.0  # Timestamps that go back further have started again, as in files that were joined.
_SILENCE_SAMPLES = 1 << 16


def find_shifts(times: np.ndarray, lengths: np.ndarray, rate: int) -> tuple[Shift, ...]:
    """Return what puts each frame at its time in seconds. `lengths` counts each frame's samples."""
    places = np.cumsum(lengths) - lengths
    lags = np.rint((times - times[0]) * rate).astype(np.int64) - places  # how much later than its place each is due
    jitter = _JITTER_SECONDS * rate
    if np.abs(lags).max() <= jitter:
        return ()
    steps = np.diff(lags, prepend=0)
    restarts = (steps < -_RESTART_SECONDS * rate) | ((steps < 0) & (times <= times[0]))
    lags -= np.cumsum(np.where(restarts, steps, 0))
    shifts, shifted = [], 0
    for number, place in enumerate(places.tolist()):
        if abs(lags[number] - shifted) <= jitter:
            continue
        coming = lags[number : number + _LASTING_FRAMES] - shifted
        if coming.min() > jitter or coming.max() < -jitter:
            samples = int(coming[np.abs(coming).argmin()])
            shifts.append(Shift(place, samples))
            shifted += samples
    return tuple(shifts)


def shifted_blocks(blocks: Iterator[np.ndarray], shifts: tuple[Shift, ...]) -> Iterator[np.ndarray]:
    """Yield mono audio with its shifts made."""
    waiting, end, to_drop = list(reversed(shifts)), 0, 0
    for block in blocks:
        start, end = end, end + len(block)
        due = []
        while waiting and waiting[-1].place < end:
            due.append(waiting.pop())
        pieces = np.split(block, [shift.place - start for shift in due])
        for samples, piece in zip([0, *(shift.samples for shift in due)], pieces, strict=True):
            silence, to_drop = max(samples - to_drop, 0), max(to_drop - samples, 0)
            for made in range(0, silence, _SILENCE_SAMPLES):
                yield np.zeros(min(silence - made, _SILENCE_SAMPLES), np.float32)
            if len(piece) > to_drop:
                yield piece[to_drop:]
            to_drop = max(to_drop - len(piece), 0)
