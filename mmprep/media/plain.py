"""A plain start-to-end decode is the oracle of `verify --reference`. It shares no code with our decoders."""

import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
from PIL import ExifTags, Image

from mmprep.locations import is_local, open_location
from mmprep.media.types import MediaSource


def psnr(ours: Any, theirs: Any, peak: float = 255.0) -> float:
    error = np.mean((np.asarray(ours, np.float32) - np.asarray(theirs, np.float32)) ** 2, dtype=np.float64)
    return float(10 * np.log10(peak**2 / max(error, 1e-12)))


@contextmanager
def as_file(source: MediaSource, location: str) -> Iterator[str]:
    """Yield a local path to a source's bytes."""
    if source.data is None and is_local(location):
        if not os.path.isfile(location):
            raise FileNotFoundError(location)
        yield location
        return
    with (
        tempfile.NamedTemporaryFile() as copy,
        io.BytesIO(source.data) if source.data else open_location(location) as original,
    ):
        copy.write(original.read())
        copy.flush()
        yield copy.name


def plain_frames(path: str, indices: Sequence[int]) -> list[Image.Image]:
    kept, wanted = {}, set(indices)
    with av.open(f"file:{path}", metadata_errors="ignore") as container:
        for index, frame in enumerate(container.decode(container.streams.best("video"))):
            if index in wanted and isinstance(frame, av.VideoFrame):
                kept[index] = Image.fromarray(np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90))
    return [kept[index] for index in indices]


def plain_audio(path: str, rate: int, channel: int | None) -> np.ndarray:
    with av.open(f"file:{path}", metadata_errors="ignore") as container:
        resampler = av.AudioResampler("fltp", rate=rate)
        frames = [*container.decode(container.streams.best("audio")), None]
        channels = np.concatenate([out.to_ndarray() for frame in frames for out in resampler.resample(frame)], axis=1)  # type: ignore[arg-type]
    return channels.mean(axis=0) if channel is None else channels[channel]


def image_oddity(path: str) -> str | None:
    """Name what we handle on purpose in another way than the reference pipelines."""
    with Image.open(path) as picture:
        if picture.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9):
            return "EXIF orientation is applied"
        if picture.has_transparency_data:
            return "transparency is put on white"
        return "16-bit grey is scaled" if picture.mode.startswith("I") else None
