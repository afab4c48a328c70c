"""A plain start-to-end decode is the oracle of `verify --reference`. It shares no code with our decoders."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import av
import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from mmprep.locations import is_local
from mmprep.media.plain_places import open_plainly
from mmprep.media.pyav_version import ANY_TAGS
from mmprep.media.types import MediaSource


def psnr(ours: Any, theirs: Any, peak: float = 255.0) -> float:
    error = np.mean((np.asarray(ours, np.float32) - np.asarray(theirs, np.float32)) ** 2, dtype=np.float64)
    return float(10 * np.log10(peak**2 / max(error, 1e-12)))


@contextmanager
def as_file(source: MediaSource, location: str) -> Iterator[str]:
    """Yield a local path to a source's bytes."""
    if source.data is None and is_local(location) and os.path.isfile(location):
        yield location
        return
    with (
        tempfile.NamedTemporaryFile() as copy,
        io.BytesIO(source.data) if source.data else open_plainly(location) as original,
    ):
        shutil.copyfileobj(original, copy)
        copy.flush()
        yield copy.name


def plain_video(path: str, indices: Sequence[int]) -> tuple[dict[int, Image.Image], list[float | None]]:
    """Return those of these frames that the video has before any damage, and the time of every frame."""
    kept, wanted = {}, set(indices)
    times: list[float | None] = []
    with av.open(f"file:{path}", **ANY_TAGS) as container, suppress(av.FFmpegError):
        for index, frame in enumerate(container.decode(container.streams.best("video"))):
            if isinstance(frame, av.VideoFrame):
                times.append(frame.time)
                if index in wanted:
                    kept[index] = Image.fromarray(np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90))
    return kept, times


def plain_animation(path: str, indices: Sequence[int]) -> dict[int, Image.Image]:
    """Return these frames of an animated image, on white."""
    with Image.open(path) as animation:
        frames = enumerate(ImageSequence.Iterator(animation))
        return {index: _on_white(frame) for index, frame in frames if index in indices}


def plain_audio(path: str, rate: int, channel: int | None) -> np.ndarray:
    """Return all the audio before any damage, at this rate."""
    frames: list[Any] = []
    with av.open(f"file:{path}", **ANY_TAGS) as container:
        with suppress(av.FFmpegError):
            frames.extend(container.decode(container.streams.best("audio")))
        resampler = av.AudioResampler("fltp", rate=rate)
        pieces = [out.to_ndarray() for frame in [*frames, None] for out in resampler.resample(frame)]
    channels = np.concatenate(pieces, axis=1)
    return channels.mean(axis=0) if channel is None else channels[channel]


def plain_image(path: str) -> tuple[Image.Image, list[str]]:
    """Return an image upright, on white and at 8 bits; and which of these steps, that pipelines leave out, it took."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    steps = []
    with Image.open(path) as opened:
        is_turned = opened.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)
        picture = ImageOps.exif_transpose(opened)
    if is_turned:
        steps.append("EXIF orientation is applied")
    if picture.mode.startswith("I") or picture.mode == "F":
        steps.append("deep grey is scaled to 8 bits")
        values = np.nan_to_num(np.asarray(picture, np.float32))
        ranges = {"F": (1, 255), "I": (255, 65535) if opened.format == "TIFF" else (65535,)}.get(picture.mode, (65535,))
        white = next((top for top in ranges if values.max() <= top), values.max())
        picture = Image.fromarray(np.rint(values.clip(0) / white * 255).astype(np.uint8))
    if picture.has_transparency_data and np.asarray(picture.convert("RGBA"))[..., 3].min() < 255:
        steps.append("transparency is put on white")
    return _on_white(picture), steps


def _on_white(picture: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
