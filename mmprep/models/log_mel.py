"""Whisper's log-mel features. The loader makes them, so that augmentation can come first."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import Recipe
from mmprep.errors import UsageError
from mmprep.models.base import Family

_LOG_STEP = np.log(6.4) / 27  # Slaney's scale: linear up to 1 kHz, which is mel 15, and logarithmic above.
_TOP_HERTZ = 8000


@cache
def _filters(mels: int, window: int, rate: int) -> np.ndarray:
    """Return triangles of equal area, [frequencies, mels]."""
    points = np.linspace(0, 15 + np.log(_TOP_HERTZ / 1000) / _LOG_STEP, mels + 2)
    corners = np.where(points < 15, points * 200 / 3, 1000 * np.exp((points - 15) * _LOG_STEP))
    hertz = np.linspace(0, rate // 2, window // 2 + 1)
    triangles = [
        np.interp(hertz, corners[at : at + 3], [0, 2 / (corners[at + 2] - corners[at]), 0]) for at in range(mels)
    ]
    return np.array(triangles, np.float32).T


class LogMel(Struct, frozen=True):
    mels: int
    sample_rate: int
    window: int
    hop: int
    max_samples: int

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        settings = checkpoint.processor_settings("feature_extractor")
        rate = settings.get("sampling_rate", 16_000)
        window, hop = settings.get("n_fft", 400), settings.get("hop_length", 160)
        return cls(settings.get("feature_size", 80), rate, window, hop, settings.get("chunk_length", 30) * rate)

    def at_its_rate(self, recipe: Recipe, title: str) -> Recipe:
        """Return the recipe with the sample rate of these features, or raise `UsageError` if it sets another."""
        rate = self.sample_rate
        if recipe.audio.sample_rate not in (None, rate):
            raise UsageError(f"audio.sample_rate is {recipe.audio.sample_rate}, and {title} takes {rate}. Remove it.")
        return replace(recipe, audio=replace(recipe.audio, sample_rate=rate))

    def processor_settings(self) -> dict[str, Any]:
        return {"feature_extractor.feature_size": self.mels, "feature_extractor.sampling_rate": self.sample_rate}

    def frames(self, samples: int) -> int:
        return -(-samples // self.hop)

    def __call__(self, waveforms: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return features [n, mels, frames] over the whole window, and the mask of the frames that hold audio."""
        total = self.max_samples // self.hop
        features = np.full((len(waveforms), self.mels, total), -10, np.float32)  # the logarithm of silence
        taper = np.hanning(self.window + 1)[:-1].astype(np.float32)
        for row, waveform in zip(features, waveforms, strict=True):
            padded = np.pad(np.pad(waveform, (0, self.max_samples - len(waveform))), self.window // 2, "reflect")
            count = min(total, self.frames(len(waveform) + self.window))
            spectrum = np.fft.rfft(
                np.lib.stride_tricks.sliding_window_view(padded, self.window)[:: self.hop][:count] * taper
            )
            energies = (spectrum.real**2 + spectrum.imag**2) @ _filters(self.mels, self.window, self.sample_rate)
            row[:, :count] = np.log10(np.maximum(energies, 1e-10)).T
            row[:] = (np.maximum(row, row.max() - 8) + 4) / 4
        lengths = np.array([self.frames(len(waveform)) for waveform in waveforms])
        return features, (np.arange(total) < lengths[:, None]).astype(np.int32)


class LogMelFamily(Family, frozen=True, kw_only=True):
    """These models take audio as Whisper's features."""

    kinds = ("audio",)

    features: LogMel

    def resolve(self, recipe: Recipe) -> Recipe:
        return self.features.at_its_rate(recipe, self.title)

    def audio_window(self) -> int | None:
        return self.features.max_samples

    def processor_settings(self) -> dict[str, Any]:
        return self.features.processor_settings()
