"""A trial is run on made-up media, which is the same on every machine."""

from dataclasses import dataclass

import numpy as np

from mmprep.config.recipe import ImageSettings, VideoSettings
from mmprep.io.types import Kind
from mmprep.media.types import Plan, Size, VideoProbe
from mmprep.media.video.timeline import Timeline
from mmprep.models.processor.family import ProcessorFamily

_FPS = 12.0
_FRAMES = 52


@dataclass(frozen=True, eq=False)
class TrialItem:
    plan: Plan
    decoded: np.ndarray  # as a build would decode it
    whole: np.ndarray | None = None  # all of a video's frames, if the processor is to choose among them itself


Sample = tuple[TrialItem, ...]  # A trial's sample has this media, and a text that is made up for it.


@dataclass(frozen=True)
class TrialMedia:
    """These items are of one kind."""

    first: TrialItem
    alike: TrialItem  # of the first's size and length
    unlike: TrialItem
    blank: TrialItem


def trial_media(family: ProcessorFamily, kind: Kind) -> TrialMedia:
    if kind == "image":
        first, alike, unlike, blank = (
            TrialItem(family.plan_image(size, ImageSettings(), 1.0), _frames(1, size, seed))
            for seed, size in enumerate([(300, 460), (300, 460), (700, 250), (112, 112)])
        )
    elif kind == "video":
        first, alike, unlike, blank = (
            _video(family, size, seed, count)
            for seed, (size, count) in enumerate([((120, 160), 4), ((120, 160), 4), ((220, 120), 6), ((112, 112), 4)])
        )
    else:
        first, alike, unlike, blank = (
            _audio(family.sample_rate or 16_000, seconds, seed) for seed, seconds in enumerate([1.3, 1.3, 2.9, 1.0])
        )
    return TrialMedia(first, alike, unlike, TrialItem(blank.plan, np.zeros_like(blank.decoded)))


def sampled_by_processor(family: ProcessorFamily) -> TrialItem:
    """Return a video whose frames are chosen by the processor's own rule."""
    return _video(family, (120, 160), 4, None)


def _video(family: ProcessorFamily, size: Size, seed: int, count: int | None) -> TrialItem:
    timeline, whole = Timeline.between(VideoProbe(size, _FRAMES, _FPS), None, None), _frames(_FRAMES, size, seed)
    plan, _ = family.plan_video(timeline, VideoSettings(num_frames=count), 1.0)
    return TrialItem(plan, whole[list(plan.frame_indices)], None if count else whole)


def _frames(count: int, size: Size, seed: int) -> np.ndarray:
    """Return waves of colour that move from frame to frame, and differ between the channels."""
    rates = np.random.default_rng(seed).uniform(0.02, 0.2, (3, 3)) * [[8], [1], [1]]
    times, rows, columns = np.ogrid[:count, : size[0], : size[1]]
    waves = [np.sin(along_time * times + down * rows + across * columns) for along_time, down, across in rates.T]
    return np.rint(127.5 + 127.5 * np.stack(waves, -1)).astype(np.uint8)


def _audio(rate: int, seconds: float, seed: int) -> TrialItem:
    count = round(rate * seconds)
    tone = 8000 * np.sin(np.arange(count) * (0.05 + 0.02 * seed)) + np.random.default_rng(seed).normal(0, 1000, count)
    return TrialItem(
        Plan("audio", sample_rate=rate, samples=count, duration_seconds=count / rate), tone.astype(np.int16)
    )
