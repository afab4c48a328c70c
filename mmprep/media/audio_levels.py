"""Mono 16-bit samples cannot hold all audio as it is: floats may pass full scale, and channels may cancel in a mix."""

import numpy as np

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
