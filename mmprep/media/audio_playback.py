"""Audio is stored as a player plays it: at its timestamps, without clipping, and without channels that cancel."""

from collections.abc import Iterator

import numpy as np

from mmprep.media.types import Shift

_JITTER_SECONDS = 0.05  # Timestamps are rounded, or taken from a clock as packets arrive.
_LASTING_FRAMES = 8  # A timestamp that is further off is believed only if so many in a row agree.
_RESTART_SECONDS = 1.0  # Timestamps that go back further have started again, as in files that were joined.
_SILENCE_SAMPLES = 1 << 16


def find_shifts(times: np.ndarray, lengths: np.ndarray, rate: int) -> tuple[Shift, ...]:
    """Return what puts each frame at its time in seconds. `lengths` counts each frame's samples.

    A player plays audio at its timestamps. So a hole becomes silence, and of an overlap the later part is dropped.
    """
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


# A lossy codec's output passes full scale a little wherever a recording is loud, and every player clips that.
LOSSY_PEAK = 1.5
# Unrelated channels have as much energy summed as apart. These have less than this share of it.
_CANCELLED_SHARE = 0.1
_QUIET = 0.01  # of full scale
# A few values far above all the others are clicks. To make room for them would silence the rest.
_CLICK_PEAK, _CLICK_SHARE = 16, 1e-4


class Levels:
    """This measures the audio that it is given."""

    def __init__(self, channels: int) -> None:
        self.peak = 0.0
        self._energies, self._energy_of_sum = np.zeros(channels), 0.0
        self._values = self._values_over = 0

    def add(self, samples: np.ndarray) -> None:
        """`samples` is float [channels, samples], with full scale at 1."""
        sizes = np.abs(samples)
        if not np.isfinite(peak := float(sizes.max())):
            return self.add(np.nan_to_num(samples, posinf=0, neginf=0))
        self.peak = max(self.peak, peak)
        self._values += sizes.size
        self._values_over += int(np.count_nonzero(sizes > 1)) if peak > 1 else 0
        if len(samples) == len(self._energies) > 1:  # A broadcast may change its number of channels.
            self._energies += np.square(samples, dtype=np.float64).sum(axis=1)
            self._energy_of_sum += float(np.square(samples.sum(axis=0, dtype=np.float64)).sum())

    def gain(self, allowed_peak: float) -> float | None:
        """Return the factor that brings the audio within full scale, or None if its peak is allowed."""
        are_clicks = self.peak > _CLICK_PEAK and self._values_over < _CLICK_SHARE * self._values
        if self.peak <= allowed_peak or are_clicks:
            return None
        return float(f"{0.99 / self.peak:.3g}")  # Rounded, it is the same whatever a decoder's last bits are.

    @property
    def audible_channel(self) -> int | None:
        """The loudest channel if the channels cancel in a mix, and else None."""
        if self._energy_of_sum >= _CANCELLED_SHARE * self._energies.sum():
            return None
        return int(np.argmax(self._energies > 0.9 * self._energies.max()))  # The first wins a near tie.


def is_quiet(samples: np.ndarray) -> bool:
    """Say whether int16 samples are close to silence."""
    return bool(max(int(samples.max(initial=0)), -int(samples.min(initial=0))) < _QUIET * 32768)


def is_cancelled(mix: np.ndarray, channel: np.ndarray, channels: int) -> bool:
    """Say whether the int16 mean of all the channels has lost what can be heard in one of them."""
    energy_of_mix, energy = (np.square(each, dtype=np.float64).sum() for each in (mix, channel))
    return not is_quiet(channel) and bool(channels**2 * energy_of_mix < _CANCELLED_SHARE * 2 * energy)
